"""Shares the parameters and buffers of a module."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor, jit, nn

import psvar
from psvar._adapting import checked_name
from psvar._adapting.storage import Attachment
from psvar.optim import Optimizer
from psvar.torch import _adaptive, _frozen, _memory
from psvar.torch._link import Link
from psvar.torch._model_state import Entry, ModelState, memory_of
from psvar.torch._models import differing, models, summary
from psvar.torch._staging import Staging

_CHECKSUM = "frozen checksum"
_CURE = "call assign() of what share returned, on every worker"


def share(
    model: nn.Module,
    name: str | None = None,
    *,
    reduce: str = "mean",
    optimizer: Optimizer | None = None,
    root: int = 0,
    exclude: str | Sequence[str] = (),
    **options: Any,
) -> "SharedModule":
    """Shares a model's parameters and buffers. From now on `psvar.sync()` covers them.

    Buffers are always averaged, and frozen parameters are sent only once.

    Args:
        model: Its variables are named as in `model.state_dict()`.
        name: Goes in front of those names, with a dot. Give one to each of several models.
        reduce: "mean" to average the workers' changes of the parameters, or "sum" to add them.
        optimizer: One of `psvar.optim`, which the servers run on that combined change.
        root: The worker whose model all start from.
        exclude: The names of parameters, buffers or submodules that stay local.
        options: Further ones of `psvar.shared`, for the trained parameters.

    >>> model = torch.nn.Linear(3, 1)
    >>> list(psvar.torch.share(model).variables)
    ['weight', 'bias']
    """
    if not isinstance(model, nn.Module):
        raise psvar.UsageError(
            f"share takes a torch.nn.Module, not a {type(model).__name__}. Pass the model itself, "
            "or put loose parameters in an nn.ParameterDict."
        )
    if any(isinstance(module, jit.ScriptModule) for module in model.modules()):
        raise psvar.UsageError(
            "the model holds a TorchScript module, which takes no hooks. Share the model first, "
            "and script it afterwards."
        )
    prefix = "" if name is None else f"{checked_name(name)}."
    options |= {"reduce": reduce, "optimizer": optimizer}
    return SharedModule(model, prefix, exclude, root, options)


class SharedModule:
    """The variables of a model. Made by `psvar.torch.share`.

    >>> shared = psvar.torch.share(torch.nn.Linear(3, 1), "critic")
    >>> shared.variables["bias"].name
    'critic.bias'
    """

    __module__ = "psvar.torch"

    def __init__(
        self, model: nn.Module, prefix: str, exclude: Any, root: int, options: dict[str, Any]
    ) -> None:
        self._model, self._prefix, self._options = model, prefix, options
        self._model_state = ModelState(model, exclude)
        self._is_alone = psvar.num_workers() == 1
        self._variables: dict[str, psvar.SharedVariable] = {}
        self._links: dict[str, Link] = {}  # under each name of a tied tensor
        self._on_host: dict[Link, Attachment] = {}  # those that have not been seen on a GPU
        self._is_in_sync_mode = psvar.stats()["mode"] == "sync"
        self._wants_sgd = self._is_in_sync_mode and not self._is_alone  # see _adaptive.py
        self._pulls = 0
        self._has_begun = False  # with a sync or a load
        self._attachment: Attachment | None = None  # that of any one variable
        self._staging = Staging()
        self._is_settling = False
        self._pulls_due: dict[Link, int] = {}  # until nothing is left of the last local step
        models().shared.add(self)
        _adaptive.install()
        self._take_in(self._model_state.entries(), root)

    @property
    def variables(self) -> Mapping[str, psvar.SharedVariable]:
        """The variables, by their names within the model."""
        return MappingProxyType(self._variables)

    def sync(self, **options: Any) -> Any:
        """`psvar.sync` of this model alone, with the same `options`.

        >>> shared = psvar.torch.share(torch.nn.Linear(3, 1))
        >>> shared.sync(weight=32)
        """
        sync: Any = psvar.sync
        return sync(*self._variables.values(), **options)

    def pull(self) -> None:
        """Overwrites the model, unsynced changes included, with the shared values.

        >>> shared = psvar.torch.share(torch.nn.Linear(3, 1))
        >>> shared.pull()
        """
        for variable in self._variables.values():
            variable.pull()

    def assign(self, root: int = 0) -> None:
        """A barrier that makes every worker's model that of worker `root`, as it is now.

        Call it after `load_state_dict`, and after replacing, adding or unfreezing parameters.

        >>> model = torch.nn.Linear(3, 1)
        >>> shared = psvar.torch.share(model)
        >>> _ = model.load_state_dict(torch.nn.Linear(3, 1).state_dict())
        >>> shared.assign()
        """
        entries = self._model_state.entries()
        self._settle()
        # The arrays come first, as a device may still have to write to them.
        arrays = [
            (each, each.value) for name, each in self._variables.items() if name in self._links
        ]
        for link in self._links.values():
            link.read()
        self._staging.flush()
        for variable, array in arrays:
            variable.assign(array, root)
        self._take_in(entries, root)

    def _has_any(self, parameters: Iterable[Tensor]) -> bool:
        return not {id(link.tensor) for link in self._links.values()}.isdisjoint(
            map(id, parameters)
        )

    def _has_exchange(self) -> bool:
        """Whether a `sync(wait=False)` has yet to be merged."""
        return bool(self._attachment and self._attachment.has_pending_sync)

    def _settle(self) -> None:
        """Merges an overlapped sync now, as it would add the others' changes to new weights."""
        if self._attachment and self._has_exchange():
            self._is_settling = True
            try:
                self._attachment.merge_pending_sync()
            finally:
                self._is_settling = False

    def _note_local_step(self) -> None:
        # The merge of an exchange that is under way keeps the step, so it does not count.
        self._pulls_due = dict.fromkeys(self._links.values(), 1 + self._has_exchange())

    def _is_pulled_since_local_step(self) -> bool:
        """Whether a sync has taken the local steps, or a pull or load has discarded them."""
        return bool(self._pulls_due) and all(due <= 0 for due in self._pulls_due.values())

    def _take_in(self, entries: list[Entry], root: int) -> None:
        """Declares what has no variable yet, and sends the frozen parameters."""
        frozen = []
        # psvar.shared sees only a copy of a tensor on a GPU.
        taken = {
            memory_of(link.tensor): shared._prefix + link.names[0]
            for shared in models().shared
            for link in shared._links.values()
        }
        for entry in entries:
            if link := next(filter(None, map(self._links.get, entry.names)), None):
                self._links = dict.fromkeys(entry.names, link) | self._links
            elif entry.is_frozen:
                frozen.append(entry)
            elif other := taken.get(memory_of(entry.tensor)):
                raise psvar.UsageError(
                    f"{self._prefix + entry.names[0]!r} uses the same memory as variable "
                    f"{other!r}, so its changes would count twice. Share it once: pass "
                    f"exclude=[{entry.names[0]!r}], or share both models as one."
                )
            else:
                self._declare(entry, root)
        self._follow_to_device()
        _frozen.send(frozen, self._prefix, root)
        self._frozen = _frozen.Frozen(self._uncovered())

        # A checkpoint has no frozen parameters, but this tells whether it was made with these.
        # It also gives a model of tables alone something to sync: no variables would mean all.
        checksum = np.array(self._frozen.checksum, np.int64)
        if _CHECKSUM in self._variables:
            self._variables[_CHECKSUM].assign(checksum, root)
        elif frozen or not self._variables:
            variable = psvar.shared(checksum, self._prefix + _CHECKSUM, root=root)
            self._add(_CHECKSUM, variable, lambda: None, lambda: None)
            if psvar.is_observer() and int(variable) != self._frozen.checksum:
                raise psvar.UsageError(
                    "this observer's frozen parameters differ from the workers', and it is sent "
                    "none. Load or seed them alike on every rank, before sharing the model."
                )

    def _declare(self, entry: Entry, root: int) -> None:
        link, name = Link(self._model, entry, self._staging, self._settle), entry.names[0]
        # A sum, an optimizer or compression could make a running variance negative.
        options = self._options if entry.is_trained else {"reduce": "mean"}
        variable = psvar.shared(link.array, self._prefix + name, root=root, **options)
        link.write()
        self._staging.flush()
        self._links.update(dict.fromkeys(entry.names, link))
        write = functools.partial(self._write, link)
        self._on_host[link] = self._add(name, variable, link.read, write)
        self._on_host[link].allow_device()

    def _follow_to_device(self) -> None:
        for link in [each for each in self._on_host if not _memory.is_on_host(each.tensor)]:
            note_pull = functools.partial(self._note_pull, link)
            self._on_host.pop(link).keep_on_device(link.tensor, link.follow, note_pull)

    def _add(self, name: str, variable: psvar.SharedVariable, read: Any, write: Any) -> Attachment:
        self._attachment = Attachment(variable, read, write, self._staging.flush)
        if not self._variables:
            self._attachment.add_checks(self._check_sync, self._check_checkpoint)
        self._variables[name] = variable
        return self._attachment

    def _write(self, link: Link) -> None:
        if not (self._is_settling and link.is_overwritten):
            link.write()
        self._note_pull(link)

    def _note_pull(self, link: Link) -> None:
        link.is_overwritten &= self._is_settling
        self._pulls += 1
        if link in self._pulls_due:
            self._pulls_due[link] -= 1

    # Changes that are no training

    def _uncovered(self) -> dict[str, Tensor]:
        """Frozen parameters, and what has been added since. A cache is in no state_dict."""
        found = {}
        for name, tensor, is_parameter in self._model_state.tensors():
            if link := self._links.get(name):
                if tensor is not link.tensor:
                    link.follow()
            elif is_parameter or self._model_state.is_persistent(name):
                found[name] = tensor
        return found

    def _check_sync(self) -> None:
        uncovered = self._uncovered()
        if name := next((name for name, each in uncovered.items() if each.requires_grad), None):
            event = "unfrozen" if name in self._frozen.checksums else "added"
            raise psvar.UsageError(
                f"{name!r} was {event} after the model was shared, so each worker would "
                f"train its own. Right after such a change, {_CURE}."
            )
        if overwritten := [name for name, link in self._links.items() if link.is_overwritten]:
            self._check_overwritten(overwritten)
        if written := {name: uncovered[name] for name in self._frozen.written(uncovered)}:
            self._check_written(written)
            if not self._has_begun:  # the script would do the same before it resumes
                self._frozen = _frozen.Frozen(uncovered)
                if _CHECKSUM in self._variables and psvar.worker_id() == 0:
                    self._variables[_CHECKSUM].value[...] = self._frozen.checksum
        self._has_begun = True
        self._follow_to_device()

    def _check_overwritten(self, names: list[str]) -> None:
        """The mean of such a jump is right if all workers have made it in this step."""
        cause = f"{names[0]!r} was replaced, or set by load_state_dict, after it was shared"
        options = self._options
        is_mean = options["reduce"] == "mean" and not (
            options["optimizer"] or options.get("compress")
        )
        is_trained = any(self._links[name].tensor.requires_grad for name in names)
        if (is_trained and not is_mean) or not (self._is_alone or self._is_in_sync_mode):
            raise psvar.UsageError(
                f"{cause}. A sync would take the jump for a training step. To go on from the new "
                f"values, {_CURE}."
            )
        self._average(dict.fromkeys(names, np.zeros(2)), cause, needs_all=True)

    def _check_written(self, tensors: dict[str, Tensor]) -> None:
        def cause(name: str) -> str:
            return f"{name!r} is frozen or new, and has changed since the model was shared"

        own = {name: summary(tensor) for name, tensor in tensors.items()}
        for name in differing(own, self._average(own, cause(next(iter(own))), needs_all=False)):
            raise psvar.UsageError(
                f"{cause(name)}, in different ways on the workers. To give all one worker's "
                f"values, {_CURE}. To have it averaged, make it a buffer before sharing. To keep "
                f"it local, pass exclude=[{name!r}]."
            )
        self._frozen.mark(tensors)

    def _average(self, tree: dict[str, Any], cause: str, needs_all: bool) -> Any:
        """Workers that lack the cause do not call this. Their error quotes its name."""
        if self._is_alone or not self._attachment:
            return tree
        text = f"{cause}, but not on all workers. To give all one worker's values, {_CURE}."
        try:
            return self._attachment.average(tree, text, needs_all)
        except (psvar.DeadlockError, psvar.MismatchError):
            raise psvar.UsageError(text) from None

    def _check_checkpoint(self, entries: list[Any], has_loaded: bool) -> None:
        """It has frozen parameters only where their module is one of its entries."""
        modules = [each for each in entries if isinstance(each, nn.Module)]
        held = {id(x) for each in modules for x in (*each.parameters(), *each.buffers())}
        uncovered = self._uncovered()
        self._has_begun |= has_loaded
        if not (lacking := [name for name, each in uncovered.items() if id(each) not in held]):
            return
        then, now = self._frozen, _frozen.Frozen(uncovered)
        changed = [name for name in lacking if now.checksums[name] != then.checksums.get(name)]
        if has_loaded and _CHECKSUM in self._variables:
            saved = int(self._variables[_CHECKSUM])
            if saved == now.checksum:
                self._frozen = now
            elif changed or saved != then.checksum:
                raise psvar.UsageError(
                    "the checkpoint was saved with other frozen parameters than this model has, "
                    "and does not hold them. Give the model the same ones before sharing it, from "
                    "the same seed or file."
                )
        elif changed and not has_loaded:
            raise psvar.UsageError(
                f"{changed[0]!r} is frozen or new, and has changed since the model was shared, so "
                "the checkpoint would lack its values. Pass the model in state=. If a restart "
                f"makes the same change, {_CURE}."
            )
