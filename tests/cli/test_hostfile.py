from pathlib import Path

import pytest
from command import HOSTFILES

from psvar._cli.errors import CommandError
from psvar._cli.hosts.hostfile import read_hostfile
from psvar._cli.hosts.placement import Host, place


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        path = tmp_path / "hosts"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_hostfile(path)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "node1 slots=2\nnode2 slots=1\n",
        "node1:2\nnode2:1",
        "node1\nnode2\nnode1\n",
        "node1:1\nnode1 slots=1\nnode2\n",
        "# rack 4\n\n  node1 slots=2  # new\n\t\n#node9\nnode2#old\n",
        "\tnode1\tslots=2\t\nnode2\n",
        "NODE1 Slots=1\nNode1\nnode2\n",
        "node1 slots = 2\nnode2 : 1\n",
        "node1\u00a0cpu=2\nnode2\n",
        "node1:2\r\nnode2\r\n",
        "node1:2\rnode2\r",
        "\ufeffnode1:2\n\ufeffnode2\n",
    ],
)
def test_each_way_to_write_the_same_hosts(read, text):
    assert read(text) == [Host("node1", 2), Host("node2", 1)]


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "cp1252"]
)
def test_each_encoding(read, encoding):
    text = "# Zoë's hosts\r\nnode1 slots=2\r\nnode2\r\n"
    assert read(text.encode(encoding)) == [Host("node1", 2), Host("node2", 1)]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("Ada@Node1.example.org:2", Host("node1.example.org", 2, user="Ada")),
        ("node1:2 user=ada", Host("node1", 2, user="ada")),
        ("10.77.0.2:4", Host("10.77.0.2", 4)),
        ("FD00::2 slots=3", Host("fd00::2", 3)),
        ("[fd00::2]:3", Host("fd00::2", 3)),
        ("node1 slots=2 max_slots=4", Host("node1", 2, max_slots=4)),
        ("node1 max-slots=4", Host("node1", 4, max_slots=4)),
    ],
)
def test_users_addresses_and_limits(read, line, host):
    assert read(line) == [host]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-V", "not a host name"),
        ("$(true)", "not a host name"),
        ("node2;true", "not a host name"),
        ("node2,node3", "not a host name"),
        ("10.77.0.256", "not a host name"),
        ("4", "not a host name"),
        ("-l@node2", "not a user name"),
        ("node2 user=`true`", "not a user name"),
        ("node2 4", "one host on each line"),
        ("node2 node3", "one host on each line"),
        ("node2 slots=0", "whole number"),
        ("node2:", "whole number"),
        ("node2:two", "whole number"),
        ("node2:2 slots=3", "slots twice"),
        ("node2 slots=4 max_slots=2", "more than max_slots"),
        ("node2 slot=2", "not 'slot'"),
        ("bob@node1", "the user ada"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(read, line, cause):
    with pytest.raises(CommandError, match=f"hosts, line 4: .*{cause}"):
        read(f"# hosts\r\n\r\nada@node1\r\n{line}\r\n")


def test_localhost_beside_other_hosts_takes_this_machines_name(read, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node1")
    assert read("localhost\nnode2\nnode1\n") == [Host("node1", 2), Host("node2", 1)]
    assert read("127.0.0.1\nlocalhost\n") == [Host("localhost", 2)]


@pytest.mark.parametrize(
    ("line", "slots", "warns"),
    [
        ("ada@[fd00::2]:22", 22, True),
        ("node1 slots=2222", 2222, False),
        ("node1:128", 128, False),
    ],
)
def test_a_number_that_may_be_meant_as_a_port(read, capsys, line, slots, warns):
    assert read(line)[0].slots == slots
    assert (f"line 1: {line!r} gives the host {slots} slots" in capsys.readouterr().err) == warns


def test_a_number_that_can_only_be_a_port(read):
    with pytest.raises(CommandError, match=r"line 1: 'node1:2222'.*ssh's port.*slots=N"):
        read("node1:2222")


def test_a_file_past_the_limit_is_refused_unread():
    with pytest.raises(CommandError, match="larger than the limit of 16 MiB"):
        read_hostfile(Path("/dev/zero"))


def test_the_limit_of_a_line(read):
    assert read("node1".ljust(9_993) + "slots=2" + "\r" * 500_000) == [Host("node1", 2)]
    with pytest.raises(CommandError, match="line 2 has 10,001 characters, and the limit is 10,000"):
        read("node1\n" + "node2".ljust(9_994) + "slots=2")


def test_a_file_with_no_host(read):
    with pytest.raises(CommandError, match="names no host"):
        read("# node1\n")


def test_a_missing_file(tmp_path):
    with pytest.raises(CommandError, match=r"cannot read the hostfile .*absent: No such file"):
        read_hostfile(tmp_path / "absent")


@pytest.mark.parametrize(
    ("sample", "ranks", "npernode", "expected"),
    [
        ("one-host", None, None, {"localhost": 2}),
        ("uneven-hosts", None, None, {"node1": 3, "node2": 1}),
        ("uneven-hosts", 2, None, {"node1": 2}),
        ("uneven-hosts", 8, None, {"node1": 6, "node2": 2}),
        ("uneven-hosts", None, 2, {"node1": 2, "node2": 2}),
        ("three-hosts", None, None, {"node1": 8, "node2": 8, "node3": 8}),
        ("three-hosts", 5, 2, {"node1": 2, "node2": 2, "node3": 1}),
    ],
)
def test_placement(sample, ranks, npernode, expected):
    layout = place(read_hostfile(HOSTFILES / sample), ranks, npernode)
    assert {host.name: count for host, count in layout.items()} == expected


def test_extra_ranks_go_round_a_full_host():
    assert list(place([Host("a", max_slots=2), Host("b")], 6).values()) == [2, 4]


@pytest.mark.parametrize(
    ("ranks", "npernode", "cause"),
    [(3, None, "max_slots=2"), (None, 3, "max_slots=2"), (2, 1, "-n 2 is more than the 1")],
)
def test_ranks_that_do_not_fit(ranks, npernode, cause):
    with pytest.raises(CommandError, match=cause):
        place([Host("node1", max_slots=2)], ranks, npernode)
