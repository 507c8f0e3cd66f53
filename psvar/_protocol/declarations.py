"""Gives every rank the same directory: the coordinator puts its changes in order."""

from collections import Counter

from psvar._protocol.actions import Allocate, ChangeRate
from psvar._protocol.messages import Declare, Declared, Filled, Ready, SetRate, Unfilled
from psvar._protocol.outbox import Outbox
from psvar._protocol.placement import Directory


class Declarations:
    def __init__(self, out: Outbox, directory: Directory) -> None:
        self.ready: set[int] = set()
        self.unfilled: set[int] = set()
        self.rate_changes = 0
        self._out = out
        self._directory = directory
        self._filled: Counter[int] = Counter()
        self._awaited_roots: dict[int, int] = {}  # on the coordinator, by number

    def on_declare(self, root: int, message: Declare) -> None:
        # A second root of one name learns of its mistake from the first one's declaration.
        if message.spec.name not in self._directory.by_name:
            number = len(self._directory.variables)
            if self._out.membership.min_workers and message.spec.starts_by_rule:
                self._filled[number] = 1  # in place of the root's word
            else:
                self._awaited_roots[number] = root
            self.on_declared(root, Declared(message.spec))

    def on_declared(self, _parent: int, message: Declared) -> None:
        self._out.send_down_to_all(message)
        self._out.actions.append(Allocate(self._directory.add(message.spec)))

    def on_filled(self, sender: int, message: Filled) -> None:
        number = message.number
        is_table = self._directory.variables[number].spec.is_table
        self._filled[number] += 1
        if self._awaited_roots.get(number) == sender:
            del self._awaited_roots[number]
        if self._filled[number] == 1 + is_table * len(self._out.membership.servers):
            del self._filled[number]
            self.on_ready(sender, Ready(number))

    def on_ready(self, _parent: int, message: Ready) -> None:
        self._out.send_down_to_all(message)
        self.ready.add(message.number)

    def take_over_from(self, rank: int) -> None:
        for number in [number for number, root in self._awaited_roots.items() if root == rank]:
            self.on_unfilled(rank, Unfilled(number))

    def on_unfilled(self, _parent: int, message: Unfilled) -> None:
        self._out.send_down_to_all(message)
        self.unfilled.add(message.number)

    def on_set_rate(self, _sender: int, message: SetRate) -> None:
        self._out.send_down_to_all(message)
        self._out.actions.append(ChangeRate(*message))
        self._directory.version += 1
        self.rate_changes += 1
