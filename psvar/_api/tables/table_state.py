"""A whole table with its optimizer's state, as named arrays. One worker reads or sets it alone."""

import functools
from collections.abc import Mapping

import numpy as np

from psvar._api.context import exclusive
from psvar._api.tables.table import Table
from psvar._data.dtypes import Array, DType
from psvar._data.messages import CENSUS, DUMP
from psvar._data.tables import shard_state
from psvar._errors import UsageError
from psvar._protocol import wording
from psvar._transport import free_memory

Form = tuple[tuple[int | None, ...], DType]  # None stands for the number of rows or candidates

_INT = np.dtype(np.int64)
_COPIES = 3  # the servers', the one that arrives, and the one in the order of the keys


def forms(table: Table) -> dict[str, Form]:
    stored, spec = table._stored, table._spec
    kinds = shard_state.columns_of(stored)
    found: dict[str, Form] = {
        name: ((None, kinds[place][0]), kinds[place][1]) for name, place in _columns(table).items()
    }
    found |= {"keys": ((None,), _INT)} if spec.open else {}
    found |= {"candidates": ((None, 3), _INT)} if spec.min_count > 1 else {}
    counts_updates = callable(getattr(stored.update.optimizer, "lr", 0)) or spec.evict == "lru"
    return found | ({"updates": ((1,), _INT)} if counts_updates else {})


def _columns(table: Table) -> dict[str, int]:
    """Their places in a shard. The optimizer's have its name, and so fit no other."""
    optimizer, count = table._stored.update.optimizer, len(table._stored.columns)
    columns, rule = {"weight": 0}, type(optimizer).__name__
    columns |= {f"{rule}.state{place - 1}": place for place in range(1, count - 1)}
    if not table._stored.update.is_linear:  # plain SGD needs no more than nn.Embedding has
        columns[f"{rule}.counts"] = count - 1
    return columns | ({f"{table._spec.evict}_scores": count} if table._spec.evict else {})


@exclusive
def read(table: Table) -> dict[str, Array]:
    """It counts as a pull. The rows are in the order of their keys."""
    stored = table._stored
    ask = functools.partial(table._context.session.tables.ask_servers, stored)
    rows = table._spec.shape[0]
    if stored.is_open:
        rows = sum(int(each[0]) for each in table._context.run(ask(CENSUS), "pull", table.name))
    _check_room(table, rows * (stored.row_bytes + 16))
    answers = table._context.run(ask(DUMP), "pull", table.name)
    shards = [shard_state.unpack(stored, words) for words in answers]
    keys = np.concatenate([shard.keys for shard in shards]).view(_INT)
    order = keys.argsort()
    places = np.split(order.argsort(), np.cumsum([len(shard.keys) for shard in shards[:-1]]))
    candidates = np.concatenate([shard.candidates for shard in shards])
    state = {
        "keys": keys[order],
        "candidates": candidates[candidates[:, 0].argsort()],
        "updates": np.array([max(shard.updates for shard in shards)]),
    }
    for name, column in _columns(table).items():
        like = shards[0].columns[column]
        state[name] = np.empty((len(keys), like.shape[1]), like.dtype)
        for shard, own in zip(shards, places, strict=True):
            state[name][own] = shard.columns[column]
    return {name: state[name] for name in forms(table)}


@exclusive
def write(table: Table, state: Mapping[str, Array]) -> None:
    """After this worker's earlier pushes. The arrays fit `forms`, and what is missing is zero."""
    context, stored = table._context, table._stored
    keys = state.get("keys", np.arange(len(state["weight"]))).astype(_INT).view(np.uint64)
    candidates = state.get("candidates", np.empty((0, 3), _INT))
    updates = int(state["updates"][0]) if "updates" in state else 0
    owners = [stored.servers_of(each) for each in (keys, candidates[:, 0].copy().view(np.uint64))]
    for place in range(stored.servers):
        rows, waiting = (np.flatnonzero(each == place) for each in owners)
        words, shard = shard_state.empty(stored, updates, len(waiting), len(rows))
        shard.keys[...], shard.candidates[...] = keys[rows], candidates[waiting]
        for name, column in _columns(table).items():
            if name in state:
                state[name].take(rows, axis=0, out=shard.columns[column], mode="clip")
        operation = context.session.tables.replace_shard(stored, place, words)
        context.run(operation, "assign", table.name)


def _check_room(table: Table, nbytes: int) -> None:
    """A trainer calls `state_dict` on all of a host's workers at once."""
    session = table._context.session
    neighbours = max(len(session.membership.local_workers(session.rank.number)), 1)
    room = min(free_memory.available() / neighbours, free_memory.address_space_left())
    if _COPIES * nbytes > room:
        raise UsageError(
            f"{table._spec.label} has {wording.size(nbytes)} with its optimizer's state. To copy "
            f"it, {session.who} needs {wording.size(_COPIES * nbytes)}, and has room for "
            f"{wording.size(int(room))}. Save it with psvar.save or psvar.resumable, for which "
            "each server writes its own rows. Under a trainer, give its module persistent=False, "
            "and call psvar.save and psvar.load in the trainer's hooks."
        )
