"""`resumable`: a loop that loads its newest checkpoint, and saves between its iterations."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from psvar._api.checkpoints import checkpoint_calls, generators, unsynced
from psvar._api.checkpoints.entries import Entries
from psvar._api.checkpoints.held_gradients import HeldGradients, is_optimizer
from psvar._api.checkpoints.loop_checks import ReboundEntries, StrayOptimizers
from psvar._api.checkpoints.loop_items import END, Items, Place
from psvar._api.checkpoints.storable import decoded, section
from psvar._api.context import Context, beside_overlap, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._checkpoint.loop_series import LoopSeries
from psvar._checkpoint.loop_state import Snapshot, own_prefix
from psvar._checkpoint.manifest import LoopWorker
from psvar._checkpoint.requests import LoopRequest, Outcome
from psvar._engine.local_copy import NO_VARIABLES
from psvar._errors import CheckpointError, UsageError, echo_if
from psvar._protocol.calls import Call
from psvar._protocol.messages import BeginLoop
from psvar._runtime import process
from psvar._transport import notices

_NOTHING = LoopWorker(False, {}, {}, {}, {}, {}, {})


class Loop:
    def __init__(self, context: Context, iterable: Iterable[Any], entries: Entries) -> None:
        self._context = context
        self._entries = entries
        self._generators = generators.global_ones() | entries.generators()
        # By these, another number of workers tells whether a saved generator is its own.
        self._origins = {name: generators.checksum(g) for name, g in self._generators.items()}
        self._items = Items(iterable, self._generators)
        self._gradients = {
            label: HeldGradients(item) for label, item in entries.labelled() if is_optimizer(item)
        }
        self._rebound = ReboundEntries(entries)
        self._id = context.session.worker.id
        self._position = self._start = 0  # how many iterations are done, and were at the call
        self._ahead: list[Any] = []  # an item that has been fetched early
        self._was_finished = False  # in the checkpoint that it has loaded
        self._before: tuple[int, int] | None = None  # the steps and bytes pushed before this item
        # If it breaks out again where it did, the checkpoint already has what came before that.
        self._undo: Callable[[], None] | None = None
        self._watched: list[str] = []  # the entries of state in which a NaN would be new
        self._declared = 0  # the variables and tables, as a mask

    def begin(self, plan: LoopRequest) -> Iterator[Any]:
        outcome, series = self._load(plan)
        try:
            if outcome.manifest:
                self._resume(outcome, series.plan.load.strict)
            else:
                self._items.start()
        except BaseException:
            series.close()
            raise
        self._watched = self._entries.objects_without_nan()
        notices.send(notices.RESUMES, str(self._position))
        return self._iterations(series, plan.load.path)

    # Resuming

    @exclusive
    def _load(self, plan: LoopRequest) -> tuple[Outcome, LoopSeries]:
        context, checkpoints = self._context, self._context.checkpoints
        batches = self._items.batches
        call = Call("resumable", "" if batches is None else f"batches of {batches.settings}")
        with refusing_on_all(context, call.kind, call.name):
            self._refuse_used_path(plan)
            self._capture()  # which refuses what cannot be stored
        checkpoints.listen_for_signal()
        outcome = checkpoint_calls.take_part(context, call, BeginLoop(plan))
        self._declared = context.session.rank.worker.declared
        assert checkpoints.loop
        return outcome, checkpoints.loop

    def _refuse_used_path(self, plan: LoopRequest) -> None:
        done = self._context.finished_loops.get(plan.load.path)
        if done is not None and (self._items.length or 0) <= done:
            raise UsageError(
                f"an earlier loop of this job has finished on {plan.load.path}, so this one would "
                f"skip {done} items. Make one loop over all epochs, or give each a path of its own."
            )

    def _resume(self, outcome: Outcome, strict: bool) -> None:
        """The iterable is skipped through first, as its code may change what is restored."""
        context, saved = self._context, outcome.manifest
        assert saved
        old, new = len(saved.worker_steps), len(context.session.membership.workers)
        workers = saved.loop.workers if saved.loop else (_NOTHING,) * old
        own = workers[self._id % old]
        self._position = self._start = saved.position_of(self._id, new)
        self._was_finished = own.is_finished and old == new
        if (
            old == new
            and self._entries.given["local"]
            and not own.local
            and any(w.local for w in workers)
        ):
            process.warn(f"{context.session.who} was lost before this save: it has no local in it.")

        place, states = (
            decoded(own.iterable, outcome.arrays),
            decoded(own.generators, outcome.arrays),
        )
        origins = states.pop("origins", {})
        ours = {n for n, origin in self._origins.items() if old == new or origins.get(n) == origin}
        for record in place.get("draws", {}).values():
            for name in record.keys() - ours:
                del record[name]
        if any(not each.iterable for each in workers):  # a loss may have changed the items
            place.pop("facts", None)
        steps = context.session.rank.progress.steps

        def note_progress() -> None:
            steps.count += 1

        with self._entries.noting_advances():
            positions = saved.worker_steps if saved.loop else (saved.step,)
            where = Place(
                self._position, self._was_finished, place, (old, new), positions, self._id >= old
            )
            self._items.resume(where, strict, note_progress)

        self._entries.restore(
            saved, self._id if old == new else None, outcome, only_generators=True
        )
        for name in ours & states.keys():
            self._generators[name].set(states[name])
        if self._was_finished:  # the checkpoint has the effects of the code after the last item
            self._ahead = [self._items.fetch(self._position)]
        states = {name: generator.get() for name, generator in self._generators.items()}
        self._restore(outcome, workers, old == new)
        if old == new and place.get("facts", {}).get("is put back"):
            self._undo = functools.partial(self._restore, outcome, workers, True, is_again=True)
        for name, state in states.items():
            self._generators[name].set(state)

    @exclusive
    def _restore(
        self,
        outcome: Outcome,
        workers: tuple[LoopWorker, ...],
        is_alike: bool,
        is_again: bool = False,
    ) -> None:
        context = self._context
        count = len(context.session.membership.workers)

        def restore_unsynced() -> None:
            for each in workers[self._id :: count]:
                saved = decoded(each.unsynced, outcome.arrays)
                for own in saved.values() if is_again else ():
                    for key in own.keys() - {"value", "last"}:  # which are still in place
                        del own[key]
                unsynced.restore(context, saved, None if is_alike else count / len(workers))
            # Or only those that took them over would end a step at their next read.
            has_pushes = any("pushes" in n["keys"] for w in workers for n in w.unsynced.values())
            if has_pushes and not is_alike:
                operation = context.session.worker.sync(NO_VARIABLES, 1, False)
                context.run(operation, "sync")

        checkpoint_calls.restore_entries(context, self._entries, outcome, restore_unsynced)
        for label, held in decoded(
            workers[self._id].gradients if is_alike else {}, outcome.arrays
        ).items():
            if label in self._gradients:
                self._gradients[label].restore(held)

    # Saving

    def _iterations(self, series: LoopSeries, path: Path) -> Generator[Any, None, None]:
        context, items = self._context, self._items
        checkpoints, worker = context.checkpoints, context.session.loops
        state, check_at = context.session.rank.worker, self._start + 1
        earlier_task, has_ended = context.session.tasks.in_hand, False
        worker.must_stop(self._position, False)
        context.session.rank.open_step.expects_sync = False
        self._rebound.note_start()
        optimizers = StrayOptimizers()
        if not series.plan.load.strict:
            optimizers.close()
        try:
            while (
                item := self._ahead.pop() if self._ahead else items.fetch(self._position)
            ) is not END:
                if self._position == self._start:
                    self._refuse_tasks(earlier_task)
                self._before = state.steps, state.bytes_pushed
                if optimizers.has_seen_step:
                    optimizers.before_body()
                yield item
                self._position = optimizers.position = position = self._position + 1
                self._before = self._undo = None
                if checkpoints.loop is not series or state.declared != self._declared:
                    self._refuse_change(series)
                if position == check_at:  # ever more rarely
                    check_at += position - self._start
                    self._rebound.check()
                if optimizers.has_seen_step:
                    optimizers.check(self._entries)
                asks = checkpoints.loop_save_is_late()
                if worker.must_stop(position, asks or series.is_due(position)):
                    self._stop(series, is_finished=False, asks=asks)
            has_ended = True
            self._stop(series, is_finished=True, asks=False)
            context.finished_loops[path] = self._position
        finally:
            optimizers.close()
            if not has_ended and context.is_live and checkpoints.loop is series:
                self._quit(series)

    def _refuse_tasks(self, earlier: object) -> None:
        """After a restart each worker would skip whichever items it happened to get."""
        if self._context.session.tasks.in_hand not in (None, earlier):
            raise UsageError(
                "this resumable loop takes its items from psvar.tasks, so a restart would repeat "
                "some and lose others. Loop over batches, and call tasks within each iteration."
            )

    def _refuse_change(self, series: LoopSeries) -> NoReturn:
        if self._context.checkpoints.loop is not series:
            raise UsageError("a resumable loop has begun within another. Keep one of them.")
        rank = self._context.session.rank
        number = (rank.worker.declared & ~self._declared).bit_length() - 1
        raise UsageError(
            f"{rank.store.directory.variables[number].spec.label} was declared after the call of "
            "resumable, so a restart could not load it. Declare it before."
        )

    @beside_overlap
    def _stop(self, series: LoopSeries, is_finished: bool, asks: bool) -> None:
        context, worker = self._context, self._context.session.loops
        self._rebound.check()
        if context.declared.waiting:
            context.run(context.session.rank.open_step.end_for_save(), "save")
        # An iterable may have run code after its last item, or might begin again from there.
        has_new_end = is_finished and self._items.runs_code and not self._was_finished
        is_new = has_new_end or self._position != series.saved_position
        series.snapshot = self._snapshot()._replace(is_finished=is_finished)
        try:
            context.run(worker.stop(self._position, is_finished, is_new, asks), "save")
        finally:
            series.snapshot = series.snapshot if is_finished else None
        if is_finished and context.session.rank.protocol.passes.may_save:
            # Others may still save, and the script is about to change these arrays.
            series.snapshot = self._snapshot().copied()._replace(is_finished=True)
            context.run(worker.sit_out_save(), "save")
        elif is_finished:
            series.close()
        if series.has_saved_end:
            series.snapshot = None
        if error := series.error:
            raise echo_if(self._id != 0, CheckpointError(error))

    def _quit(self, series: LoopSeries) -> None:
        """The others' saves hold this worker as it is now. No push of it may be made twice."""
        session = self._context.session
        if self._before == (session.rank.worker.steps, session.rank.worker.bytes_pushed):
            self._items.put_back()
            if self._undo and session.is_healthy:
                self._undo()
        elif self._before:
            self._position += 1
        if len(session.membership.workers) == 1:
            series.close()
        elif session.is_healthy:
            series.snapshot = Snapshot(
                error=f"{session.who} has left the loop within a psvar call."
            )
            with contextlib.suppress(Exception):  # nobody could catch it here
                series.snapshot = self._snapshot_now()._replace(has_quit=True)
        session.loops.quit(self._position)

    @beside_overlap
    def _snapshot_now(self) -> Snapshot:
        return self._snapshot().copied()

    def _snapshot(self) -> Snapshot:
        """Training goes on if an entry has come to hold what cannot be stored."""
        try:
            self._entries.check(self._context, has_loaded=False)
            return self._capture()
        except UsageError as error:
            return Snapshot(error=f"on {self._context.session.who}, {error}")

    def _capture(self) -> Snapshot:
        states = {name: each.get() for name, each in generators.global_ones().items()}
        own = {
            "iterable": self._items.capture(),
            "unsynced": unsynced.capture(self._context),
            "gradients": {label: held.capture() for label, held in self._gradients.items()},
            "generators": states | {"origins": self._origins},
        }
        sections = {n: section(f"{own_prefix(self._id)}{n}/", own[n]) for n in own}
        sections |= self._entries.sections(self._id)
        return Snapshot(sections, synced_since=unsynced.watch(self._context), watched=self._watched)
