"""Reports and errors stay readable in jobs far larger than a test can start."""

from psvar._protocol.calls import Call, Wait
from psvar._protocol.deadlock import Decided, diagnose
from psvar._protocol.events import Activity, WaitBegan
from psvar._protocol.long_waits import Watch
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Probe, Status
from psvar._protocol.outbox import Outbox
from psvar._protocol.stalls import Answers, Limits

LAYOUT = Membership([f"node{rank // 8}" for rank in range(1000)], [True] * 1000, None)
LIMITS = Limits(warn_after=30, timeout=1800)
STEP = Wait("step", 8, None, 8, "train.py:9 in main")


def waiting(wait, seconds):
    return Status(wait.clock, wait.site, seconds, wait, seconds, 0, False)


def running(site, idle):
    return Status(7, site, idle, None, 0, 0, False)


def assert_fits_a_screen(text):
    assert sum(len(line) // 120 + 1 for line in text.splitlines()) <= 40


def test_report_names_the_one_straggler_of_a_thousand():
    answers = dict.fromkeys(range(1000), waiting(STEP, 31)) | {
        617: running("data.py:3 in read", 31)
    }
    text = Answers(LAYOUT, answers, {}).verdict(LIMITS).text
    assert "worker 617 on node77: at step 7, now at data.py:3 in read" in text
    assert "workers 0-616, 618-999 on node0, node1, node2 and 122 more: waiting" in text


def test_a_report_gives_the_time_that_is_left_since_the_last_progress():
    membership = Membership(["node"] * 2, [True] * 2, None)

    def ending(idle, timeout):
        answers = {0: waiting(STEP, 6), 1: running("", idle)._replace(since_step=6)}
        return Answers(membership, answers, {}).verdict(Limits(1, timeout)).text.splitlines()[-1]

    assert ending(idle=0, timeout=4) == "The job fails only if the next 4 s bring no progress."
    assert ending(idle=6, timeout=10) == "The job fails only if the next 4 s bring no progress."
    assert ending(idle=6, timeout=float("inf")) == "No timeout is set, so the job waits on."


def test_report_fits_a_screen_when_every_worker_is_somewhere_else():
    answers = {
        rank: running(f"a.py:{rank} in f", 40)
        if rank % 3
        else waiting(STEP._replace(site=f"b.py:{rank} in g"), 40)
        for rank in range(900)
    }
    text = Answers(LAYOUT, answers, dict.fromkeys(range(900, 1000), 40)).verdict(LIMITS).text
    assert "workers 900-999 on node112, node113, node114 and 10 more: does not answer" in text
    assert_fits_a_screen(text)


def test_deadlock_table_fits_a_screen():
    told = {
        rank: Wait("barrier" if rank % 2 else "leave", 0, Call("barrier"), rank, f"a.py:{rank}")
        for rank in range(1000)
    }
    assert_fits_a_screen(diagnose(LAYOUT, told, Decided(0, 0, {})).text)


def test_long_wait_for_workers_that_make_progress_is_no_stall():
    answers = dict.fromkeys(range(1000), running("a.py:1 in f", 0.1))
    answers[0] = waiting(Wait("leave", 0, None, 3, "a.py:2 in f"), 10**6)
    assert Answers(LAYOUT, answers, {}).verdict(LIMITS) is None
    del answers[5]
    assert Answers(LAYOUT, answers, {5: 10}).verdict(LIMITS) is None
    assert Answers(LAYOUT, answers, {5: 1800}).verdict(LIMITS).stalled


def test_progress_counts_through_a_chain_of_waits():
    membership = Membership(["node"] * 3, [True] * 3, None)
    answers = {rank: waiting(Wait("declaration", rank + 1, "W", 0, ""), 2000) for rank in (0, 1)}
    assert Answers(membership, answers | {2: running("", 0.1)}, {}).verdict(LIMITS).left_behind
    assert Answers(membership, answers | {2: running("", 2000)}, {}).verdict(LIMITS).stalled


def test_a_thousand_waiters_leave_the_probing_to_one():
    outboxes = [Outbox(rank, LAYOUT) for rank in range(1000)]
    watches = [Watch(outbox, LIMITS, {}) for outbox in outboxes]
    for rank, watch in enumerate(watches):
        watch.on_wait_began(rank, WaitBegan(STEP, 0))
    probers = set()
    for now in (1, *(30 + tick / 100 for tick in range(50))):
        for watch in watches:
            watch.on_tick(now, has_failed=False)
        for rank, outbox in enumerate(outboxes):
            sent, outbox.actions = outbox.actions, []
            for target in (each.rank for each in sent if isinstance(each.message, Probe)):
                probers.add(rank)
                watches[target].on_activity(target, Activity(rank, now, 8, "", 0, 0, 0, "", ""))
    assert probers == {0}
