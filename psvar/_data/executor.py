"""Moves all of a rank's arrays. The protocol says what to move and when, and a plan says how.

Arrays move in two ways. In a reduction all workers take part: a step of sync mode, an
average or a collective call (`plans.py`, `reduction.py`). In a transfer one worker pushes or pulls
by itself (`transfers.py`, `tables/client.py`), and the servers answer (`server.py`).
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from psvar._data.barrier import Barrier, Contribution
from psvar._data.device.buckets import as_sums
from psvar._data.device.check import Check
from psvar._data.device.operands import Terms
from psvar._data.device.rings import Rings
from psvar._data.leader_staging import Deposits
from psvar._data.messages import (
    Deposit,
    NoDevicePath,
    Reply,
    Request,
    RingHandle,
    RowReply,
    RowRequest,
    Shards,
)
from psvar._data.network import Buffer, Transport
from psvar._data.plans import Planner, Style
from psvar._data.reduction import Plan, advance
from psvar._data.server import Server
from psvar._data.snapshots import ShardCopies
from psvar._data.store import Store
from psvar._data.tables.client import RowClient
from psvar._data.tables.server import RowServer
from psvar._data.tasks import Operands, Run
from psvar._data.transfers import Transfers
from psvar._data.tree_round import TreeRound
from psvar._data.workspace import Workspace
from psvar._protocol.calls import Kind, Path
from psvar._protocol.events import EndStep, Enter, ExchangeDone, Proposal, VoteLost
from psvar._protocol.messages import Decision, Offer, Share


class Executor:
    def __init__(self, store: Store, transport: Transport) -> None:
        membership, rank = store.membership, store.rank
        # What has come of the work, as messages that the rank is to send: (to whom, message).
        self.outcomes: list[tuple[int, Any]] = []
        self.reductions: deque[tuple[Plan, Run]] = deque()  # in the order of their numbers
        self.barrier = Barrier(rank, membership, store.allocator)
        self._workspace = workspace = Workspace(store)
        self.row_server = RowServer(store, transport, self.outcomes)
        self.rows = RowClient(store, self.row_server)
        self.transfers = Transfers(store, transport, workspace)
        self.server = Server(store, transport, self.row_server)
        self.shard_copies = ShardCopies(store, transport)
        self.deposits = Deposits()
        self.rings = Rings(store, self.outcomes)
        is_on_tree = rank == store.group[0] and membership.has_workers(rank)
        tree = None
        if is_on_tree and not membership.is_one_group:
            tree = TreeRound(membership, rank, transport, workspace)
        network = transport.compiled(store.core) if store.core else None
        self.planner = Planner(store, workspace, self.barrier, self.row_server, tree, network)
        self.handlers: dict[type, Callable[[int, Any, Sequence[Buffer]], None]] = {
            Request: self.server.on_request,
            RowRequest: self.server.on_request,
            Reply: self.transfers.on_reply,
            RowReply: self.rows.on_reply,
            Deposit: self.deposits.on_deposit,
            Shards: self.shard_copies.on_shards,
            RingHandle: self.rings.on_handle,
            NoDevicePath: self.rings.on_refusal,
        }
        self._store = store
        self._transport = transport
        self._started: tuple[Plan, Run] | None = None  # by a replay, unknown to the protocol

    @property
    def is_idle(self) -> bool:
        """Whether the servers have done all that this rank's worker has asked of them."""
        return not self.transfers.under_way and self.rows.is_idle()

    def plan_vote(self, call: Proposal) -> Plan:
        membership = self._store.membership
        is_worker = self._store.rank in membership.worker_id
        if isinstance(call, EndStep):
            by_workers = call.streams and membership.is_one_group and bool(membership.dedicated)
            style = Style(True, is_worker and call.streams, by_workers=by_workers)
            return self.planner.step((call.mask,), style)
        style = Style(True, is_worker and bool(call.arrays))
        return self.planner.collective(call.call, call.arrays, style)

    def new_vote(
        self, plan: Plan, exchange: int, operands: Operands, weight: float, clock: int
    ) -> Run:
        """Only the coordinator can level clocks that differ, so a barrier's `clock` counts too."""
        return Run(
            self._transport, self.barrier, exchange, plan.signature ^ clock, operands, weight
        )

    def adopt(self, plan: Plan, run: Run) -> None:
        """The next proposal goes on with this run, which has begun already.

        Part of its state is in its plan, which the planner may have forgotten and made anew.
        """
        self._started = plan, run

    def propose(self, exchange: int, call: Proposal, operands: Operands) -> None:
        started, self._started = self._started, None
        if started is None or started[1].number != exchange:
            plan = self.plan_vote(call)
            weight, clock = (1.0, call.clock) if isinstance(call, Enter) else (call.weight, 0)
            started = plan, self.new_vote(plan, exchange, operands, weight, clock)
        self.reductions.append(started)

    def run(self, decision: Decision, operands: Operands) -> None:
        exchange, offer, shares = decision
        deposits = self.deposits.take(decision)
        if not decision.is_reduction:
            return
        masks, weights = tuple(zip(*offer.push_sets, strict=True)) or ((), ())
        if offer.kind is Kind.STEP:
            plan = self.planner.step(masks, Style(False, bool(operands.sources), not offer.present))
        else:
            offer = offer if decision.moves_arrays else offer._replace(arrays=())
            plan, operands, shares = self._plan_sum(exchange, offer, operands, shares)
        contributions = [
            [(rank, weight, streams) for rank, pushed, weight, streams in shares if pushed & mask]
            for mask in masks
        ]
        run = self._queue(plan, exchange, operands, contributions, weights)
        run.deposits = deposits
        if offer.kind is Kind.STEP and not self._store.view.has_all_workers:
            run.lost_workers = ~(self._store.view.worker_bits | offer.present)

    def _plan_sum(
        self, exchange: int, offer: Offer, operands: Operands, shares: tuple[Share, ...]
    ) -> tuple[Plan, Operands, tuple[Share, ...]]:
        """With the operands and shares that are left for the host."""
        call, arrays, device = offer.call, offer.arrays, operands.device
        is_summed = offer.path is Path.DEVICE and bool(arrays)
        if offer.path is Path.UNCHECKED and device:
            self._check_device(exchange)
        if device:
            weights = {rank: weight for rank, _, weight, _ in shares}
            device.terms = Terms(weights, offer.push_sets[0][1]) if is_summed else None
        if is_summed:  # the group's first worker brings its sum to the host, and gets the job's
            call, arrays = call._replace(op="sum"), as_sums(arrays)
            shares = tuple((rank, -1, 1.0, True) for rank, *_ in shares[:1])
        if device and not (is_summed and self._store.membership.is_one_group):
            room = device.make_room_on_host(arrays)
            operands = Operands(room if device.is_sender else {}, room, device)
        streams = bool(operands.destinations)
        ring_bytes = self.rings.common_bytes if device else 0
        style = Style(False, streams, on_device=ring_bytes, sums_on_device=is_summed)
        return self.planner.collective(call, arrays, style), operands, shares

    def deposit(self, operands: Operands) -> Operands:
        """Before the worker asks for a sum. Returns what is left for it to bring."""
        if not (self._store.membership.min_workers and operands.sources):
            return operands
        sources = operands.sources
        self._transport.send(self._store.group[0], Deposit(tuple(sources)), list(sources.values()))
        return Operands({}, operands.destinations)

    def forget(self, rank: int) -> None:
        """It is lost."""
        store = self._store
        self.server.backlog.pop(rank, None)
        if rank in store.membership.group_workers(store.rank) and store.rank == store.group[0]:
            self.barrier.excuse(rank)

    def _check_device(self, exchange: int) -> None:
        if not self.rings.has_begun_check:
            self.rings.has_begun_check, check = True, Check(self.rings)
            plan = Plan(check.tasks(), 0, None)
            self._queue(plan, exchange, check.operands, [], []).is_prelude = True

    def advance(self, most_tasks: int, spin_seconds: float = 0.0) -> bool:
        """Works on the oldest reduction. Returns whether anything could be done."""
        plan, run = self.reductions[0]
        if run.lost_workers:  # only now, as their rows may have counted in the step before
            self.row_server.discard_step_of(run.lost_workers)
            run.lost_workers = 0
        has_moved = run.is_over or advance(plan, run, most_tasks, spin_seconds)
        if run.is_over:
            self.reductions.popleft()
        if run.is_over and not run.is_prelude:
            outcome = VoteLost if run.is_lost else ExchangeDone
            self.outcomes.append((self._store.rank, outcome(run.number)))
        return has_moved

    def _queue(
        self,
        plan: Plan,
        exchange: int,
        operands: Operands,
        contributions: Sequence[Sequence[Contribution]],
        weights: Sequence[float],
    ) -> Run:
        self._started = None  # of a vote that was vetoed before it could be adopted
        site = self._transport, self.barrier
        run = Run(
            *site, exchange, plan.signature, operands, 1.0, contributions or [()], weights or [1]
        )
        self.reductions.append((plan, run))
        return run

    def abort(self) -> None:
        """After this, nothing writes to the user's arrays."""
        self.rings.close_others()
        self.reductions.clear()
        self._started = None
        self.server.backlog.clear()
        self.row_server.filling.clear()

    def release(self) -> None:
        """Lets go of the job's memory."""
        self.abort()
        self.rings.release()
        self.rows.release()
        self.row_server.release()
        self.barrier.release()
        self._workspace.release()
