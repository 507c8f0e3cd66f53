"""`sync`, blocking or overlapped with the user's code."""

from psvar._api import arguments
from psvar._api.context import Context, OfJob, exclusive
from psvar._api.tables import batches
from psvar._api.variables import checks
from psvar._api.variables.device_syncing import DeviceSync
from psvar._engine.local_copy import NO_VARIABLES, LocalCopy, Selection
from psvar._engine.replay import Replay
from psvar._errors import UsageError
from psvar._runtime.interfaces import Label


class PendingSync:
    """A sync that runs while its worker computes. Made by `psvar.sync(wait=False)`.

    >>> W = psvar.shared(np.zeros(1), "W")
    >>> for step in range(3):
    ...     W += 1
    ...     handle = psvar.sync(wait=False)  # merges the last one first
    >>> handle.wait()
    """

    __module__ = "psvar"

    def __init__(self, context: Context) -> None:
        self._context = context
        self._merges_before = context.merges

    def wait(self) -> None:
        """Merges the result into the variables, and keeps the local changes made meanwhile.

        The worker's next call that pushes, pulls or waits does the same first.

        >>> handle = psvar.sync(wait=False)
        >>> handle.wait()
        """
        if self._context.merges == self._merges_before:
            merge_now(self)


@exclusive
def merge_now(_owner: OfJob) -> None:
    """A call that does nothing else."""


def sync(
    context: Context, names: tuple[str, ...] | None, given: float | None, barrier: bool, wait: bool
) -> PendingSync | None:
    """No `names` stand for all variables, and None for none. `given` is the weight, if any."""
    declared = context.declared
    key = "sync", names, len(declared.copies)
    plan: _Plan = context.plans.get(key) or context.plans.keep(key, _Plan(context, names), 1)
    if (
        plan.needs_checks
        or barrier
        or not wait
        or declared.optimizers
        or declared.hooks
        or declared.waiting
        or context.split
        or context.rebound
        or context.idle_syncs.is_looking
    ):
        return _sync_with_checks(context, plan, given, bool(barrier), wait)
    weight = 1.0 if given is None else arguments.weight(given)
    if plan.replayed(context, weight):
        return None
    return _sync_with_checks(context, plan, given, False, True)


class _Plan:
    def __init__(self, context: Context, names: tuple[str, ...] | None) -> None:
        session, self.is_step = context.session, names is None
        self.selection = NO_VARIABLES if names is None else context.declared.select(names)
        self.label = Label("sync", self.selection.names)
        self.checks_values = bool(session.options.check_finite or self.selection.narrow)
        self.needs_checks = self.checks_values or session.is_observer
        self._replay: Replay | None = None
        self._is_planned = False

    def replayed(self, context: Context, weight: float) -> bool:
        session = context.session
        if not self._is_planned:
            self._replay = session.plan(session.worker.replay_of_sync, self.selection)
            self._is_planned = True
        if (replay := self._replay) and (weight == 1.0 or (weight and replay.takes_weight)):
            return bool(session.replay(replay, None, weight, self.label))
        return False


def _sync_with_checks(
    context: Context, plan: _Plan, given: float | None, barrier: bool, wait: bool
) -> PendingSync | None:
    if barrier and not wait:
        raise UsageError("a sync with barrier=True must wait. Leave out one of the two.")
    session, declared, idle_syncs = context.session, context.declared, context.idle_syncs
    selection = plan.selection
    if session.is_observer:
        if barrier or plan.is_step:
            context.refuse_on_observer("a barrier" if barrier else "step")
        context.run(session.worker.pull(selection), "pull", selection.names)
        declared.after_pull(selection)
        return None if wait else PendingSync(context)
    weight = 1.0 if given is None else arguments.weight(given)
    if declared.optimizers:
        declared.refuse_changed_optimizer()
    if context.split:
        context.refuse_split_update()
    if not selection.mask and any(each.weighted_by == weight for each in declared.waiting.values()):
        weight = given = 1.0
    for copy, check in declared.sync_checks.items():
        if selection.mask >> copy.number & 1:
            check()
    may_stay = declared.device_hooks and wait and weight and not barrier
    on_device = DeviceSync(context, selection) if may_stay else None
    if plan.checks_values or declared.hooks or context.rebound:
        _prepare(context, on_device.rest if on_device else selection)
    if weight != 1 and not (weight and session.options.mode == "sync"):
        _check_weight(context, weight, selection)
    if declared.waiting:
        is_ended = _push_waiting_rows(context, weight, is_closing=barrier and not given)
        if is_ended and given is None and not (selection.mask or barrier):
            return None if wait else PendingSync(context)  # or it would be a step ahead of others
    if on_device and on_device.run(weight):  # last, as the others may refuse
        selection = on_device.rest
    elif on_device:
        _prepare(context, on_device.taken)

    if not wait:
        handle, idle_syncs.is_looking = PendingSync(context), False
        session.run(session.worker.start_sync(selection, weight), Label("push", selection.names))
        context.overlap = selection
        return handle
    checksum = idle_syncs.before_sync(session, selection) if idle_syncs.is_looking else None
    is_unusual = (
        barrier or on_device or (declared.optimizers and session.worker.unchanged(selection))
    )
    if is_unusual or not plan.replayed(context, weight):
        operation = session.worker.sync(selection, None if given is None else weight, barrier)
        session.run(operation, Label("sync", selection.names))
    if declared.hooks:
        declared.after_pull(selection)
    if checksum is not None:
        idle_syncs.after_sync(session, selection, checksum)
    return None


def _narrow(context: Context, selection: Selection) -> list[LocalCopy]:
    """The servers see it if a lone change to an int32 sum has wrapped, as their sum then does."""
    return [
        copy
        for copy in selection.narrow
        if copy.spec.dtype != "int32"
        or copy.buffer.mean
        or context.session.worker.has_pushed(copy.number)
    ]


def _prepare(context: Context, selection: Selection) -> None:
    session = context.session
    context.declared.before_push(selection)
    for copy in selection.copies if session.options.check_finite else ():
        checks.check_finite_change(session, copy)
    for copy in _narrow(context, selection):
        checks.check_change_fits(session, copy)
    while context.rebound:
        if (copy := context.declared.copies[context.rebound.pop()]) in selection.copies:
            raise UsageError(
                f"{copy.spec.label} has been replaced by a plain array, whose changes no other "
                "worker and no checkpoint would get. That is what `W = W - d` does: write "
                "`W -= d`, or `W.value = new`."
            )


def _push_waiting_rows(context: Context, weight: float, is_closing: bool) -> bool:
    """A worker with no gradients counts in their mean, unless it has come to its loop's end.

    Returns whether a read has ended the optimizer's step, and nothing has been pushed since.
    """
    session, waiting = context.session, context.declared.waiting.values()
    for each in waiting:
        each.check(weight)
    pushes = [push for each in waiting if (push := each.take_for_sync())]
    operation = batches.pushing(context, pushes)
    open_step = session.rank.open_step
    context.run(open_step.hold(), "push", "waiting gradients")
    open_step.expects_sync |= not is_closing
    was_hurried, is_ended, has_met_sync = open_step.take_news()
    if not is_closing or any(push.has_rows for push in pushes):
        context.run(open_step.hold(operation), "push", "waiting gradients")
    if has_met_sync and not is_closing:
        raise UsageError(
            "some workers read an embedding between the optimizer's step and this sync, and others "
            "did not. A read ends the step, so this sync would meet the others' next one. Evaluate "
            'after the sync, or give the embeddings update="step".'
        )
    if was_hurried and weight != 1 and not is_closing:
        raise UsageError(
            f"weight={weight:g} comes too late for the rows: another worker read them after the "
            "optimizer's step, and so psvar ended this step with a weight of 1. Sync before any "
            'worker reads, or give the embeddings update="step".'
        )
    return is_ended and not pushes


def _check_weight(context: Context, weight: float, selection: Selection) -> None:
    """In sync mode, the coordinator also compares weights that reach no mean."""
    session, mode = context.session, context.session.options.mode
    is_uncompared = weight == 0 or (mode != "sync" and len(session.membership.workers) > 1)
    if is_uncompared and (mask := session.worker.unweighted_sum(selection)):
        spec = session.rank.store.directory.variables[mask.bit_length() - 1].spec
        raise UsageError(
            f"weight={weight:g} would be ignored, as {spec.label} has reduce={spec.reduce!r}. "
            "Leave weight out, or declare it with reduce='mean'."
        )
    if mode != "sync":
        has_pushed = context.session.worker.has_pushed
        tables = [
            table
            for name, table in context.declared.tables.items()
            if has_pushed(table.number) or name in context.declared.waiting
        ]
        for spec in [copy.spec for copy in selection.copies] + [table.spec for table in tables]:
            if spec.reduce == "mean":
                raise UsageError(
                    f"weight={weight:g} needs mode 'sync': in mode {mode!r}, the mean of "
                    f"{spec.name!r} divides by num_workers(). Leave weight out."
                )
    for table in () if weight else context.declared.tables.values():
        if table.update.mean and table.number in context.session.rank.executor.rows.held.deleted:
            raise UsageError(
                f"weight=0 drops this step's pushes to the mean of {table.spec.name!r}, and would "
                "drop its delete too. End this step with another weight."
            )
