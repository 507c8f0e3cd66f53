"""The table, as users hold it."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from psvar._api import arguments
from psvar._api.collectives.collective import collective
from psvar._api.context import Context, Zipped, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.tables import table_arguments, table_values
from psvar._api.tables.table_arguments import ALL_ROWS, Named
from psvar._api.variables import checks
from psvar._data.dtypes import Array, DType, check_key_dtype, dtype_named
from psvar._data.messages import CENSUS, KEYS
from psvar._data.tables.table import StoredTable
from psvar._data.tasks import NO_OPERANDS
from psvar._engine.local_walk import LocalWalk, Stages
from psvar._engine.table_worker import Pulls, Push
from psvar._errors import UsageError
from psvar._protocol.calls import Call, Result
from psvar._protocol.specs import Spec
from psvar._runtime import sites

_BLOCK_BYTES = 16 << 20

Rows = ArrayLike | slice


class Prefetch:
    """Rows on their way. Made by `Table.prefetch`.

    >>> E = psvar.table("E", (10, 2))
    >>> coming = E.prefetch([3])
    >>> values = coming.result()
    """

    __module__ = "psvar"

    def __init__(self, context: Context, name: str, pulls: Pulls, shape: tuple[int, ...]) -> None:
        self._context = context
        self._name = name
        self._outcome: Pulls | Array = pulls
        self._shape = shape

    def result(self) -> Array:
        """Waits for the rows. They are what `pull` would have given when they were asked for.

        >>> E = psvar.table("E", (10,))
        >>> coming = E.prefetch([3])
        >>> E.push([3], [1])
        >>> coming.result()
        array([0.], dtype=float32)
        """
        if isinstance(self._outcome, list):
            self._outcome = self._finish(self._outcome).reshape(self._shape)
        return self._outcome

    @exclusive
    def _finish(self, pulls: Pulls) -> Array:
        context = self._context
        return context.run(context.session.tables.finish_pulls(pulls), "pull", self._name)[0]


class _Blocks:
    """Only the loop holds the iterator, and so a `break` ends it."""

    def __init__(self, walk: Callable[[], Iterator[Any]]) -> None:
        self._walk = walk

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        return self._walk()


class Table:
    """Rows that live only on the servers. Made by `psvar.table`.

    `rows` is an integer, a slice, or a list, range or integer array of any shape.

    >>> E = psvar.table("E", (10, 4))
    >>> E.pull([[1, 2, 3], [4, 5, 6]]).shape
    (2, 3, 4)
    """

    __module__ = "psvar"

    def __init__(self, context: Context, spec: Spec, has_default_dtype: bool) -> None:
        self._context = context
        self._spec = spec
        self._has_default_dtype = has_default_dtype
        self._dtype = dtype_named(spec.dtype)
        self._row_bytes = spec.width * spec.itemsize

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def shape(self) -> tuple[int | None, ...]:
        """As declared: it begins with None for an open table."""
        return self._spec.declared_shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    def pull(
        self, rows: Rows | None = None, columns: slice | None = None, *, create: bool = True
    ) -> Array:
        """A new array of these `rows`. With no rows: all, in the order of `keys()`.

        If this worker has pushed the table in the open step, this first ends the step. With
        `create=False`, a row that an open table lacks reads as its starting value, and is not made.
        With `columns`, only those along each row's first axis travel.

        >>> E = psvar.table("E", (3,), init=[10, 11, 12])
        >>> E.pull([2, 0, 2])
        array([12., 10., 12.], dtype=float32)
        """
        return self._pull_all(columns) if rows is None else self._pull_patch(rows, columns, create)

    @exclusive
    def pull_at(self, rows: Rows, columns: ArrayLike, *, create: bool = True) -> Array:
        """Single elements, as `a[rows, columns]` gives them. `create` is as for `pull`.

        >>> E = psvar.table("E", (2, 2), init=[[1, 2], [3, 4]])
        >>> E.pull_at([0, 1], [1, 0])
        array([2., 3.], dtype=float32)
        """
        return self._pull(table_arguments.elements(rows, columns, self._spec), create)

    @exclusive
    def prefetch(
        self, rows: Rows, columns: slice | None = None, *, create: bool = True
    ) -> Prefetch:
        """Starts a pull of these `rows`, which goes on while this worker computes.

        `columns` and `create` are as for `pull`.

        >>> E = psvar.table("E", (10, 2))
        >>> coming = E.prefetch([3])
        >>> coming.result()
        array([[0., 0.]], dtype=float32)
        """
        context, (keys, within, shape, _) = self._context, self._patch(rows, columns)
        context.refuse_split_update()
        operation = context.session.tables.start_pulls([(self._stored, keys)], bool(create), within)
        return Prefetch(context, self.name, context.run(operation, "pull", self.name), shape)

    @exclusive
    def push(
        self,
        rows: Rows,
        delta: ArrayLike | None = None,
        columns: slice | None = None,
        *,
        grad: ArrayLike | None = None,
    ) -> None:
        """Sends a change of some rows to the servers. It ends no step.

        Args:
            rows: The rows to change. A repeated row's values are combined first.
            delta: What to add, or the candidates for a "min" or "max". It broadcasts to the shape
                of `pull(rows, columns)`, or is a scipy sparse array with a row for each of `rows`.
            columns: Those to change, along a row's first axis. An optimizer needs them all.
            grad: In place of `delta`, a gradient for the table's optimizer.

        >>> E = psvar.table("E", (10, 2))
        >>> E.push([3, 3], [[1, 2], [10, 20]])
        >>> E.pull(3)
        array([11., 22.], dtype=float32)
        """
        if delta is None and grad is None:
            raise UsageError("push takes rows, and then either delta or grad. " + ALL_ROWS)
        is_plain = self._spec.optimizer is None
        by_element = is_plain and len(self.shape) == 2 and table_values.is_sparse(delta)
        named = table_arguments.patch(rows, columns, self._spec, is_plain and not by_element)
        if by_element and all(named.shape):
            named, delta = table_values.stored_elements(self._stored, named, delta)
        self._push(named, delta, grad)

    @exclusive
    def push_at(self, rows: Rows, columns: ArrayLike, delta: ArrayLike) -> None:
        """Changes single elements, as `np.add.at(a, (rows, columns), delta)` does.

        >>> E = psvar.table("E", (2, 2), "int16")
        >>> E.push_at([0, 0, 1], [1, 1, 0], 1)
        >>> E.pull().tolist()
        [[0, 2], [1, 0]]
        """
        self._push(table_arguments.elements(rows, columns, self._spec), delta, None)

    @exclusive
    def put(self, rows: Rows, values: ArrayLike, columns: slice | None = None) -> None:
        """Overwrites `rows`, or their `columns`, with `values`. Of repeats, the last counts.

        It is no barrier. It opens a step as a push does, but counts in no mean and runs no
        optimizer. It cancels this worker's earlier pushes to those elements. In sync mode a step's
        puts apply before its pushes, in the order of the workers.

        >>> E = psvar.table("E", (4,), init=1)
        >>> E.put(slice(2), 5)
        >>> E.pull()
        array([5., 5., 1., 1.], dtype=float32)
        """
        context, named = self._context, self._patch(rows, columns)
        new = self._new_values(named, values, "values")
        operation = context.session.tables.put(self._stored, named.keys, new, named.columns)
        context.run(operation, "push", self.name)

    def local(self, write: bool = False) -> Iterable[tuple[Array, Array]]:
        """For a loop on all workers: this one's share of the rows, in blocks of (keys, values).

        A worker may get none or several, and a fixed table's rows come in scattered ranges.
        The loop begins and ends with a barrier. Where the host holds those rows, `values` is their
        own memory, so use it only until the next block. With `write=True`, writes to it are kept.
        The loop's pushes, puts and deletes to this table apply when it ends. After any write to
        it, a pull of it, a sync or a barrier within the loop is an error.

        >>> E = psvar.table("E", (3, 2), init=2)
        >>> psvar.allreduce(sum(float((values**2).sum()) for _, values in E.local()))
        24.0
        """
        self._context.refuse_on_observer("local")
        return _Blocks(lambda: self._walk(bool(write)))

    @exclusive
    def delete(self, rows: Rows) -> None:
        """Removes rows of an open table, with their optimizer state. A missing row is no error.

        It counts as a push, and applies when the step ends, after the step's other pushes.

        >>> E = psvar.table("E", (None,))
        >>> E.push([1, 2], [5, 5])
        >>> E.delete([2, 3])
        >>> E.keys()
        array([1])
        """
        if not self._spec.open:
            raise UsageError(
                f"{self._spec.label} has a fixed number of rows, so none can be deleted. Reset "
                "them with put, or declare its shape with None in place of that number."
            )
        context, (keys, _) = self._context, self._keys(rows)
        context.run(context.session.tables.delete(self._stored, keys), "push", self.name)

    @exclusive
    def assign(self, rows: Rows | None, x: ArrayLike | None, root: int = 0) -> None:
        """A barrier that sets `rows` to the `x` of worker `root`.

        The other workers name the same rows, or pass None for both.

        >>> E = psvar.table("E", (3,))
        >>> E.assign([1], [5])
        >>> E.pull()
        array([0., 5., 0.], dtype=float32)
        """
        context, session, keys, new = self._context, self._context.session, None, None
        with refusing_on_all(context, "assign", self.name):
            root = arguments.root(root, len(session.membership.workers))
            if root == session.worker.id:
                keys, shape = self._keys(rows)
                arguments.fitting(x, shape, self._dtype, "x", self._spec.label)
                new = self._new_values(Named(keys, None, shape, rows), x, "x")
            elif rows is not None:
                with contextlib.suppress(UsageError):  # a placeholder names no rows
                    keys, _ = self._keys(rows)
        context.run(session.tables.assign(self._stored, keys, new, root), "assign", self.name)

    def keys(self, dtype: DTypeLike = np.int64) -> Array:
        """The rows that exist, sorted. On an open table it counts as a pull.

        `dtype` is int64 or uint64.

        >>> E = psvar.table("E", (None,))
        >>> E.push([7, -3], [1, 1])
        >>> E.keys()
        array([-3,  7])
        """
        check_key_dtype(dtype)
        if not self._spec.open:
            return np.arange(len(self), dtype=dtype)
        return np.sort(np.concatenate(self._ask_servers(KEYS)).view(dtype))

    def __len__(self) -> int:
        """How many rows exist. On an open table it waits as a pull."""
        if not self._spec.open:
            return self._spec.shape[0]
        return sum(int(census[0]) for census in self._ask_servers(CENSUS))

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, _: object) -> Array:
        return self.__array__()

    def __setitem__(self, *_: object) -> None:
        raise UsageError(
            f"{self._spec.label} has no local copy. Write its rows with put(rows, values), or add "
            "to them with push(rows, delta)."
        )

    __iadd__ = __isub__ = __setitem__

    def __array__(self, *_: object, **__: object) -> Array:
        raise UsageError(f"{self._spec.label} has no local copy. Read its rows with pull(rows).")

    def __repr__(self) -> str:
        return f"psvar.table({self.name!r}, {self.shape}, {self._spec.dtype!r})"

    def __reduce__(self) -> Any:
        raise UsageError(
            f"{self._spec.label} cannot be pickled or copied. Pull its rows instead, or copy a "
            "torch model with psvar.torch.unshard."
        )

    def _keys(self, rows: Any) -> tuple[Array, tuple[int, ...]]:
        """The flat keys, and the shape of their rows."""
        keys, _, shape, _ = table_arguments.patch(rows, None, self._spec, may_be_span=False)
        return np.asarray(keys), shape

    def _patch(self, rows: Any, columns: Any) -> Named:
        return table_arguments.patch(rows, columns, self._spec)

    def _change(self, rows: Any, delta: Any, grad: Any) -> Push:
        named = table_arguments.patch(rows, None, self._spec, False)
        return self._stored, np.asarray(named.keys), self._delta(named, delta, grad)

    def _delta(self, named: Named, delta: Any, grad: Any) -> Array:
        is_default = self._has_default_dtype
        return table_values.change(self._context, self._stored, named, delta, grad, is_default)

    def _push(self, named: Named, delta: Any, grad: Any) -> None:
        if named.columns is not None and self._spec.optimizer is not None:
            raise UsageError(
                f"{self._spec.label} has an optimizer, which updates whole rows. Push those, with "
                "zeros in the other columns, or overwrite some columns with put."
            )
        context, change = self._context, self._delta(named, delta, grad)
        operation = context.session.tables.push(self._stored, named.keys, change, named.columns)
        context.run(operation, "push", self.name)

    def _new_values(self, named: Named, x: Any, what: str) -> Array:
        is_default = self._has_default_dtype
        return table_values.new_values(self._context, self._stored, named, x, what, is_default)

    @property
    def _stored(self) -> StoredTable:
        return self._context.declared.tables[self._spec.name]

    @exclusive
    def _pull_patch(self, rows: Rows, columns: slice | None, create: bool) -> Array:
        return self._pull(self._patch(rows, columns), create)

    def _pull(self, named: Named, create: bool) -> Array:
        context, (keys, columns, shape, _) = self._context, named
        context.refuse_split_update()
        operation = context.session.tables.pull_many([(self._stored, keys)], bool(create), columns)
        return context.run(operation, "pull", self.name)[0].reshape(shape)

    @exclusive
    def _ask_servers(self, action: int) -> list[Array]:
        context, session = self._context, self._context.session
        state, directory = session.rank.worker, session.rank.store.directory
        steps, pushed = state.steps, state.pushed & (directory.mean_mask | directory.optimizer_mask)
        answers = context.run(session.tables.ask_servers(self._stored, action), "pull", self.name)
        if state.steps != steps and session.options.mode == "sync":
            context.split = checks.Split(
                state.steps, state.bytes_pulled, pushed, sites.caller_name()
            )
        return answers

    def _pull_all(self, columns: slice | None) -> Array:
        keys = self.keys() if self._spec.open else range(len(self))
        step = max(_BLOCK_BYTES // (self._row_bytes + 32), 1)
        if len(keys) <= step or (isinstance(keys, range) and self._is_on_this_host()):
            return self.pull(keys, columns, create=False)
        out = np.empty((len(keys), *self._patch([], columns).shape[1:]), self._dtype)
        for start in range(0, len(keys), step):
            out[start : start + step] = self.pull(keys[start : start + step], columns, create=False)
        return out

    def _is_on_this_host(self) -> bool:
        return self._context.is_live and len(self._stored.shards) == self._stored.servers

    def _walk(self, write: bool) -> Iterator[tuple[Array, Array]]:
        context, session = self._context, self._context.session
        walk = LocalWalk(session.rank, session.tables, self._stored, write)
        next(blocks := self._blocks(walk, write, context.zipped))  # a `zip` may never ask for more
        context.zipped[blocks] = walk
        return blocks

    def _blocks(self, walk: LocalWalk, write: bool, zipped: Zipped) -> Generator[Any, None, None]:
        context, session = self._context, self._context.session
        self._run_walk(walk.begin())
        try:
            yield None
            if zipped is context.zipped:
                context.zipped = Zipped()
            while block := self._run_walk(walk.advance()):
                values = block[1].reshape(-1, *self._spec.shape[1:])
                values.flags.writeable = write
                try:
                    yield block[0].view(np.int64), values
                finally:
                    values.flags.writeable = False  # a later write might not be kept
        except GeneratorExit:
            if context.is_live and session.is_healthy:
                self._run_walk(walk.advance(stops=True))
            return
        # A `zip` stops at its first loop's end, and leaves the others open while it lives.
        for blocks, other in list(zipped.items()):
            if other is not walk and not other.has_blocks:
                blocks.close()

    @exclusive
    def _run_walk(self, stages: Stages[Result]) -> Result:
        context, result = self._context, None
        session = context.session
        while True:
            try:
                stage = stages.send(result)
            except StopIteration as stop:
                return cast(Result, stop.value)
            if not isinstance(stage, Call):
                result = context.run(stage, "local", self.name)
            elif session.membership.min_workers:  # a replay does not say who is there
                result = context.run(session.worker.collective(stage), "local", self.name)
            else:
                result = collective(context, stage).run(NO_OPERANDS)
