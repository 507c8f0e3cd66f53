"""What a worker knows of its tables' sizes, for `stats`."""

from typing import Any

from psvar._data.messages import CENSUS
from psvar._data.tables.open_shard import Census, OpenShard
from psvar._data.tables.table import StoredTable
from psvar._engine.rank import Rank
from psvar._protocol.calls import Operation
from psvar._protocol.placement import numbers_in


class TableCensus:
    """It reads the shards within this rank's reach, and keeps the other servers' last answers."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._answers: dict[tuple[int, int], Census] = {}  # by table and server

    def out_of_reach(self) -> list[tuple[StoredTable, int]]:
        tables = [table for table in self._tables() if table.is_open]
        return [(t, place) for t in tables for place in range(t.servers) if place not in t.shards]

    def refresh(self) -> Operation[None]:
        """It is no pull: it ends no step, and waits for no worker."""
        rank, questions = self._rank, self.out_of_reach()
        min_clock = min(rank.worker.clock, rank.protocol.steps.done)
        answers = yield from rank.executor.rows.ask_servers(questions, CENSUS, min_clock)
        for (table, place), answer in zip(questions, answers, strict=True):
            self._answers[table.number, place] = Census(*answer.tolist())

    def stats(self) -> dict[str, Any]:
        shard_bytes, tables = list(self._rank.store.directory.load.values()), {}
        for table in self._tables():
            rows = table.spec.shape[0]
            total = Census(rows, rows * table.row_bytes)
            for place in range(table.servers) if table.is_open else ():
                census = self._of_shard(table, place)
                total = Census(*map(sum, zip(total, census, strict=True)))
                shard_bytes[place] += census.bytes
            tables[table.spec.name] = total._asdict()
        return {"shard_bytes": shard_bytes, "tables": tables}

    def _of_shard(self, table: StoredTable, place: int) -> Census:
        if isinstance(shard := table.shards.get(place), OpenShard):
            return shard.census()
        return self._answers.get((table.number, place), Census())

    def _tables(self) -> list[StoredTable]:
        store = self._rank.store
        declared = self._rank.worker.declared & store.directory.table_mask
        return [store.tables[number] for number in numbers_in(declared)]
