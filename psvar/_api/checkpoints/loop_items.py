"""A resumable loop's iterable: takes it to a saved position, and checks its items."""

import collections
import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from psvar._api.checkpoints import batches, entries
from psvar._api.checkpoints.generators import Access, Draws
from psvar._api.values import leaves, structure
from psvar._errors import CheckpointError, UsageError

END = object()

_MARKS = 16  # how many of the last marked items are compared
_STRIDE = 31  # the first so many items are marked, and then one in so many
_SAMPLES = 32  # of an array or a container
_RUN_NO_CODE = range, list, tuple, str, np.ndarray, itertools.count


class Place(NamedTuple):
    """Where a checkpoint has this worker."""

    position: int
    is_finished: bool
    saved: Mapping[str, Any]  # what `Items.capture` gave, on this worker or one in its place
    workers: tuple[int, int]  # how many there were, and are
    positions: tuple[int, ...]  # of all that there were
    is_new: bool  # whether there was no such worker


class Items:
    def __init__(self, iterable: Iterable[Any], generators: Mapping[str, Access]) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise UsageError(f"a {type(iterable).__name__} is not iterable. Pass range(n), say.")
        self.runs_code = type(iterable) not in _RUN_NO_CODE
        self.batches = batches.batches_of(iterable)
        if self.batches is not None and not getattr(iterable, "in_order", True):
            raise UsageError("a DataLoader with in_order=False has no position. Leave that out.")
        self._iterable = iterable
        self._own_state = entries.of_object(iterable) if self.batches is None else None
        self._is_skipped = not (self.batches is not None or isinstance(iterable, range))
        self._draws = Draws(generators if self.runs_code and self._is_skipped else {})
        self._iterator: Iterator[Any] = iter(())
        self._marks: collections.deque[int] = collections.deque(maxlen=_MARKS)
        self._is_put_back = self._has_marked_last = False
        self._rows = 0  # of the first item
        # What decides the items, where that is known.
        self._settings: list[Any] = [] if self.batches is None else [self.batches.settings]
        if isinstance(iterable, range):
            self._settings = [{"start": iterable.start, "step": iterable.step}]
        try:
            self.length: int | None = len(iterable)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError, OverflowError):
            self.length = None

    def capture(self) -> dict[str, Any]:
        facts = {"length": self.length, "settings": self._settings}
        facts |= {"marks": list(self._marks), "rows": self._rows, "is put back": self._is_put_back}
        if self.batches is not None:
            facts["done by"] = self.batches.done_by
        if self._own_state:
            return {"facts": facts, "state": entries.value_of(self._iterable, "the iterable")}
        return {"facts": facts, "draws": self._draws.records}

    def put_back(self) -> None:
        """The last item is not done. A state of the iterable's own would be past it."""
        self._own_state, self._is_put_back = None, True
        if self._has_marked_last:
            self._marks.pop()

    def start(self) -> None:
        self._iterator = self._draws.watch(-1, functools.partial(iter, self._iterable))

    def fetch(self, number: int) -> Any:
        """The item with this number, which is the next, or END."""
        if not self._is_skipped:
            return next(self._iterator, END)
        if self._own_state:
            return self._marked(number)
        return self._draws.watch(number, lambda: self._marked(number))

    def resume(self, place: Place, strict: bool, on_skip: Callable[[], object]) -> None:
        position, facts = place.position, place.saved.get("facts", {})
        is_alike = place.workers[0] == place.workers[1]
        if self._own_state and "state" in place.saved and is_alike:
            # Once it has run out, its state may be that of a new epoch.
            is_same = self.length is not None and facts.get("length") in (None, self.length)
            if not place.is_finished or is_same or not facts:
                self._restore_state(place)
                return
        if not self._can_leave_out_done_parts(place) and strict:
            raise CheckpointError(
                f"the {place.workers[0]} workers that saved the checkpoint were between "
                f"{position} and {max(place.positions)} iterations, so on {place.workers[1]} some "
                "data would be trained on twice. Resume on as many and stop that job with SIGUSR1, "
                "which brings all to one position. Or pass strict=False to repeat that data."
            )
        count = self._skip(place, on_skip)
        if not (change := self._change(place, count)):
            return
        if self._own_state and place.is_finished and is_alike and self.length is None:
            self._restore_state(place)
        elif strict and is_alike and count < position:
            raise CheckpointError(
                f"the run is already past the end of this loop: it has done {position} iterations, "
                f"and the iterable ends after {count} items. Make it longer, or pass strict=False "
                "to take it as finished."
            )
        elif strict:
            raise CheckpointError(
                f"this loop would skip or repeat data if it went on after {position} iterations: "
                f"{change}. Give it the same items as before; those of psvar.batches are the same "
                "on any number of workers. Or pass strict=False to go on there all the same, or "
                "another path to start afresh."
            )

    def _can_leave_out_done_parts(self, place: Place) -> bool:
        """Another number of workers goes on from the slowest, and the others were ahead."""
        (old, new), ahead = place.workers, list(place.positions)
        has_lead = old != new and max(ahead) > place.position
        if (own := self.batches) is None:  # numbers alone are no data
            return not has_lead or isinstance(self._iterable, range | itertools.count)
        earlier = [*place.saved.get("facts", {}).get("done by", ()), *[ahead] * has_lead]
        own.done_by = [each for each in earlier if max(each) > place.position]
        # Each worker needs a sample of the smallest batch.
        if len(own.rest_of(place.position, np.arange(own.most_workers))) >= new:
            return True
        own.done_by = []
        return False

    def _restore_state(self, place: Place) -> None:
        assert self._own_state
        with entries.restoring("the iterable"):
            self._own_state.set(place.saved["state"])
        facts = place.saved.get("facts", {})
        self._marks.extend(facts.get("marks", ()))
        self._rows = facts.get("rows", 0)
        self._iterator = iter(() if place.is_finished else self._iterable)

    def _skip(self, place: Place, on_skip: Callable[[], object]) -> int:
        """Returns how many items it has left out."""
        position, iterable = place.position, self._iterable
        if not self._is_skipped:
            if self.batches is not None:
                self.batches.start_at(position)
            self._iterator = iter(iterable[position:] if isinstance(iterable, range) else iterable)
            return position if self.length is None else min(position, self.length)
        records = place.saved.get("draws", {})
        is_known = "facts" in place.saved and place.workers[0] == place.workers[1]
        names = set().union(*records.values()) if is_known else None
        self._iterator = self._draws.repeat(-1, functools.partial(iter, iterable), records, names)
        for number in range(position):
            is_marked = not 0 < number < position - _MARKS * _STRIDE
            fetch = functools.partial(self._marked, number) if is_marked else self._next
            if self._draws.repeat(number, fetch, records, names) is END:
                return number
            on_skip()
        return position

    def _change(self, place: Place, count: int) -> str | None:
        (old, new), facts = place.workers, place.saved.get("facts")
        if count < place.position:
            return f"its iterable ends after {count} items"
        if not (facts and count):
            return None
        if self._settings and facts["settings"] not in ([], self._settings):
            return (
                f"its items were made with {facts['settings']}, and are now with {self._settings}"
            )
        if any("batch_size" in each for each in facts["settings"]) and self._settings:
            return None
        pairs = zip(reversed(facts["marks"]), reversed(self._marks), strict=False)
        is_same = all(saved == now for saved, now in pairs)
        if old == new:
            return None if is_same else "its items differ from those of the run that has saved"
        workers = f"on {old} worker(s) and on {new}"
        if self.length and (length := facts["length"]):
            # As when the data is split by worker, and not each batch.
            is_split = new < old and length < self.length <= (length + 1) * old / new * 1.1
            if self.length < length or (is_split and self.length >= length * old / new / 1.25):
                return f"it has {length} and {self.length} items {workers}"
        # The parts of a batch shrink as the workers grow, unless rounding hides that.
        is_scaled = self._rows != facts["rows"] or 0 < self._rows * abs(new - old) < new
        return (
            None
            if is_same or is_scaled or place.is_new
            else f"it has other items of the same size {workers}"
        )

    def _next(self) -> Any:
        return next(self._iterator, END)

    def _marked(self, number: int) -> Any:
        if number:
            item = self._next()
        else:
            with batches.recording() as self._settings:
                item = self._next()
            self._rows = next((len(x) for x in _parts(item) if getattr(x, "ndim", 0)), 0)
        self._has_marked_last = item is not END and (number < _STRIDE or not number % _STRIDE)
        if self._has_marked_last:
            self._marks.append(mark(item))
        return item


def _parts(item: Any) -> Collection[Any]:
    return structure.sample(item, 3, _SAMPLES).values()


def mark(item: Any) -> int:
    """A checksum of a sample of it. Floats count with 3 digits, as another CPU may round apart."""
    crc, parts = 0, _parts(item)
    for part in parts:
        if isinstance(part, float) and not all(isinstance(each, float) for each in parts):
            continue  # a rate, say, that comes from an entry
        if leaves.is_tensor(part) and part.is_cpu and leaves.is_dense(part):
            with contextlib.suppress(UsageError):
                part = leaves.read(part, "") if part.element_size() != 2 else part.shape
        if type(part) is np.ndarray and part.dtype.kind in "biuf":
            some = part.flat[:: part.size // _SAMPLES | 1]
            if some.dtype.kind == "f":
                some = np.frexp(some)[0].astype(np.float16)
            crc = zlib.crc32(some.tobytes(), crc)
        elif isinstance(part, int | np.integer | float | np.floating | str | bytes):
            text = f"{part:.3g}" if isinstance(part, float | np.floating) else part
            crc = zlib.crc32(
                ascii(text[:256] if isinstance(text, str | bytes) else int(text)).encode(), crc
            )
    return crc
