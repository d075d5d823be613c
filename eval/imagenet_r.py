"""`elip eval --benchmark imagenet-r`, as a script."""

import sys

from elip.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", "--benchmark", "imagenet-r", *sys.argv[1:]]))
