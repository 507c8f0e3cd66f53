"""Gives all workers the mean of their waiting gradients, so that all clip and skip alike.

It uses only averages, which end no step. They go on without absent workers, who hold no rows.
"""

from collections.abc import Sequence

import numpy as np
import torch

import psvar
from psvar._adapting import storage
from psvar.torch._memory import Array
from psvar.torch._waiting_gradients import Part, WaitingGradients


def average_waiting(
    tables: Sequence[WaitingGradients], weight: float, as_applied: bool = False
) -> None:
    """With `as_applied`, a table that sums its pushes shows that sum."""
    own = [waiting.shown() if weight else None for waiting in tables]
    all_ids, present = _gathered(
        [part.ids if part else np.empty(0, np.int64) for part in own], weight
    )
    means, shares = {}, {}
    for waiting, part, ids in zip(tables, own, all_ids, strict=True):
        union, holders = np.unique(ids, return_counts=True)
        rows = waiting.anchor.detach().new_zeros(len(union), waiting.table.shape[1])
        # Each worker pushes only its own ids, so that min_count and "lfu" count them as ever.
        shares[waiting] = union, np.zeros(len(union))
        if part:
            places = union.searchsorted(part.ids)
            rows[torch.from_numpy(places)] = part.rows
            shares[waiting][1][places] = present / holders[places]
        means[waiting.table.name] = rows
    storage.average(means, weight, "gradients of rows", inplace=True)
    for waiting, (union, share) in shares.items():
        waiting.factor = 1.0
        if len(union):
            factor = present if as_applied and storage.sums(waiting.table) else 1
            waiting.show(Part(union, means[waiting.table.name].mul_(factor)), share / factor)
        else:
            waiting.discard()


def _gathered(ids: list[Array], weight: float) -> tuple[list[Array], int]:
    """All workers' ids for each table, and how many workers are present.

    Each fills its own places in an array of zeros. The mean scales those by the worker's share of
    the weight, and float64 has the digits to undo that for 32 bits of an id.
    """
    me, workers = psvar.worker_id(), psvar.num_workers()
    counts = np.zeros((workers, 1 + len(ids)))
    counts[me] = 1, *map(len, ids)
    counts, _ = storage.average(counts, weight, "rows' gradients, to average or clip")
    scales = np.where(counts[:, 0] > 0, counts[:, 0], 1)
    sizes = np.rint(counts[:, 1:].T / scales).astype(np.int64)  # by table, and then by worker
    owners = np.tile(np.arange(workers), len(ids)).repeat(sizes.ravel())
    # A worker may be lost by now, so each id brings its scale along.
    places = np.zeros((len(owners), 3))
    places[owners == me, :2] = np.concatenate(ids).view(np.uint32).reshape(-1, 2)
    places[owners == me, 2] = 1
    places, average = storage.average(places, weight, "ids of rows")
    by_table = np.split(places, sizes.sum(axis=1).cumsum()[:-1])
    return [_ids_in(each[each[:, 2] > 0]) for each in by_table], average.present


def _ids_in(places: Array) -> Array:
    halves: Array = np.rint(places[:, :2] / places[:, 2:]).astype(np.uint32)
    return halves.view(np.int64).ravel()
