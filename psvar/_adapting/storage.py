"""For an adapter's variables and tables: foreign storage, waiting gradients and whole tables."""

import weakref
from collections.abc import Callable
from typing import Any

from numpy.lib.stride_tricks import as_strided

from psvar._api import devices, functions
from psvar._api.checkpoints.entries import is_checkpointing as is_checkpointing
from psvar._api.collectives import averaging
from psvar._api.context import OfJob, beside_overlap, exclusive
from psvar._api.declared import DeviceHooks, Hooks, WaitingRows
from psvar._api.tables import table_state
from psvar._api.tables.table import Table
from psvar._api.variables.syncing import merge_now
from psvar._api.variables.variable import SharedVariable
from psvar._data.dtypes import Array
from psvar._engine.local_copy import NO_VARIABLES
from psvar._engine.state import Average

state_forms, read_state, write_state = table_state.forms, table_state.read, table_state.write


def hold_until_sync(table: Table, waiting: WaitingRows, may_be_left_open: bool) -> None:
    """Each `sync` and `step` pushes what `waiting` has.

    With `may_be_left_open`, another worker's read can end a step in which the table was pushed.
    """
    table._context.declared.waiting[table.name] = waiting
    table._context.session.rank.open_step.tables |= may_be_left_open << table._stored.number


def mode(table: Table) -> str:
    return table._context.session.options.mode


def rule(table: Table) -> Any:
    return table._stored.update.optimizer


def constant_rate(table: Table) -> float | None:
    """None if it has a schedule or no rate, or `set_learning_rate` was called for it."""
    update = table._stored.update
    return update.rate if update.new_rate is None and not callable(update.rate) else None


def core(table: Table) -> Any:
    """The compiled core, if its job uses that."""
    return table._context.session.rank.store.core


def is_declared(name: str) -> bool:
    declared = functions.current._context.declared
    return name in declared.copies or name in declared.tables


def sums(table: Table) -> bool:
    return table._spec.reduce == "sum"


def open_step(table: Table) -> int:
    """The number of the step that this worker's next push belongs to."""
    return table._context.session.rank.worker.steps


def is_pushed(table: Table) -> bool:
    """In that step."""
    return table._context.session.worker.has_pushed(table._stored.number)


@exclusive
def end_steps(table: Table, count: int) -> None:
    """Ends so many steps with no weight, from the one in which `table` was pushed last."""
    context, session = table._context, table._context.session
    context.run(session.rank.open_step.hold(), "step")
    for _ in range(count - (not is_pushed(table))):
        context.run(session.worker.sync(NO_VARIABLES, None, barrier=False), "step")
    session.rank.open_step.note_push()
    session.rank.worker.missed_weight = 0


def average(
    tree: Any, weight: float, name: str, inplace: bool = False, needs_all: bool = False
) -> tuple[Any, Average]:
    """The mean, and who was in it. Unless it `needs_all`, it goes on without absent workers."""
    return _average(functions.current, tree, weight, name, inplace, True, not needs_all)


@beside_overlap
def _average(owner: OfJob, /, *arguments: Any) -> tuple[Any, Average]:
    return averaging.average(owner._context, *arguments)


class Attachment:
    """Ties a variable to storage that numpy cannot view, such as a GPU's or a JAX array's.

    psvar calls `before_push` before it reads the variable's array, and `after_pull` after it has
    written it. In a call on several variables it calls all of the first before it reads any, and
    writes all before it calls the second. `before_push` may refuse with UsageError. Both may leave
    their copies to `flush`, which follows once for all variables that have it.
    """

    def __init__(
        self,
        variable: SharedVariable,
        before_push: Callable[[], None],
        after_pull: Callable[[], None],
        flush: Callable[[], None] | None = None,
    ) -> None:
        self._context = context = variable._context
        self._variable = variable
        self._copy = context.declared.copies[variable.name]
        context.declared.hooks[self._copy] = Hooks(before_push, after_pull, flush)

    def add_checks(
        self, before_sync: Callable[[], None], of_checkpoint: Callable[[list[Any], bool], None]
    ) -> None:
        """Both may refuse. The second gets the entries, and whether they have just been loaded."""
        self._context.declared.sync_checks[self._copy] = before_sync
        self._context.declared.checkpoint_checks.append(of_checkpoint)

    def average(self, tree: Any, name: str, needs_all: bool) -> Any:
        """From within the check before a sync."""
        return averaging.average(self._context, tree, 1, name, False, True, not needs_all)[0]

    def allow_device(self) -> None:
        """Before the user gets the variable, if `keep_on_device` may ever follow."""
        self._variable.__class__ = _DeviceVariable

    def keep_on_device(
        self, tensor: Any, before_sync: Callable[[], Any], after_sync: Callable[[], None]
    ) -> None:
        """Lets a sync work on the tensor itself, if that is on a GPU.

        Such a sync calls only `before_sync`, for the tensor as it is then, and `after_sync`.
        """
        session, variable = self._context.session, self._variable
        if devices.as_tensor(session, tensor) is None:
            return
        if not (kept := session.device.adopt(self._copy)):
            return
        if not (backend := devices.backend_for(session, tensor.device)):
            return

        def after() -> None:
            if variable._lent and variable._lent() is not None:
                kept.write_back()
            after_sync()

        self._context.declared.device_hooks[self._copy] = DeviceHooks(
            backend, kept, before_sync, after
        )

    @property
    def has_pending_sync(self) -> bool:
        """Whether a `sync(wait=False)` of the job has yet to be merged."""
        return self._context.is_live and self._context.overlap is not None

    merge_pending_sync = merge_now


class _DeviceVariable(SharedVariable):
    """Fetches its array from the device when that is asked for, and for as long as it is held."""

    __slots__ = ()

    @property
    def _value(self) -> Array:  # type: ignore[override]
        declared, own = self._context.declared, vars(SharedVariable)["_value"].__get__(self)
        if (
            copy := declared.copies.get(self._name)
        ) in declared.device_hooks and self._context.is_live:
            declared.device_hooks[copy].kept.write_back()
        if (lent := self._lent and self._lent()) is None:
            # Unlike a plain view, this one is the base of any views that are made of it.
            self._lent = weakref.ref(lent := as_strided(own))
        return lent
