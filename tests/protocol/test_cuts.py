"""No step may close between two servers' copies for one snapshot."""

from psvar._protocol.actions import PostVeto
from psvar._protocol.machine import Protocol
from psvar._protocol.membership import Membership
from psvar._protocol.messages import WantSnapshot
from psvar._protocol.options import Options
from psvar._protocol.placement import Directory


def test_the_coordinator_vetoes_the_next_vote_as_it_begins_a_snapshot():
    membership, options = Membership(["node"] * 3, [True] * 3, None, observers=1), Options()
    protocol = Protocol(0, membership, options, Directory(membership, options))
    protocol.start()
    assert PostVeto(1) in [a for a in protocol.handle(2, WantSnapshot(1)) if type(a) is PostVeto]
