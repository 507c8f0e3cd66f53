"""What the tests of the `psvar` command share."""

import json
import shlex
import sys

from launching import ROOT, run, write_script

HOSTFILES = ROOT / "hostfiles"
COUNTER = ROOT / "examples" / "shared_counter.py"
PSVAR = shlex.join([sys.executable, "-m", "psvar"])  # for shell commands
# Tells the ranks whom to signal: after exec, the command has the shell's id.
EXEC_PSVAR = f"exec env PSVAR_TEST_COMMAND=$$ {PSVAR}"


def psvar(*words, **options):
    return run([sys.executable, "-m", "psvar", *words], **options)


def write_reporter(folder):
    """A script whose workers each leave a file that says where and how they were started."""
    return write_script(
        folder,
        """
        import json, os, pathlib, socket, sys
        import psvar

        with psvar.init():
            report = {
                "host": socket.gethostname(),
                "workers": psvar.num_workers(),
                "arguments": sys.argv[1:],
                "python": sys.executable,
                "environment": dict(os.environ),
            }
            path = pathlib.Path(__file__).with_name(f"worker{psvar.worker_id()}.json")
            path.write_text(json.dumps(report))
        """,
    )


def read_reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("worker*.json"))]


def add_bridge(name="docker0", address="172.17.0.1/16"):
    """A shell command that gives node1 and node2 a bridge. $i in `address` is the host's number."""
    return (
        f'for i in 1 2; do ssh node$i "ip link add {name} type bridge; '
        f"ip link add in-{name} type veth peer name out-{name}; ip link set in-{name} up; "
        f"ip link set out-{name} master {name} up; ip addr add {address} dev {name}; "
        f'ip link set {name} up"; done'
    )
