"""`elip prepare`, as a script."""

import sys

from elip.cli import run_and_exit

if __name__ == "__main__":
    run_and_exit(["prepare", *sys.argv[1:]])
