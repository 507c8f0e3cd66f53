"""One rank's protocol: the table of all messages and events, each with its handler."""

from collections.abc import Callable
from typing import Any

from psvar._protocol import events, messages
from psvar._protocol.actions import Abort, ChangeView, CountAverage, Warn
from psvar._protocol.calls import Errand, Kind
from psvar._protocol.clocks import Clocks
from psvar._protocol.cuts import Cuts
from psvar._protocol.deadlock import Decided, Detector
from psvar._protocol.declarations import Declarations
from psvar._protocol.ending import Ending
from psvar._protocol.events import Agree, Contribute, EndStep, Enter, Leave, Proposal
from psvar._protocol.exchanges import Exchanges
from psvar._protocol.long_waits import Watch
from psvar._protocol.losses import Losses
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Failure
from psvar._protocol.options import Options
from psvar._protocol.outbox import Outbox
from psvar._protocol.passes import Passes
from psvar._protocol.placement import Directory
from psvar._protocol.progress_line import Survey
from psvar._protocol.stalls import Limits
from psvar._protocol.tickets import Tickets
from psvar._protocol.topics import Topics
from psvar._protocol.view import View
from psvar._protocol.votes import Votes

PREEMPTION = Failure("Preempted", "", -1)


class Protocol:
    def __init__(
        self, rank: int, membership: Membership, options: Options, directory: Directory
    ) -> None:
        self.failure: Failure | None = None
        self.hurry = messages.Hurry(0, 0)  # the last one
        self._out = out = Outbox(rank, membership)
        self._mode = options.mode
        self._directory = directory
        self._noticed: set[str] = set()

        self.declarations = declarations = Declarations(out, directory)
        self.votes = votes = Votes(out)
        self.cuts = cuts = Cuts(out)
        self.exchanges = exchanges = Exchanges(out, directory, votes)
        self.steps, self.averages, self.barriers = exchanges.lanes
        self.count_won_vote = exchanges.on_won
        self.clocks = clocks = Clocks(out, exchanges)
        self.ending = ending = Ending(out)
        self.passes = passes = Passes(out, cuts, options.mode)
        self.topics = topics = Topics(out)
        self._losses = Losses(out, options, topics.by_name)
        self.tickets = tickets = Tickets(out)
        self.survey = survey = Survey(out, options.progress or 0.0)
        self._shows_progress = bool(options.progress) and out.parent is None
        self.watch = watch = Watch(
            out, Limits(options.warn_after, options.timeout, options.host_timeout), topics.by_name
        )
        self.detector = detector = Detector(membership)

        self._handlers: dict[type, Callable[[int, Any], None]] = {
            messages.Declare: declarations.on_declare,
            messages.Declared: declarations.on_declared,
            messages.Filled: declarations.on_filled,
            messages.Ready: declarations.on_ready,
            messages.Unfilled: declarations.on_unfilled,
            messages.SetRate: declarations.on_set_rate,

            events.Submit: votes.on_submit,
            events.VoteLost: votes.on_lost,
            messages.Veto: votes.on_veto,
            messages.Offer: self._on_offer,
            messages.Decision: self._on_decision,
            events.ExchangeDone: self._on_exchange_done,
            events.HeldBack: exchanges.on_held_back,

            messages.Clock: clocks.on_clock,
            messages.MinClock: clocks.on_min_clock,
            messages.Hurry: self._on_hurry,

            messages.WorkersLeft: self._on_workers_left,
            messages.ObserverLeft: ending.on_observer_left,
            messages.Shutdown: ending.on_shutdown,
            messages.ShutdownAck: ending.on_ack,
            messages.Finish: self._on_finish,

            messages.WantSnapshot: cuts.on_want,
            messages.Cut: cuts.on_cut,
            messages.Part: cuts.on_part,
            messages.BeginCheckpoint: cuts.on_begin,
            messages.Results: cuts.on_results,
            messages.Verdict: cuts.on_verdict,
            messages.Resume: self._on_resume,

            messages.RequestStop: passes.on_request,
            messages.Ask: passes.on_ask,
            messages.Reached: passes.on_reached,
            messages.Stop: self._on_stop,
            messages.GoOn: passes.on_go_on,
            messages.Quit: passes.on_quit,
            messages.EndLoop: passes.on_end,

            messages.Claim: topics.on_claim,
            messages.Topic: topics.on_topic,
            messages.Lookup: topics.on_lookup,
            messages.LookedUp: topics.on_looked_up,
            messages.AskNewest: topics.on_ask,
            messages.Newest: topics.on_newest,
            messages.Closed: topics.on_closed,
            messages.NoVersion: topics.on_no_version,

            messages.TakeTicket: tickets.on_take,
            messages.Pushing: tickets.on_pushing,
            messages.Ticket: tickets.on_ticket,

            messages.AskPace: survey.on_ask,
            messages.Pace: survey.on_pace,

            events.Died: self._on_died,
            messages.Lost: self._on_lost,

            events.Tick: self._on_tick,
            events.SetTimeout: watch.on_set_timeout,
            events.WaitBegan: watch.on_wait_began,
            events.WaitEnded: watch.on_wait_ended,
            messages.Waiting: detector.on_waiting,
            messages.Probe: watch.on_probe,
            events.Activity: watch.on_activity,
            messages.Status: watch.on_status,
            messages.Reported: watch.on_reported,
            messages.Notice: self._on_notice,
            messages.Failure: self._on_failure,
        }  # fmt: skip

    @property
    def view(self) -> View:
        return self._out.view

    @property
    def is_stalled(self) -> bool:
        return self.failure is not None and self.failure.error == "StallError"

    def start(self) -> list[Any]:
        """The first actions: a dedicated server has no worker to wait for."""
        return self._settle()

    def handle(self, sender: int, message: Any) -> list[Any]:
        """Takes a message, or an event with this rank as its sender. Returns the actions."""
        if self.votes.proposal and self.votes.is_early(message):
            self.votes.early.append((sender, message))
        else:
            self._handlers[type(message)](sender, message)
        return self._settle()

    def _settle(self) -> list[Any]:
        """Handles what this rank has sent to itself, and passes on what has become complete."""
        out, votes, exchanges = self._out, self.votes, self.exchanges
        while True:
            while out.to_self:
                message = out.to_self.popleft()
                self._handlers[type(message)](out.rank, message)
            if not votes.proposal:
                if exchanges.has_offers or self.cuts.current or not out.view.has_all_workers:
                    votes.veto_next()
                if votes.waiting:
                    self._route(votes.waiting.popleft())
                    continue
                if votes.early:
                    sender, message = votes.early.popleft()
                    self._handlers[type(message)](sender, message)
                    continue
            self.cuts.pass_on(bool(exchanges.running))
            exchanges.pass_on(self.cuts.is_under_way, self.failure)
            self.ending.pass_on()
            if not out.to_self:
                self.passes.review()
            if not (out.to_self or self.failure or exchanges.is_assigning):
                self.cuts.begin_snapshot_if_wanted()
            if not out.to_self:
                actions, out.actions = out.actions, []
                return actions

    def _route(self, call: Proposal | Leave) -> None:
        must_flush = isinstance(call, Enter) and self.exchanges.held_back
        if isinstance(call, Leave):
            self._leave()
        elif self.can_vote_at_once() and self.is_for_vote(call) and not must_flush:
            self.votes.propose(call)
        elif isinstance(call, Agree) or self._out.rank in self._out.membership.dedicated:
            self.votes.veto_next()  # a server's call was its workers', who offer their own
        else:
            self.exchanges.offer(call)

    def can_vote_at_once(self) -> bool:
        """Also for a replay, which proposes before the protocol hears of its call."""
        votes = self.votes
        return votes.vetoed != votes.next and not (votes.proposal or self.failure)

    def is_for_vote(self, call: Proposal) -> bool:
        """Not if the coordinator has to do more than see that all have made the call."""
        membership = self._out.membership
        is_streamed = call.streams if isinstance(call, EndStep) else call.arrays
        if not self.votes.are_possible or (is_streamed and membership.min_workers):
            return False  # a worker might die half way through its arrays
        if isinstance(call, EndStep):
            return call.is_plain
        if isinstance(call, Contribute):
            return call.weight > 0 and call.path is None
        if isinstance(call, Agree):
            return True
        if self._mode == "async" and membership.dedicated:  # who know no clock there
            return False
        kind, rate, refusal = call.call.kind, call.call.rate, call.call.refusal
        if kind == "assign" and membership.observers:  # who must not read between its barriers
            return False
        if kind == "pull" and not membership.is_one_group:  # a voter would keep readers waiting
            return False
        return not refusal and rate is None and call.value is None

    def _on_offer(self, branch: int, offer: messages.Offer) -> None:
        if isinstance(offer.value, Failure):  # which is yet to come from where it began
            self._on_failure(branch, offer.value)
        self.exchanges.on_offer(branch, offer)

    def _on_decision(self, _parent: int, decision: messages.Decision) -> None:
        if self.failure:  # offers to leave may have replaced those that it is for
            return
        self.exchanges.on_decision(decision)
        call, value = decision.offer.call, decision.offer.value
        if self._out.parent is None and decision.offer.kind is Kind.BARRIER and not call.refusal:
            # The coordinator does these for all, as any one worker might be lost.
            if call.rate is not None:
                self._out.to_self.append(messages.SetRate(call.mask, call.rate))
            elif isinstance(value, Errand):
                self.cuts.begin(value.task)

    def _on_exchange_done(self, _own: int, event: events.ExchangeDone) -> None:
        if (call := self.votes.proposal) and event.exchange == self.votes.next:
            self.exchanges.on_won(call, call.clock if isinstance(call, Enter) else 0)
            self._out.actions += [CountAverage()] if isinstance(call, Contribute) else []
        elif not self.failure:
            self.exchanges.on_done()

    def _on_hurry(self, _sender: int, hurry: messages.Hurry) -> None:
        if hurry.clock > self.hurry.clock:
            self.hurry = hurry
            self._out.send_down(hurry)

    def _leave(self) -> None:
        if not self.failure:  # or a reader would take the failure for an end
            self.topics.on_leave()
        if self._out.membership.is_observer(self._out.rank):
            self._out.send(self._out.membership.coordinator, messages.ObserverLeft())
        else:
            self.exchanges.offer(Leave())

    def _on_workers_left(self, sender: int, message: messages.WorkersLeft) -> None:
        self.cuts.close()
        self.ending.on_workers_left(sender, message)

    def _on_finish(self, parent: int, message: messages.Finish) -> None:
        self._losses.on_finish()
        self.ending.on_finish(parent, message)

    def _on_died(self, rank: int, _event: events.Died) -> None:
        self._losses.on_died(rank, self.exchanges.has_left(rank))

    def _on_lost(self, sender: int, message: messages.Lost) -> None:
        """The news goes first, as it may complete what this rank passes on."""
        out, is_new = self._out, message.rank not in self.view.lost
        out.set_view(self.view.without(message.rank))
        if sender == out.parent or (is_new and out.parent is None):
            # So a server drops the worker's late pushes before it serves one who knows of the loss.
            self._directory.version += 1
            out.send_down_to_all(message)
        elif is_new and out.parent is not None:
            out.send(out.parent, message)
        if is_new:
            self._losses.on_lost(message)
            out.actions.append(ChangeView(self.view, message.rank))
            self.detector.has_news = True
            for part in (self.declarations, self.passes, self.topics, self.tickets):
                part.take_over_from(message.rank)

    def _on_resume(self, sender: int, message: messages.Resume) -> None:
        if message.ends_job:
            self._on_failure(sender, PREEMPTION)
            for observer in self._out.observers:
                self._out.send(observer, PREEMPTION)
        assert self.cuts.current
        task = self.cuts.current.task
        self.cuts.on_resume(message)
        if isinstance(task, messages.BeginLoop):
            self.passes.begin_loop()
        elif isinstance(task, messages.LoopSave):
            self.passes.on_saved(task)
        self.detector.has_news |= bool(self.passes.waits)

    def _on_stop(self, sender: int, stop: messages.Stop) -> None:
        self.passes.on_stop(sender, stop)
        self.detector.has_news |= bool(self.passes.waits)

    def _on_tick(self, _own: int, tick: events.Tick) -> None:
        self.watch.on_tick(tick.now, self.failure is not None)
        self.cuts.on_tick(tick.now)
        self.passes.on_tick(tick.now)
        if self._shows_progress and not (self.failure or self.ending.have_workers_left):
            self.survey.on_tick(tick.now, self.tickets.given)
        if self.detector.is_due(tick.now) and not self.failure:
            decided = Decided(
                self.clocks.min_clock if self._mode == "stale" else self.steps.decided,
                self.barriers.decided,
                self._directory.by_name,
                self.averages.decided,
                self.topics.by_name,
                self.view.lost,
                self.hurry.clock,
            )
            if hopeless := self.detector.take_hopeless(decided):
                for rank, wait in hopeless.items():
                    self._out.send(rank, messages.NoVersion(wait.serial))
                self.detector.has_news = True
            elif failure := self.detector.diagnose(decided):
                self._out.send_to_all(failure)
            elif cause := self.detector.blocked_save(decided, self.passes):
                self.passes.put_off(cause)
                self.detector.has_news |= bool(self.passes.waits)

    def _on_notice(self, _sender: int, notice: messages.Notice) -> None:
        if notice.topic not in self._noticed:
            self._noticed.add(notice.topic)
            self._out.actions.append(Warn(notice.text))

    def _on_failure(self, _sender: int, failure: Failure) -> None:
        if self.failure is None or (failure.error == "StallError" and not self.is_stalled):
            self.failure = PREEMPTION if failure == PREEMPTION else failure
            self.votes.proposal = None
            self.cuts.close()
            self._out.actions.append(Abort())
