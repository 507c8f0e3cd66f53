"""What one worker has declared, and the checks of the calls that name it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from psvar import _arguments
from psvar._errors import UsageError
from psvar._store.table import StoredTable
from psvar._table import Table
from psvar._variable import SharedVariable
from psvar._worker.replica import Replica, Selection, select

if TYPE_CHECKING:
    from psvar._job import Job


class Mirror(NamedTuple):
    """Keeps a variable's array in step with storage that it stands in for, such as a GPU's."""

    before_push: Callable[[], None]
    after_pull: Callable[[], None]


class Declared:
    def __init__(self, job: "Job") -> None:
        self.replicas: dict[str, Replica] = {}
        self.tables: dict[str, StoredTable] = {}
        self.mirrors: dict[Replica, Mirror] = {}
        self.claims = _arguments.Claims()
        self._job = job
        self._with_rate: dict[str, int] = {}
        self._everything: Selection | None = None

    def new_name(self, name: str) -> str:
        if (name := _arguments.name(name)) in self.replicas or name in self.tables:
            raise UsageError(
                f"name={name!r} is already declared on this worker. Use what the first call "
                "returned, or pick another name."
            )
        return name

    def add(self, item: Replica | StoredTable, optimizer: object) -> None:
        name = item.spec.name
        if isinstance(item, Replica):
            self.replicas[name], self._everything = item, None
            self.claims.add(item.value, name)
        else:
            self.tables[name] = item
        if getattr(optimizer, "lr", None) is not None:
            self._with_rate[name] = item.number

    def select(self, variables: Sequence[SharedVariable] = ()) -> Selection:
        """No variables stand for all."""
        if variables:
            return select(*map(self.replica_of, variables))
        self._everything = self._everything or select(*self.replicas.values())
        return self._everything

    def replica_of(self, variable: SharedVariable) -> Replica:
        if not isinstance(variable, SharedVariable):
            hint = "With no arguments it syncs all that is shared."
            if isinstance(variable, np.ndarray):
                hint = "`W = W - d` makes a plain array: write `W -= d`."
            elif isinstance(variable, Table):
                hint = "Any sync or step also sends a table's pushes, and it has no copy to pull."
            elif isinstance(variable, list | tuple):
                hint = "To sync a list of them, write psvar.sync(*variables)."
            raise UsageError(
                f"sync takes variables from psvar.shared, not a {type(variable).__name__}. {hint}"
            )
        return self.replicas[self._name_of(variable)]

    def with_rates(self, targets: Sequence[SharedVariable | Table]) -> dict[str, int]:
        """The numbers of these targets, or of all that have a learning rate, by name."""
        names = sorted({self._name_of(target) for target in targets} or self._with_rate)
        lacking = [repr(name) for name in names if name not in self._with_rate]
        if lacking or not names:
            subject = lacking[0] if lacking else "this job"
            raise UsageError(f"{subject} has no optimizer with an lr. Declare it with one.")
        return {name: self._with_rate[name] for name in names}

    def before_push(self, selection: Selection) -> None:
        for replica in selection.replicas if self.mirrors else ():
            if mirror := self.mirrors.get(replica):
                mirror.before_push()

    def after_pull(self, selection: Selection) -> None:
        for replica in selection.replicas if self.mirrors else ():
            if mirror := self.mirrors.get(replica):
                mirror.after_pull()

    def _name_of(self, target: SharedVariable | Table) -> str:
        if not isinstance(target, SharedVariable | Table):
            raise UsageError(f"a {type(target).__name__} is no variable or table of psvar.")
        if target._job is not self._job:
            raise UsageError(f"{target.name!r} belongs to a job that has ended. Declare it again.")
        return target.name
