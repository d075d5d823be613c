"""`elip eval --benchmark coco`, as a script."""

import sys

from elip.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", "--benchmark", "coco", *sys.argv[1:]]))
