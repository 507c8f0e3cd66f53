"""`python -m psvar.multiverso script.py args…` runs a script that says `import multiverso`."""

import argparse
import os
import sys

from psvar._adapting import script
from psvar.multiverso import _alias


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m psvar.multiverso",
        usage="%(prog)s script.py [argument ...]",
        description="Runs a script in which `import multiverso` gives psvar.multiverso.",
    )
    parser.add_argument("script", metavar="script.py")
    path = parser.parse_args(sys.argv[1:2]).script  # the other arguments are the script's
    if not os.path.exists(path):
        parser.error(f"there is no script {path!r} in {os.getcwd()}.")
    _alias.install()
    if not script.HAS_SAFE_PATH:
        del sys.path[0]  # the working directory, which `python script.py` would not search
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "_on_path"))
    script.run(sys.argv[1:])


if __name__ == "__main__":
    _main()
