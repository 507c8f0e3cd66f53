"""`batches`: the same batches of samples on any number of workers."""

import contextlib
import itertools
import math
import os
import sys
import traceback
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Sized
from typing import Any, Protocol

import numpy as np

from psvar._api.context import Context, beside_overlap
from psvar._data.dtypes import Array
from psvar._errors import MismatchError, UsageError
from psvar._protocol.messages import Claim
from psvar._protocol.topics import BATCHES
from psvar._runtime import sites
from psvar._runtime.options import is_integer
from psvar._transport import notices

_SHUFFLE_ROUNDS = 8
_recordings: list[list[dict[str, Any]]] = []
_calls: weakref.WeakKeyDictionary[Context, Counter[int]] = weakref.WeakKeyDictionary()  # by stack


class Workers(Protocol):
    _context: Context

    def worker_id(self) -> int: ...
    def num_workers(self) -> int: ...
    def live_workers(self) -> list[int]: ...
    def is_observer(self) -> bool: ...


class Batches:
    """This worker's part of each batch, as int64 indices. Made by `psvar.batches`.

    `number` is that of the batch that was drawn last, from 0, also after a resume.
    """

    def __init__(
        self, job: Workers, size: int, batch_size: int, epochs: int, shuffle: bool, seed: int
    ) -> None:
        if isinstance(size, Sized) and not is_integer(size):
            raise UsageError("size= takes the number of samples, as in batches(len(X), 100).")
        given = {"size": size, "batch_size": batch_size, "epochs": epochs, "seed": seed}
        for (name, value), least in zip(given.items(), (1, 1, 0, 0), strict=True):
            if not (is_integer(value) and least <= value < 2**62):
                raise UsageError(
                    f"{name}={value!r:.40} is not valid. Pass an integer from {least} to 2**62 - 1."
                )
        if job.is_observer():
            raise UsageError("an observer gets no part of a batch. Leave batches to the workers.")
        self._job = job
        self._size, self._epochs, self._seed = int(size), int(epochs), int(seed)
        self._shuffles = bool(shuffle)
        self._in_epoch = -(-self._size // int(batch_size))
        self._start = 0
        self.number = -1  # of the batch that was drawn last, counted over all epochs
        # For each earlier number of workers: the positions up to which they have done their parts.
        self.done_by: list[list[int]] = []
        # What decides the samples of batch k. Neither the epochs nor the workers do.
        self.settings = {
            "size": self._size,
            "batch_size": int(batch_size),
            "shuffle": self._shuffles,
            "seed": self._seed * self._shuffles,
        }
        if job.num_workers() > 1:
            _check_alike(job, self.settings | {"epochs": self._epochs})
        self.most_workers = self._size // self._in_epoch
        _limit_growth(job._context, self.most_workers)
        if job.num_workers() > self.most_workers:
            raise UsageError(
                f"with size={size} and batch_size={batch_size} a batch has as few as "
                f"{self.most_workers} sample(s), for {job.num_workers()} workers. batch_size "
                "counts all workers together: raise it, or use fewer workers."
            )

    def __len__(self) -> int:
        return self._epochs * self._in_epoch

    def __iter__(self) -> Iterator[Array]:
        # This runs at the first `next`, so an iterator that a DataLoader throws away takes nothing.
        start, self._start = self._start, 0
        for epoch in range(start // self._in_epoch, self._epochs):
            shuffle = _Shuffle(self._size, self._seed, epoch) if self._shuffles else None
            for number in range(max(start - epoch * self._in_epoch, 0), self._in_epoch):
                for settings in _recordings:
                    settings += [self.settings] * (self.settings not in settings)
                first, end = (n * self._size // self._in_epoch for n in (number, number + 1))
                self.number = epoch * self._in_epoch + number
                samples = np.arange(first, end, dtype=np.int64)
                places = self._own_part(self.rest_of(self.number, samples))
                yield shuffle.apply(places) if shuffle else places

    def start_at(self, number: int) -> None:
        """The next iteration, and only that, leaves out so many batches."""
        self._start = number

    def rest_of(self, batch: int, samples: Array) -> Array:
        """Those that no earlier worker has done, which had run ahead of the others."""
        for positions in self.done_by:
            if min(positions) <= batch < max(positions):
                samples = _parts(samples, [at <= batch for at in positions])
        return samples

    def _own_part(self, samples: Array) -> Array:
        """Survivors keep their parts and divide those of the lost, so that no sample comes twice
        while one of them has yet to hear of a loss."""
        me, workers, live = self._job.worker_id(), self._job.num_workers(), self._job.live_workers()
        own = _part(samples, workers, me)
        if len(live) == workers:
            return own
        lost = _parts(samples, [each not in live for each in range(workers)])
        room = [
            len(_part(samples, len(live), place)) - len(_part(samples, workers, each))
            for place, each in enumerate(live)
        ]
        taken = np.split(lost, np.cumsum(room))[live.index(me)]
        return np.concatenate([own, taken])


@beside_overlap
def _check_alike(job: Workers, arguments: dict[str, Any]) -> None:
    """The first worker to make a call sets its arguments for all, and waits for none of them.

    Calls match by their whole stack, as one worker may make further ones through the same helper.
    """
    context, frames = job._context, traceback.walk_stack(sys._getframe())
    lines = [(os.path.basename(frame.f_code.co_filename), line) for frame, line in frames]
    calls = _calls.setdefault(context, Counter())
    calls[stack := zlib.crc32(ascii(lines).encode())] += 1
    own = ", ".join(f"{name}={value}" for name, value in arguments.items())
    claim = Claim(f"{BATCHES}{stack} {calls[stack]}", 0, (), own.encode(), sites.caller())
    first = context.run(context.session.versions.claim(claim), "declare", "batches")
    if (theirs := first.structure.decode()) != own:
        raise MismatchError(
            f"{context.session.who} called batches({own}) at {first.site}, but "
            f"{context.session.membership.describe(first.publisher)} called batches({theirs}), so "
            "samples would be repeated or left out. Pass the same on all workers, with the size "
            "of the whole data set: batches gives each worker its part."
        )


def _limit_growth(context: Context, workers: int) -> None:
    """For `psvar run --elastic`."""
    membership, each = context.session.membership, context.session.options.servers == "per-node"
    others = len(membership.observers) + (0 if each else len(membership.dedicated))
    notices.send(notices.MOST_RANKS, f"{workers + others}-{each:d}")


def _parts(samples: Array, are_wanted: list[bool]) -> Array:
    numbers = itertools.compress(itertools.count(), are_wanted)
    return np.concatenate([_part(samples, len(are_wanted), number) for number in numbers])


def _part(samples: Array, parts: int, number: int) -> Array:
    least, longer = divmod(len(samples), parts)
    first = number * least + min(number, longer)
    return samples[first : first + least + (number < longer)]


class _Shuffle:
    """A permutation of `range(size)` that no worker has to hold: a Feistel network.

    The numbers lie in a square, whose rows and columns are in turn rotated by random amounts.
    """

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size, self._side = size, math.isqrt(size - 1) + 1
        # numpy keeps the stream of a bit generator between releases, but not a Generator's.
        stream = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=[epoch]))
        bits = stream.random_raw((_SHUFFLE_ROUNDS, self._side))
        self._turns = (bits % np.uint64(self._side)).view(np.int64)

    def apply(self, places: Array) -> Array:
        rows, columns = np.divmod(places, self._side)
        for turns in self._turns:
            rows, columns = (columns + turns.take(rows)) % self._side, rows
        moved: Array = rows * self._side + columns
        if (is_outside := moved >= self._size).any():  # the square is a little too large
            moved[is_outside] = self.apply(moved[is_outside])
        return moved


def batches_of(iterable: Any) -> Batches | None:
    """Those of which `iterable` gives one item each: it is them, or a DataLoader over them."""
    inner = getattr(iterable, "batch_sampler", iterable)
    inner = getattr(iterable, "sampler", None) if inner is None else inner
    return inner if isinstance(inner, Batches) else None


@contextlib.contextmanager
def recording() -> Iterator[list[dict[str, Any]]]:
    """Gives the settings of all batches that are drawn from meanwhile, through any wrapper."""
    settings: list[dict[str, Any]] = []
    _recordings.append(settings)
    try:
        yield settings
    finally:
        _recordings.pop()
