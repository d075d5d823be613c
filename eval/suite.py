"""`elip suite`, as a script."""

import sys

from elip.cli import main

if __name__ == "__main__":
    sys.exit(main(["suite", *sys.argv[1:]]))
