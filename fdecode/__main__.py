"""`python -m fdecode`."""

import sys

from fdecode.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
