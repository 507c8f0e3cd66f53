"""One rank's protocol: the table of all messages and events, each with its handler."""

from collections.abc import Callable
from typing import Any

from psvar._protocol import events, messages
from psvar._protocol.actions import Abort, Forget, Warn
from psvar._protocol.averages import Averages
from psvar._protocol.clocks import Clocks
from psvar._protocol.collectives import Collectives
from psvar._protocol.cuts import Cuts
from psvar._protocol.deadlock import Decided, Detector
from psvar._protocol.declarations import Declarations
from psvar._protocol.events import Agree, Contribute, EndStep, Enter, Proposal
from psvar._protocol.losses import Losses
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Failure
from psvar._protocol.options import Options
from psvar._protocol.outbox import Outbox
from psvar._protocol.passes import Passes
from psvar._protocol.placement import Directory
from psvar._protocol.stalls import Limits
from psvar._protocol.steps import Steps
from psvar._protocol.survey import Survey
from psvar._protocol.tickets import Tickets
from psvar._protocol.topics import Topics
from psvar._protocol.votes import Votes
from psvar._protocol.watch import Watch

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
        self.cuts = cuts = Cuts(out, votes)
        self.steps = steps = Steps(out, directory, votes, cuts)
        self._lowest_clock = clocks = Clocks(out, are_tracked=options.mode == "stale")
        self.clocks: Steps | Clocks = steps if options.mode == "sync" else clocks
        self.averages = averages = Averages(out, votes)
        self.collectives = collectives = Collectives(out, self.clocks, averages, votes, cuts)
        self.passes = passes = Passes(out, cuts, options.mode)
        self.lost = out.lost
        self._losses = Losses(out)
        self.topics = topics = Topics(out)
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
            events.ExchangeDone: self._on_exchange_done,

            events.EndStep: steps.on_end_step,
            messages.Report: steps.on_report,
            messages.Close: steps.on_close,
            messages.Clock: clocks.on_clock,
            messages.MinClock: clocks.on_min_clock,
            messages.Hurry: self._on_hurry,

            events.Contribute: averages.on_contribute,
            messages.Offer: averages.on_offer,
            messages.Combine: averages.on_combine,

            events.Enter: collectives.on_enter,
            messages.Arrive: collectives.on_arrive,
            messages.Release: collectives.on_release,
            events.Leave: self._on_leave,
            messages.Depart: self._on_depart,
            messages.WorkersLeft: collectives.on_workers_left,
            messages.Shutdown: collectives.on_shutdown,
            messages.ShutdownAck: collectives.on_shutdown_ack,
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
            messages.Ticket: tickets.on_ticket,

            messages.AskPace: survey.on_ask,
            messages.Pace: survey.on_pace,

            events.Died: self._on_died,
            messages.Lost: self._on_lost,
            messages.Gone: self._on_gone,

            events.Tick: self._on_tick,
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
    def is_stalled(self) -> bool:
        return self.failure is not None and self.failure.error == "StallError"

    def start(self) -> list[Any]:
        """The first actions: a dedicated server has no worker to wait for."""
        return self._settle()

    def handle(self, sender: int, message: Any) -> list[Any]:
        """Takes a message, or an event with this rank as its sender. Returns the actions."""
        self._handlers[type(message)](sender, message)
        return self._settle()

    def _settle(self) -> list[Any]:
        """Handles what this rank has sent to itself, and passes on what has become complete."""
        out, votes = self._out, self.votes
        while True:
            while out.to_self:
                message = out.to_self.popleft()
                self._handlers[type(message)](out.rank, message)
            if votes.waiting and not votes.proposal:
                self._route(votes.waiting.popleft())
                continue
            self.cuts.pass_on()
            self.passes.review()
            if not self.failure:
                self.averages.pass_on()
                if self._mode == "sync":
                    self.steps.report_if_due()
            self.collectives.pass_on(self.failure is not None)
            if not (out.to_self or self.failure or self.collectives.is_assigning):
                self.cuts.begin_snapshot_if_wanted()
            if not out.to_self:
                actions, out.actions = out.actions, []
                return actions

    def _route(self, call: Proposal | events.Leave) -> None:
        if not isinstance(call, events.Leave) and self._may_vote_on(call):
            self.votes.propose(call)
        else:
            self.votes.veto_and_forward(call)

    def can_vote_at_once(self) -> bool:
        """For a replay, which proposes before the protocol hears of its call."""
        votes = self.votes
        is_busy = votes.proposal or self.cuts.current
        return not (is_busy or self.failure) and votes.is_open

    def is_for_vote(self, call: Proposal) -> bool:
        """Not if the coordinator has to do more than see that all have made the call."""
        if not self.votes.are_possible:
            return False
        if isinstance(call, EndStep):
            return call.is_plain
        if isinstance(call, Contribute):  # a vote would hold up the worker's later calls
            return call.waits and call.weight > 0 and call.path is None
        if isinstance(call, Agree):
            return True
        # In stale mode the others would wait for the clock of a worker that only votes.
        is_plain = (
            call.call.kind in ("barrier", "allreduce", "broadcast", "allgather")
            and call.value is None
        )
        return bool(is_plain or call.ballot) and not call.call.refusal and self._mode != "stale"

    def _may_vote_on(self, call: Proposal) -> bool:
        if not self.votes.is_open or self.failure or self.cuts.current:
            return False
        return self.is_for_vote(call) and not (isinstance(call, Enter) and self.steps.held_back)

    def _on_exchange_done(self, _own: int, event: events.ExchangeDone) -> None:
        call = self.votes.proposal
        if call is None or event.exchange != self.votes.next:
            self.steps.on_exchange_done(event.exchange)
            self.averages.on_exchange_done(event.exchange)
        else:
            self.count_won_vote(call, call.clock if isinstance(call, Enter) else 0)

    def count_won_vote(self, call: Proposal, clock: int) -> None:
        """Also for a replay, which has taken the place of `Submit` and `ExchangeDone`."""
        self.votes.on_won()
        if isinstance(call, EndStep):
            self.steps.on_closed_by_vote(call.mask)
        elif isinstance(call, Contribute):
            self.averages.on_passed_by_vote()
        elif isinstance(call, Agree):
            self.steps.has_begun_on_device = True
        else:
            self.collectives.on_passed(clock)

    def _on_hurry(self, _sender: int, hurry: messages.Hurry) -> None:
        if hurry.clock > self.hurry.clock:
            self.hurry = hurry
            self._out.send_down(hurry)

    def _on_leave(self, rank: int, _event: events.Leave) -> None:
        if not self.failure:  # or a reader would take the failure for an end
            self.topics.on_leave()
        self.collectives.on_leave(rank, self.failure is not None)

    def _on_depart(self, child: int, message: messages.Depart) -> None:
        self._losses.departed.add(child)
        self.collectives.on_depart(child, message)

    def _on_finish(self, parent: int, message: messages.Finish) -> None:
        self._losses.on_finish()
        self.collectives.on_finish(parent, message)

    def _on_died(self, rank: int, _event: events.Died) -> None:
        self._losses.on_died(rank)

    def _on_lost(self, _sender: int, message: messages.Lost) -> None:
        """The news goes first, as it may complete what this rank passes on."""
        if message.rank not in self.lost:
            branches = self._out.lose(message.rank)
            self._losses.on_lost(message)
            self._drop(message.rank, branches)

    def _on_gone(self, _parent: int, message: messages.Gone) -> None:
        is_new = message.rank not in self.lost
        branches = self._out.lose(message.rank)
        self._out.send_down_to_all(message)
        if is_new:
            self._drop(message.rank, branches)

    def _drop(self, rank: int, branches: list[int]) -> None:
        self._out.actions.append(Forget(rank))
        self._lowest_clock.drop(branches)
        self.averages.drop(branches)
        self.collectives.drop(rank, branches)
        for part in (
            self.declarations,
            self.passes,
            self.topics,
            self.tickets,
            self.survey,
            self.detector,
        ):
            part.drop(rank)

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
        if self._shows_progress and not (self.failure or self.collectives.have_workers_left):
            self.survey.on_tick(tick.now, self.tickets.given)
        if self.detector.is_due(tick.now) and not self.failure:
            decided = Decided(
                self.clocks.announced,
                self.collectives.passed,
                self._directory.by_name,
                self.averages.passed,
                self.topics.by_name,
                frozenset(self.lost),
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
