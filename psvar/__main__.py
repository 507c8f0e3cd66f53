"""`python -m psvar` is the `psvar` command."""

import sys

from psvar._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
