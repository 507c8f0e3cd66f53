"""An observer's calls on variables. It only reads, and only by messages, so it holds no lock."""

from typing import Any

from psvar._data.messages import GET
from psvar._data.transfers import Transfer
from psvar._engine.local_copy import Selection
from psvar._engine.worker import Worker
from psvar._protocol.calls import Block, Operation
from psvar._protocol.messages import WantSnapshot


def _for_workers_only(*_: object, **__: object) -> Any:
    """An operation that is never run, as `Context.run` refuses it."""
    yield from ()
    raise AssertionError("an observer only reads")


class Observer(Worker):
    def pull(self, selection: Selection) -> Operation[None]:
        if self._rank.options.mode == "sync":
            yield from self._read_snapshot(selection.mask)
        else:
            yield from self._transfers.run(Transfer(GET, selection.mask, {}, {}))
            yield from self._flush()
        for copy in selection.copies:
            copy.value[...] = copy.pulled
        self._note_pull(selection)

    def end_step_if_pushed(self, number: int) -> Operation[None]:
        yield None

    def _read_snapshot(self, mask: int) -> Operation[None]:
        clocks, servers = self._executor.shard_copies.clocks, len(self._rank.membership.servers)
        while True:
            clocks.clear()
            self._rank.post(self._coordinator, WantSnapshot(mask))
            yield Block(lambda: len(clocks) == servers)
            if None not in clocks.values():
                return

    push = sync = refetch = _start_overlap = _finish_overlap = _for_workers_only
    _end_open_step = _start_from = _for_workers_only
