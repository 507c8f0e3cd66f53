"""`resumable`: a loop that loads its newest checkpoint, and saves between its passes."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from psvar._api import checkpoint_calls, entries, unsynced
from psvar._api.context import Context, exclusive
from psvar._api.draws import Draws
from psvar._api.loop_entries import LoopEntries
from psvar._api.storable import Decoder, Encoder
from psvar._checkpoint.loop_series import LoopSeries
from psvar._checkpoint.loop_state import STATE_PREFIX, Section, Snapshot, own_prefix
from psvar._checkpoint.manifest import LoopWorker
from psvar._checkpoint.requests import LoopRequest, Outcome, ResumeRequest
from psvar._errors import UsageError
from psvar._runtime import process, sites

_END = object()


class Loop:
    def __init__(self, context: Context, iterable: Iterable[Any], given: LoopEntries) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise UsageError(f"a {type(iterable).__name__} is not iterable. Pass range(n), say.")
        self._context = context
        self._iterable = iterable
        self._own_state = entries.of_object(iterable)
        self._runs_code = not isinstance(iterable, range | list | tuple)
        self._entries = given
        self._draws = Draws(given.generators if self._runs_code and not self._own_state else {})
        self._id = context.session.worker.id
        self._position = self._start = 0  # how many passes are done, and were at the call
        self._was_finished = False  # in the checkpoint that it has loaded

    def begin(self, plan: ResumeRequest) -> Iterator[Any]:
        """The iterable is skipped through first, as its code may change what is restored."""
        outcome, series = self._load(plan)
        own = self._take_position(outcome)
        items = self._iterator(outcome, own)
        if outcome.manifest:
            self._restore(outcome, own)
        self._entries.note_start()
        return self._passes(items, series)

    # Resuming

    @exclusive
    def _load(self, plan: ResumeRequest) -> tuple[Outcome, LoopSeries]:
        context, checkpoints = self._context, self._context.checkpoints
        self._capture(copies=False)  # which refuses what cannot be stored
        context.advice.note_resumable(plan.path)
        checkpoints.listen_for_signal()
        request = LoopRequest(plan, tuple(self._entries.state), tuple(self._entries.local))
        outcome = checkpoint_calls.take_part(context, "resumable", request)
        assert checkpoints.loop
        return outcome, checkpoints.loop

    def _take_position(self, outcome: Outcome) -> LoopWorker | None:
        """Returns what this worker has saved, if it can use that."""
        if not (saved := outcome.manifest):
            return None
        loop, workers = saved.loop, len(self._context.session.membership.workers)
        own = loop.workers[self._id] if loop and len(loop.workers) == workers else None
        self._position = self._start = saved.worker_steps[self._id] if own else saved.step
        self._was_finished = bool(own and own.is_finished)
        if (
            own
            and self._entries.local
            and not own.local
            and loop
            and any(w.local for w in loop.workers)
        ):
            process.warn(
                f"{self._context.session.who} was lost before this save: it has no local in it."
            )
        if loop and not own and self._id == 0:
            process.warn(
                f"the checkpoint was saved by {len(loop.workers)} worker(s), and this job has "
                f"{workers}. All go on after {self._position} passes, even if a pass now stands "
                "for more or less data. What each worker had of its own is not restored: local, "
                "and any changes, pushes or gradients that were not yet synced."
            )
        return own

    def _iterator(self, outcome: Outcome, own: LoopWorker | None) -> Iterator[Any]:
        saved = own.iterable if own else {}
        if self._own_state and "state" in saved:
            entries.restore(self._iterable, "the iterable", saved["state"], outcome.arrays)
            return iter(() if self._was_finished else self._iterable)  # or it might begin again
        draws = self._draws
        make: Callable[[], Iterator[Any]] = functools.partial(iter, self._iterable)
        if not self._position:
            return draws.watch(-1, make)
        draws.records = _decoded(saved, outcome).get("draws", {})
        items = draws.repeat(-1, make)
        progress, fetch = self._context.session.rank.progress, functools.partial(next, items, _END)
        for number in range(self._position):
            if draws.repeat(number, fetch) is _END:
                process.warn(
                    f"the iterable at {sites.caller_name()} ends after {number} items, but the "
                    f"checkpoint has {self._position} passes done. The loop counts as finished."
                )
                return iter(())
            progress.steps.count += 1
        if not self._was_finished:
            return items
        # The checkpoint also has the effects of the code that follows the last item.
        return iter(()) if (item := fetch()) is _END else itertools.chain([item], items)

    @exclusive
    def _restore(self, outcome: Outcome, own: LoopWorker | None) -> None:
        """The shared values come after the entries, as a model may be both."""
        context, loop = self._context, outcome.manifest and outcome.manifest.loop
        everything = context.declared.select()
        try:
            self._entries.restore(loop.state if loop else {}, own.local if own else {}, outcome)
        finally:
            for copy in everything.copies:
                copy.value[...] = copy.last
            if own:
                unsynced.restore(context, _decoded(own.unsynced, outcome))
            context.declared.after_pull(everything)
        for label, held in _decoded(own.gradients if own else {}, outcome).items():
            if label in self._entries.gradients:
                self._entries.gradients[label].restore(held)

    # Saving

    def _passes(self, items: Iterator[Any], series: LoopSeries) -> Generator[Any, None, None]:
        checkpoints, worker = self._context.checkpoints, self._context.session.loops
        fetch, has_ended = functools.partial(next, items, _END), False
        worker.must_stop(self._position, False)
        earlier_task = self._context.session.tasks.in_hand
        try:
            while (item := self._draws.watch(self._position, fetch)) is not _END:
                if self._position == self._start:
                    self._refuse_tasks(earlier_task)
                yield item
                if self._context.checkpoints.loop is not series:
                    raise UsageError("a resumable loop has begun within another. Keep one of them.")
                self._position += 1
                asks = checkpoints.loop_save_is_late()
                if worker.must_stop(self._position, asks or series.is_multiple(self._position)):
                    self._stop(series, is_finished=False, asks=asks)
            self._stop(series, is_finished=True, asks=False)
            has_ended = True
        finally:
            if not has_ended and checkpoints.loop is series:
                worker.quit()

    def _refuse_tasks(self, earlier: object) -> None:
        """After a restart each worker would skip whichever items it happened to get."""
        if self._context.session.tasks.in_hand not in (None, earlier):
            raise UsageError(
                "this resumable loop takes its items from psvar.tasks, so a restart would repeat "
                "some and lose others. Loop over batches, and call tasks within each pass."
            )

    @exclusive
    def _stop(self, series: LoopSeries, is_finished: bool, asks: bool) -> None:
        context, worker = self._context, self._context.session.loops
        for label in self._entries.left_behind() if self._position > self._start else ():
            context.advice.note_entry_left_behind(label)
        # An iterable may have run code after its last item, or might begin again from there.
        has_new_end = is_finished and self._runs_code and not self._was_finished
        is_new = has_new_end or self._position != series.saved_position
        series.snapshot = self._snapshot(copies=False)
        context.run(worker.stop(self._position, is_finished, is_new, asks), "save")
        is_needed = is_finished and context.session.rank.protocol.passes.may_save
        if is_needed:
            # Others may still save, and the script is about to change these arrays.
            series.snapshot = self._snapshot(copies=True)
            context.run(worker.sit_out_save(), "save")
        if series.has_saved_end or not is_needed:
            series.snapshot = None

    def _snapshot(self, copies: bool) -> Snapshot:
        """Training goes on if an entry has come to hold what cannot be stored."""
        try:
            return self._capture(copies)
        except UsageError as error:
            return Snapshot(error=f"on {self._context.session.who}, {error}")

    def _capture(self, copies: bool) -> Snapshot:
        def section(prefix: str, values: Mapping[str, Any]) -> Section:
            encoder = Encoder(prefix, copies)
            nodes = {name: encoder.encode(value, name) for name, value in values.items()}
            return Section(nodes, list(encoder.tensors.values()))

        (state, local), own = self._entries.values(), own_prefix(self._id)
        place = (
            {"state": self._own_state.get()} if self._own_state else {"draws": self._draws.records}
        )
        gradients = {label: held.capture() for label, held in self._entries.gradients.items()}
        return Snapshot(
            section(STATE_PREFIX, state),
            section(f"{own}local/", local),
            section(f"{own}iterable/", place),
            section(f"{own}unsynced/", unsynced.capture(self._context)),
            section(f"{own}gradients/", gradients),
            unsynced.watch(self._context),
        )


def _decoded(nodes: Mapping[str, Any], outcome: Outcome) -> dict[str, Any]:
    decoder = Decoder(outcome.arrays, in_place=False)
    return {name: decoder.decode(node) for name, node in nodes.items()}
