"""The table, as users hold it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from psvar import _arguments, _guards, _table_arguments
from psvar._errors import UsageError
from psvar._node.row_client import Fetch
from psvar._protocol.messages import KEYS, SIZE
from psvar._protocol.placement import Spec
from psvar._store.dtypes import Array, DType, check_key_dtype, dtype_named

if TYPE_CHECKING:
    from psvar._job import Job

_BLOCK_BYTES = 16 << 20


class Prefetch:
    """Rows on their way. Made by `Table.prefetch`."""

    __module__ = "psvar"

    def __init__(self, job: "Job", fetch: Fetch, shape: tuple[int, ...]) -> None:
        self._job = job
        self._outcome: Fetch | Array = fetch
        self._shape = shape

    def result(self) -> Array:
        """Waits for the rows. They are what `pull` would have given when they were asked for."""
        if isinstance(self._outcome, Fetch):
            with self._job._caller as member:
                rows = member.run(member.tables.finish_pull(self._outcome))
            self._outcome = rows.reshape(self._shape)
        return self._outcome


class Table:
    """Rows that live only on the servers. Made by `psvar.table`.

    `rows` is an integer, or a list, range or integer array of any shape.
    """

    __module__ = "psvar"

    def __init__(self, job: "Job", spec: Spec) -> None:
        self._job = job
        self._spec = spec
        self._dtype = dtype_named(spec.dtype)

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

    def pull(self, rows: ArrayLike | None = None) -> Array:
        """A new array of these rows. With no rows: all, in the order of `keys()`."""
        if rows is None:
            return self._pull_all()
        with self._job._caller as member:
            keys, shape = self._keys(rows)
            return member.run(member.tables.pull(self._job._stored(self), keys)).reshape(shape)

    def prefetch(self, rows: ArrayLike) -> Prefetch:
        """Starts a pull, which goes on while this worker computes."""
        with self._job._caller as member:
            keys, shape = self._keys(rows)
            fetch = member.run(member.tables.start_pull(self._job._stored(self), keys))
            return Prefetch(self._job, fetch, shape)

    def push(
        self, rows: ArrayLike, delta: ArrayLike | None = None, *, grad: ArrayLike | None = None
    ) -> None:
        """Sends a change of these rows, or a gradient. A repeated row's values are summed first."""
        with self._job._caller as member:
            keys, shape = self._keys(rows)
            change = self._as_rows(_arguments.change(delta, grad, shape, self._dtype, self._spec))
            if member.options.check_finite:
                _guards.check_finite(member, self._spec, [change])
            member.run(member.tables.push(self._job._stored(self), keys, change))

    def assign(self, rows: ArrayLike | None, x: ArrayLike | None, root: int = 0) -> None:
        """A barrier that sets the `rows` of worker `root` to its `x`."""
        with self._job._caller as member:
            root, new = _arguments.root(root, len(member.layout.workers)), None
            if root == member.worker.id:
                keys, shape = self._keys(rows)
                array = _arguments.fitting(x, shape, self._dtype, "x", self._spec.label)
                new = keys, self._as_rows(array)
            member.run(member.tables.assign(self._job._stored(self), new, root))

    def keys(self, dtype: DTypeLike = np.int64) -> Array:
        """The rows that exist, sorted, as int64 or uint64. On an open table it waits as a pull."""
        check_key_dtype(dtype)
        if not self._spec.open:
            return np.arange(len(self), dtype=dtype)
        return np.sort(self._survey(KEYS).view(dtype))

    def __len__(self) -> int:
        """How many rows exist. On an open table it waits as a pull."""
        return int(self._survey(SIZE).sum()) if self._spec.open else self._spec.shape[0]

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
        keys = _table_arguments.keys(rows, self._spec)
        return keys.reshape(-1), keys.shape + self._spec.shape[1:]

    def _as_rows(self, array: Array) -> Array:
        if array.dtype != self._dtype:
            with np.errstate(all="ignore"):
                array = array.astype(self._dtype, order="C")
        return np.ascontiguousarray(array).reshape(-1, self._spec.width)

    def _survey(self, action: int) -> Array:
        with self._job._caller as member:
            return member.run(member.tables.survey(self._job._stored(self), action))

    def _pull_all(self) -> Array:
        keys = self.keys() if self._spec.open else range(len(self))
        out = np.empty((len(keys), *self._spec.shape[1:]), self._dtype)
        for block in self._blocks(len(keys)):
            out[block] = self.pull(keys[block])
        return out

    def _blocks(self, rows: int) -> Iterator[slice]:
        """At least one, as a pull of no rows still ends a step."""
        step = max(_BLOCK_BYTES // (self._spec.width * self._spec.itemsize + 32), 1)
        return (slice(start, start + step) for start in range(0, max(rows, 1), step))
