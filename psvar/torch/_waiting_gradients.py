"""Keeps the gradients of a table's rows on the worker, in torch's sight, until they are pushed.

They are the `.grad` of an empty parameter, with a row for each distinct id. So clipping, a
`GradScaler` and `zero_grad` treat them as any others. A torch optimizer's step sets them aside, and
so never sees them. A module's `update` names the first event that pushes them: the backward pass,
the optimizer's step, or a sync.
"""

import copy
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import psvar
from psvar._adapting import batches, storage
from psvar.torch import _memory
from psvar.torch._memory import Array, as_array, as_tensor
from psvar.torch._models import models
from psvar.torch._rates import FollowedRate, ScaledRate

UPDATES = "optimizer", "step", "backward"
_FILLS = "normal_", "uniform_", "fill_", "zero_"
_MOST_PARTS = 32  # more are summed, which bounds their memory
# Gradients may miss some steps of other optimizers, or be zeroed, as in a GAN's first iteration.
_MOST_MISSES = 100


class Part(NamedTuple):
    ids: Array
    rows: torch.Tensor

    def times(self, factor: float) -> "Part":
        return Part(self.ids, self.rows * factor)


class Piece:
    """One table's share of a backward pass. It becomes a `Part` only if somebody looks."""

    def __init__(self, batch: batches.Batch, changes: torch.Tensor, order: int) -> None:
        self.batch, self._changes, self._order = batch, changes, order
        self.factor = 1.0

    @functools.cached_property
    def _places(self) -> Array:
        return self.batch.keys.places_of(self._order)

    @property
    def ids(self) -> Array:
        return self.batch.keys.route.keys[self._places].view(np.int64)

    @property
    def rows(self) -> torch.Tensor:
        return self._changes[torch.from_numpy(self._places)].mul_(-self.factor)

    def times(self, factor: float) -> "Piece":
        scaled = copy.copy(self)
        scaled.factor *= factor
        return scaled

    def __iter__(self) -> Iterator[Any]:
        return iter((self.ids, self.rows))


def hand_out(
    tables: list["WaitingGradients"], keys: batches.Keys, changes: torch.Tensor, is_scaled: bool
) -> None:
    """`changes` are minus the gradients of those keys."""
    batch = batches.Batch(keys, functools.partial(_on_host, changes, tables[0].dtype))
    for order, waiting in enumerate(tables):
        waiting.add(Piece(batch, changes, order), is_scaled)


def _on_host(rows: torch.Tensor, dtype: torch.dtype) -> Array:
    if _memory.is_on_host(rows):
        return as_array(rows.to(dtype))
    return as_array(_memory.host_buffer(rows, dtype).copy_(rows))


def _summed(parts: Sequence[Part | Piece]) -> Part:
    ids, places = np.unique(np.concatenate([part.ids for part in parts]), return_inverse=True)
    rows = torch.cat([part.rows for part in parts]) if len(parts) > 1 else parts[0].rows
    with torch.inference_mode(False):
        sums = rows.new_zeros(len(ids), rows.shape[1])
        return Part(ids, sums.index_add_(0, torch.from_numpy(places).to(rows.device), rows))


class _OwnRows(torch.Tensor):  # type: ignore[misc]
    """A gradient that passes for the workers' mean. It may be scaled, but not summed up."""

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **options: Any) -> Any:
        if function == torch.Tensor.data.__set__:  # which would change only this view
            function = torch.Tensor.copy_
        result = super().__torch_function__(function, *args, **options)
        results = result if isinstance(result, list | tuple) else [result]
        if any(isinstance(each, torch.Tensor) and not each.ndim for each in results):
            raise psvar.UsageError(
                "the gradient of a sharded embedding has only this worker's rows, so its norm or "
                "sum would be wrong. Use torch's clip_grad_norm_, or first call "
                "psvar.torch.average_gradients on the table's own module, on all workers."
            )
        return result


class Anchor(nn.Parameter):  # type: ignore[misc]
    """Python code sees the waiting gradients. Autograd and DDP see a parameter of no elements."""

    waiting: "WaitingGradients"

    @property
    def grad(self) -> torch.Tensor | None:
        if not (part := self.waiting.shown()):
            return None
        # Not every norm takes a tensor of no elements.
        rows = part.rows if len(part.ids) else part.rows.new_zeros(1, part.rows.shape[1])
        return rows.as_subclass(_OwnRows) if self.waiting.passes_for_mean else rows

    @grad.setter
    def grad(self, rows: torch.Tensor | None) -> None:
        self.waiting.replace(rows)

    @grad.deleter
    def grad(self) -> None:
        self.waiting.replace(None)

    @property
    def data(self) -> torch.Tensor:
        """Older code initialises this."""
        data = torch._C.TensorBase.data.__get__(self)
        vars(data).update(dict.fromkeys(_FILLS, self.refuse_init))
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, value)

    def refuse_init(self, *_: object, **__: object) -> None:
        raise psvar.UsageError(
            f"this parameter only stands in for the rows of table {self.waiting.table.name!r}, "
            "which would keep their values. Leave it out here, and give the module init=, or "
            "initialise the model before psvar.torch.shard."
        )

    normal_ = uniform_ = fill_ = zero_ = refuse_init

    def sum(self, *args: Any, **options: Any) -> torch.Tensor:
        """`0 * p.sum()` is a common way to make DDP see a parameter as used."""
        return _Touch.apply(self).sum(*args, **options)

    def refuse_gradient(self, gradient: torch.Tensor | None) -> None:
        """A hook. Lookups give this parameter itself none."""
        if gradient is not None:
            raise psvar.UsageError(
                f"the loss has a term in the parameter that stands in for the rows of table "
                f"{self.waiting.table.name!r}, which would not reach them. Leave it out, and give "
                "the table's optimizer a weight_decay, or penalize the module's output."
            )


class _Touch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_: Any, anchor: torch.Tensor) -> torch.Tensor:
        return anchor.clone()

    @staticmethod
    def backward(*_: Any) -> None:
        return None


def waiting_in(parameters: Iterable[Any]) -> list["WaitingGradients"]:
    anchors = (each for each in parameters if isinstance(each, Anchor))
    return [each.waiting for each in anchors if each.waiting.update != "backward"]


def waiting_for(optimizer: Any) -> list["WaitingGradients"]:
    return waiting_in(each for group in optimizer.param_groups for each in group["params"])


def send(tables: list["WaitingGradients"]) -> None:
    """Pushes their gradients, and leaves the step open for a sync's weight."""
    for waiting in tables:
        if waiting.update == "optimizer" and waiting.sent_in == storage.open_step(waiting.table):
            waiting.table.pull([])  # ends that step, as each of an optimizer's is one update
    if tables:
        batches.push(tables[0].table, [each.take() for each in tables])
    for waiting in tables:
        waiting.sent_in = storage.open_step(waiting.table)


class WaitingGradients:
    def __init__(
        self, table: psvar.Table, dtype: Any, device: Any, update: str, rate: type[ScaledRate]
    ) -> None:
        trains = storage.rule(table) is not None
        # Stands in for the weight: .to() and requires_grad_() act on it, and autograd follows it.
        self.anchor = anchor = Anchor(torch.empty(0, 1, dtype=dtype, device=device), trains)
        self.update = update = update if trains else "backward"  # nothing has to wait
        self.table, self.dtype, self.rate = table, dtype, rate(table, anchor)
        self.is_sharded = rate is FollowedRate
        self.is_left_out = False  # by average_gradients, since the last backward pass
        self.is_judged = False  # a GradScaler's step is under way, and may skip them
        self.is_due = False  # at the end of the optimizer's step that is under way
        self.stepped: list[Any] = []  # those that an optimizer's step has set aside
        self.sent_in: int | None = None  # the step of their last push, unless a sync came later
        self.weighted_by: float | None = None  # by average_gradients, since the last sync
        self.factor = 1.0  # which that weight has yet to give the open gradients
        self._optimizer: weakref.ref[Any] | None = None  # the last that has stepped with them
        self._has_seen_other_step = False  # since then, and since the last backward pass
        self._stepped_rate: float | None = None  # for a sync, which a scheduler's step may precede
        self._open: list[Any] = []  # of Parts and Pieces
        # Of the one open part, once it has been shown: its version, and its norm at that time.
        self._version: int | None = None
        self._norm: torch.Tensor | None = None
        self._is_scaled = False
        self._shares: Array | None = None  # after an average: what this worker sends of each row
        self._has_averaged = False
        self._misses: int | None = 0  # None once it is clear that they reach the table
        self._is_saved = False  # whether a loop has captured all that waits
        self._is_in_sync_mode = storage.mode(table) == "sync"
        anchor.waiting = self
        if trains:
            anchor.register_hook(anchor.refuse_gradient)
        if update != "backward":
            storage.hold_until_sync(table, self, may_be_left_open=update == "optimizer")
            models().tables.append(self)

    @property
    def is_in_lockstep(self) -> bool:
        """Whether all workers take each of the optimizer's steps together."""
        return self._is_in_sync_mode and self.update == "optimizer" and self.anchor.requires_grad

    @property
    def is_averaged(self) -> bool:
        return self._shares is not None

    @property
    def passes_for_mean(self) -> bool:
        """After `average_gradients`, or under DDP. The servers will make that mean."""
        is_meant = self.is_left_out or not models().averaged
        return self.is_sharded and is_meant and not self.is_averaged and models().are_averaged

    # Between the backward pass and the optimizer's step

    def add(self, piece: Piece, is_scaled: bool) -> None:
        if is_scaled and self.update == "backward":
            raise psvar.UsageError(
                f'table {self.table.name!r} has update="backward", so its gradient would leave '
                "before the GradScaler can unscale or skip it. Leave out that option."
            )
        self._open = [*self._unless_zeroed(), piece]
        self._version, self._shares, self._is_saved = None, None, False
        self._is_scaled |= is_scaled
        self._has_seen_other_step = self.is_left_out = False
        if len(self._open) > _MOST_PARTS:
            self._open = [_summed(self._open)]

    def shown(self) -> Part | None:
        if self._open and self._version is None:
            self.show(_summed(self._open))
        return self._open[0] if self._open else None

    def show(self, part: Part, shares: Array | None = None) -> None:
        self._open, self._version, self._shares = [part], part.rows._version, shares
        is_watched = shares is None and models().are_averaged
        self._norm = part.rows.double().norm() if is_watched else None

    def replace(self, rows: torch.Tensor | None) -> None:
        if rows is None:
            was_open = bool(self._open)
            self.discard()
            self._note_miss(was_open)
        elif (part := self.shown()) and rows.shape == part.rows.shape:
            self._open, self._version = [Part(part.ids, rows.as_subclass(torch.Tensor))], -1
        elif rows.numel() and (not part or len(part.ids)):
            raise psvar.UsageError(
                f"the gradient of table {self.table.name!r} has a row for each id that it has "
                f"met, and cannot be replaced by one of shape {tuple(rows.shape)}."
            )

    def discard(self) -> None:
        self._open, self._version, self._shares, self._is_scaled = [], None, None, False
        self.factor = 1.0

    def _note_optimizer(self) -> None:
        """One that has the module."""
        if self.update == "optimizer":
            self._misses = None

    def note_unscaled(self) -> None:
        self._note_optimizer()
        if part := self.shown():
            self.show(part, self._shares)

    def check_own_changes(self) -> None:
        """The script may have scaled them by hand, which is right if all have by one factor."""
        if self._norm is None or not (self._is_changed and self._unless_zeroed()):
            return
        factor, self._norm = float(self._open[0].rows.double().norm() / self._norm), None
        name = f"table {self.table.name!r} has changed gradients: first call average_gradients"
        tolerance = max(1e-5, torch.finfo(self.anchor.dtype).eps)
        if abs(psvar.average(factor, name=name) - factor) > tolerance * factor:
            raise psvar.UsageError(
                f"the workers have changed the gradients of table {self.table.name!r} in different "
                "ways. Each sees only its own rows, so their models would drift apart. Clip with "
                "torch's clip_grad_norm_, or first call psvar.torch.average_gradients on it."
            )

    # An optimizer's step

    def set_aside(self, optimizer: Any, earlier: list[Part]) -> None:
        """For a fused optimizer, a GradScaler leaves the unscaling and skipping to the step."""
        self.rate.note_step(optimizer)
        self._stepped_rate = self.rate.now() if self.update == "step" else None
        if self._open and not getattr(optimizer, "found_inf", None):
            scale = getattr(optimizer, "grad_scale", None)
            own = self._own_parts()
            if scale is not None:
                own = [Part(ids, rows / scale.to(rows.device)) for ids, rows in own]
            self.stepped = earlier + own
            self._has_averaged |= self.is_averaged
        if len(self.stepped) > _MOST_PARTS:
            self.stepped = [_summed(self.stepped)]
        self._optimizer, self._has_seen_other_step = weakref.ref(optimizer), False
        self._note_optimizer()
        self.is_due = self.update == "optimizer" and bool(self.stepped or self.is_in_lockstep)
        self.discard()

    def note_other_step(self) -> None:
        """That of an optimizer that lacks the module. A shared model's next sync may be far off."""
        self._has_seen_other_step = True
        self._note_miss(bool(self._open) and not models().shared)

    def take(self) -> batches.Gradient:
        """No rows are a push too, and count in the divisor of a mean."""
        rate = self._stepped_rate if self.stepped and self.update == "step" else self.rate.now()
        parts = self.stepped + self._own_parts()
        self.stepped, self.is_due = [], False
        self.discard()
        if not parts:
            nothing = np.empty(0, np.int64), np.empty((0, self.table.shape[1] or 0))
            return batches.Gradient(self.table, nothing, rate)
        self._misses = None
        if len(parts) == 1 and isinstance(parts[0], Piece):
            return batches.Gradient(self.table, parts[0].batch, rate, parts[0].factor)
        ids, rows = parts[0] if len(parts) == 1 else _summed(parts)
        return batches.Gradient(self.table, (ids, _on_host(rows, self.dtype)), rate)

    # For the sync: see WaitingRows

    def check(self, weight: float) -> None:
        if self.is_judged:  # this sync is part of a step that the scaler skips
            self.discard()
        if self._is_scaled and self._open and not self._are_left_to_optimizer:
            raise psvar.UsageError(
                f"the gradients of table {self.table.name!r} are still scaled by a GradScaler. "
                "Give its module's parameters to a torch optimizer, and call scaler.step on that "
                "before the sync."
            )
        if weight != 1 and (self._has_averaged or self.is_averaged or self.weighted_by is not None):
            raise psvar.UsageError(
                f"the workers have already averaged the gradients of table {self.table.name!r}, "
                f"or weighted them, in average_gradients or to clip them, so weight={weight:g} "
                "comes too late. Give it to average_gradients before any clipping, and not here."
            )

    def take_for_sync(self) -> batches.Gradient | None:
        counts = self._is_in_sync_mode and self.anchor.requires_grad and self.sent_in is None
        is_due = not self._are_left_to_optimizer and (counts or self.stepped or self._own_parts())
        self.sent_in, self._has_averaged, self.weighted_by = None, False, None
        return self.take() if is_due else None

    def drop(self) -> None:
        self.stepped, self._has_averaged, self.sent_in = [], False, None
        self.discard()

    def check_at_end(self) -> None:
        is_untrained = self._misses is not None and (self._open or self._misses > 1)
        if (self.stepped or is_untrained) and not self._is_saved:
            raise self._never_sent()

    def capture(self) -> dict[str, Any]:
        """It sums nothing, as that would change the order of later sums."""
        is_sent = self.sent_in == storage.open_step(self.table)
        if not (self.stepped or self._open or is_sent):
            return {}
        self._is_saved = True
        lists = {"stepped": self.stepped, "open": self._unless_zeroed()}
        saved = {k: [[ids, as_array(rows.cpu())] for ids, rows in v] for k, v in lists.items()}
        marks = {"marks": [self._is_scaled, self._has_averaged], "sent": is_sent}
        return saved | marks | {"shares": self._shares, "rate": self._stepped_rate}

    def restore(self, saved: dict[str, Any]) -> None:
        self.stepped, self._open = (
            [Part(ids, as_tensor(rows).to(self.anchor.device)) for ids, rows in saved[name]]
            for name in ("stepped", "open")
        )
        self._version, self._shares, self._misses = None, None, None
        if saved["shares"] is not None and self._open:
            self.show(self._open[0], saved["shares"])
        self._is_scaled, self._has_averaged = saved["marks"]
        self._stepped_rate = saved.get("rate")
        self.sent_in = storage.open_step(self.table) if saved.get("sent") else None
        self._is_saved = True

    @property
    def _are_left_to_optimizer(self) -> bool:
        """As what a GAN's generator pass leaves in the critic, whose `zero_grad` is yet to come."""
        if self.update != "optimizer" or not (self._optimizer and self._optimizer()):
            return False
        return self._has_seen_other_step or self.sent_in == storage.open_step(self.table)

    @property
    def _is_changed(self) -> bool:
        return self._version is not None and self._open[0].rows._version != self._version

    def _unless_zeroed(self) -> list[Part]:
        """`zero_grad(set_to_none=False)` must not leave old ids to be pushed."""
        return [] if self._is_changed and not self._open[0].rows.any() else self._open

    def _own_parts(self) -> list[Part]:
        if not (parts := self._unless_zeroed()) or self._shares is None:
            return parts if self.factor == 1 else [each.times(self.factor) for each in parts]
        own, (ids, rows) = np.flatnonzero(self._shares), parts[0]
        factors = torch.from_numpy(self._shares[own, None]).to(rows)
        return [Part(ids[own], rows[torch.from_numpy(own)] * factors)]

    def _note_miss(self, is_one: bool) -> None:
        if is_one and self._misses is not None and not self.stepped:
            self._misses += 1
            if self._misses >= _MOST_MISSES:
                self._misses = None
                raise self._never_sent()

    def _never_sent(self) -> psvar.UsageError:
        cure = "Give the module's parameters to your torch optimizer, or call"
        return psvar.UsageError(
            f"table {self.table.name!r} has had gradients that never reached its rows. "
            f"{cure if self.update == 'optimizer' else 'Call'} psvar.step() in each iteration, "
            "before zero_grad. If it is not to be trained, call its requires_grad_(False)."
        )
