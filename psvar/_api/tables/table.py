"""The table, as users hold it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from psvar._api import arguments
from psvar._api.context import Context, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.tables import table_arguments
from psvar._api.values import labels
from psvar._api.variables import checks
from psvar._data.dtypes import Array, DType, check_key_dtype, dtype_named
from psvar._data.messages import CENSUS, KEYS
from psvar._data.tables.table import StoredTable
from psvar._engine.table_worker import Pulls, Push
from psvar._errors import UsageError
from psvar._protocol.specs import Spec
from psvar._runtime import sites

_BLOCK_BYTES = 16 << 20
_HUGE_BYTES = 1 << 30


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


class Table:
    """Rows that live only on the servers. Made by `psvar.table`.

    `rows` is an integer, or a list, range or integer array of any shape.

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

    def pull(self, rows: ArrayLike | None = None, *, create: bool = True) -> Array:
        """A new array of these `rows`. With no rows: all, in the order of `keys()`.

        If this worker has pushed the table in the open step, this first ends the step. With
        `create=False`, a row that an open table lacks reads as its starting value, and is not made.

        >>> E = psvar.table("E", (3,), init=[10, 11, 12])
        >>> E.pull([2, 0, 2])
        array([12., 10., 12.], dtype=float32)
        """
        return self._pull_all() if rows is None else self._pull(rows, create)

    @exclusive
    def prefetch(self, rows: ArrayLike, *, create: bool = True) -> Prefetch:
        """Starts a pull of these `rows`, which goes on while this worker computes.

        `create` is as for `pull`.

        >>> E = psvar.table("E", (10, 2))
        >>> coming = E.prefetch([3])
        >>> coming.result()
        array([[0., 0.]], dtype=float32)
        """
        context, (keys, shape) = self._context, self._keys(rows)
        context.refuse_split_update()
        operation = context.session.tables.start_pulls([(self._stored, keys)], bool(create))
        return Prefetch(context, self.name, context.run(operation, "pull", self.name), shape)

    @exclusive
    def push(
        self, rows: ArrayLike, delta: ArrayLike | None = None, *, grad: ArrayLike | None = None
    ) -> None:
        """Sends a change of some rows to the servers. It ends no step.

        Args:
            rows: The rows to change. A repeated row's values are summed first.
            delta: What to add, in the shape that `pull(rows)` returns.
            grad: In place of `delta`, a gradient for the table's optimizer.

        >>> E = psvar.table("E", (10, 2))
        >>> E.push([3, 3], [[1, 2], [10, 20]])
        >>> E.pull(3)
        array([11., 22.], dtype=float32)
        """
        context, push = self._context, self._change(rows, delta, grad)
        context.run(context.session.tables.push_many([push]), "push", self.name)

    @exclusive
    def delete(self, rows: ArrayLike) -> None:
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
                "them with assign, or declare its shape with None in place of that number."
            )
        context, (keys, _) = self._context, self._keys(rows)
        context.run(context.session.tables.delete(self._stored, keys), "push", self.name)

    @exclusive
    def assign(self, rows: ArrayLike | None, x: ArrayLike | None, root: int = 0) -> None:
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
                new = self._as_rows(arguments.fitting(x, shape, self._dtype, "x", self._spec.label))
                self._check_labels(rows, x)
                if self._has_default_dtype and (given := np.asarray(x)).dtype.kind in "iu":
                    table_arguments.refuse_rounding(given, self._spec)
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

    def __array__(self, *_: object, **__: object) -> Array:
        raise UsageError(f"{self._spec.label} has no local copy. Read its rows with pull(rows).")

    def __repr__(self) -> str:
        return f"psvar.table({self.name!r}, {self.shape}, {self._spec.dtype!r})"

    def __reduce__(self) -> Any:
        raise UsageError(f"{self._spec.label} cannot be pickled or copied. Pull its rows instead.")

    def _keys(self, rows: Any) -> tuple[Array, tuple[int, ...]]:
        """The flat keys, and the shape of their rows."""
        keys = table_arguments.keys(rows, self._spec)
        if (nbytes := keys.size * self._row_bytes) > _HUGE_BYTES:
            np.empty(nbytes, np.uint8)  # fails here, where that does not end the job
        return keys.reshape(-1), keys.shape + self._spec.shape[1:]

    def _change(self, rows: Any, delta: Any, grad: Any) -> Push:
        session, (keys, shape) = self._context.session, self._keys(rows)
        change = self._as_rows(arguments.change(delta, grad, shape, self._dtype, self._spec))
        if type(given := grad if delta is None else delta) is not np.ndarray:
            self._check_labels(rows, given)
        if session.options.check_finite:
            checks.check_finite(session, self._spec, [change])
        return self._stored, keys, change

    def _check_labels(self, rows: Any, x: Any) -> None:
        labels.check_rows(self._spec, rows, x)
        labels.check(self._context, self._spec, x)

    def _as_rows(self, array: Array) -> Array:
        if array.dtype != self._dtype:
            if self._dtype == np.float16:
                checks.refuse_overflow(array, self._spec)
            with np.errstate(all="ignore"):
                array = array.astype(self._dtype, order="C")
        return np.ascontiguousarray(array).reshape(-1, self._spec.width)

    @property
    def _stored(self) -> StoredTable:
        return self._context.declared.tables[self._spec.name]

    @exclusive
    def _pull(self, rows: ArrayLike, create: bool) -> Array:
        context, (keys, shape) = self._context, self._keys(rows)
        context.refuse_split_update()
        operation = context.session.tables.pull_many([(self._stored, keys)], bool(create))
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

    def _pull_all(self) -> Array:
        keys = self.keys() if self._spec.open else range(len(self))
        out = np.empty((len(keys), *self._spec.shape[1:]), self._dtype)
        for block in self._blocks(len(keys)):
            out[block] = self.pull(keys[block], create=False)
        return out

    def _blocks(self, rows: int) -> Iterator[slice]:
        """At least one, as a pull of no rows still ends a step."""
        step = max(_BLOCK_BYTES // (self._row_bytes + 32), 1)
        return (slice(start, start + step) for start in range(0, max(rows, 1), step))
