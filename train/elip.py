"""`elip train`, as a script for `accelerate launch`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this folder first on the path, where this file would shadow the package.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    from elip.cli import run_and_exit

    run_and_exit(["train", *sys.argv[1:]])
