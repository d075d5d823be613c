"""`elip eval --benchmark occluded-coco`, as a script."""

import sys

from elip.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", "--benchmark", "occluded-coco", *sys.argv[1:]]))
