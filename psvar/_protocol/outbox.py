"""What the parts of one rank's protocol have in common: its place in the tree, and its output."""

from collections import deque
from typing import Any

from psvar._protocol.actions import Send
from psvar._protocol.membership import Membership
from psvar._protocol.view import View


class Outbox:
    def __init__(self, rank: int, membership: Membership) -> None:
        self.rank = rank
        self.membership = membership
        self.parent = membership.parent.get(rank)
        self.actions: list[Any] = []
        self.to_self: deque[Any] = deque()
        self.set_view(View(membership))

    def set_view(self, view: View) -> None:
        membership, rank = view.membership, self.rank
        self.view, self.lost = view, view.lost
        self.children = view.alive(membership.children[rank])
        self.observers = view.alive(membership.observers) if self.parent is None else ()
        self.branches = view.worker_branches(rank)

    def send(self, rank: int, message: Any) -> None:
        """To any rank, this one included."""
        if rank == self.rank:
            self.to_self.append(message)
        elif rank not in self.lost:
            self.actions.append(Send(rank, message))

    def send_to_all(self, message: Any) -> None:
        for rank in range(self.membership.size):
            self.send(rank, message)

    def send_down(self, message: Any) -> None:
        self.actions += [Send(child, message) for child in self.children]

    def send_down_to_all(self, message: Any) -> None:
        """The observers too."""
        self.actions += [Send(rank, message) for rank in (*self.children, *self.observers)]

    def send_up(self, message: Any, decision: Any) -> None:
        """The coordinator has no parent, and so takes `decision` instead."""
        if self.parent is None:
            self.to_self.append(decision)
        else:
            self.actions.append(Send(self.parent, message))
