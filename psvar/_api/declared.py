"""What one worker has declared, by name."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from psvar._api import arguments
from psvar._api.variables.claims import Claims
from psvar._data.plan_cache import PlanCache
from psvar._data.tables.table import StoredTable
from psvar._engine.device_copy import DeviceCopy
from psvar._engine.local_copy import LocalCopy, Selection
from psvar._errors import UsageError
from psvar.optim import Optimizer


class Hooks(NamedTuple):
    """Keep a variable's array in step with storage that it stands in for, such as a GPU's."""

    before_push: Callable[[], None]
    after_pull: Callable[[], None]
    flush: Callable[[], None] | None


class DeviceHooks(NamedTuple):
    """Take the place of those in a sync on the device."""

    backend: Any
    kept: DeviceCopy
    before_sync: Callable[[], Any]
    after_sync: Callable[[], None]


class WaitingRows(Protocol):
    """A table's gradients that an adapter keeps on the worker until the next `sync` or `step`."""

    table: Any
    weighted_by: float | None  # this worker's weight, if its gradients have that in them already

    def check(self, weight: float) -> None:
        """May refuse a sync with this weight."""

    def take_for_sync(self) -> Any:
        """The `Gradient` that it is to push, or None."""

    def drop(self) -> None:
        """A load has replaced the rows that they were made for."""

    def check_at_end(self) -> None:
        """Raises if they never reached the table."""

    def capture(self) -> dict[str, Any]:
        """For a resumable loop, as arrays and numbers."""

    def restore(self, saved: dict[str, Any]) -> None: ...


class Declared:
    def __init__(self, plans: PlanCache) -> None:
        self.copies: dict[str, LocalCopy] = {}
        self.tables: dict[str, StoredTable] = {}
        self.labels: dict[str, list[Any]] = {}  # the axes of what has been given them
        self.constants: set[str] = set()
        self.hooks: dict[LocalCopy, Hooks] = {}
        self.device_hooks: dict[LocalCopy, DeviceHooks] = {}
        self.sync_checks: dict[LocalCopy, Callable[[], None]] = {}  # which may average
        self.waiting: dict[str, WaitingRows] = {}  # by table
        # Called with the entries, before each save (False) and after each load (True).
        self.checkpoint_checks: list[Callable[[list[Any], bool], None]] = []
        self.claims = Claims()
        self.optimizers: dict[int, tuple[Optimizer, dict[str, Any]]] = {}  # with their attributes
        self._with_rate: dict[str, int] = {}
        self._plans = plans

    def new_name(self, name: str) -> str:
        if (name := arguments.name(name)) in self.copies or name in self.tables:
            raise UsageError(
                f"name={name!r} is already declared on this worker. Use what the first call "
                "returned, or pick another name."
            )
        return name

    def add(self, item: LocalCopy | StoredTable, optimizer: Optimizer | None) -> None:
        name = item.spec.name
        if isinstance(item, LocalCopy):
            self.copies[name] = item
            self.claims.add(item.value, name)
        else:
            self.tables[name] = item
        if optimizer is not None:
            self.optimizers[id(optimizer)] = optimizer, vars(optimizer).copy()
        if getattr(optimizer, "lr", None) is not None:
            self._with_rate[name] = item.number

    def accept_rates(self) -> None:
        """The script has told the servers of a rate, which it may also keep in its own objects."""
        for optimizer, attributes in self.optimizers.values():
            attributes.update({"lr": vars(optimizer)["lr"]} if "lr" in attributes else {})

    def refuse_changed_optimizer(self) -> None:
        for optimizer, attributes in self.optimizers.values():
            if (now := vars(optimizer)) != attributes:
                if changed := [key for key in attributes if now.get(key) != attributes[key]]:
                    raise UsageError(
                        f"{changed[0]} of a {type(optimizer).__name__} has changed since its "
                        "declaration, but the servers have a copy of their own. Leave it alone, "
                        "and use psvar.set_learning_rate or a schedule for the rate."
                    )
                attributes.update(now)

    def select(self, names: tuple[str, ...] = ()) -> Selection:
        """No names stand for all variables."""
        selection: Selection | None = self._plans.get(key := ("select", names or len(self.copies)))
        if selection is None:
            selection = Selection(map(self.copies.__getitem__, names or self.copies))
            self._plans.keep(key, selection, len(selection.copies) // 8)
        return selection

    def with_rates(self, targets: Iterable[str]) -> dict[str, int]:
        """The numbers of these targets, or of all that have a learning rate, by name."""
        names = sorted(set(targets) or self._with_rate)
        lacking = [repr(name) for name in names if name not in self._with_rate]
        if lacking or not names:
            subject = lacking[0] if lacking else "this job"
            raise UsageError(f"{subject} has no optimizer with an lr. Declare it with one.")
        return {name: self._with_rate[name] for name in names}

    def before_push(self, selection: Selection) -> None:
        for copy in selection.copies if self.device_hooks else ():
            if hooks := self.device_hooks.get(copy):
                hooks.kept.write_back()
        self._call_hooks(selection, lambda hooks: hooks.before_push())

    def after_pull(self, selection: Selection) -> None:
        self._call_hooks(selection, lambda hooks: hooks.after_pull())

    def _call_hooks(self, selection: Selection, call: Callable[[Hooks], None]) -> None:
        if not self.hooks:
            return
        found = list(filter(None, map(self.hooks.get, selection.copies)))
        try:
            for hooks in found:
                call(hooks)
        finally:
            for flush in dict.fromkeys(hooks.flush for hooks in found if hooks.flush):
                flush()
