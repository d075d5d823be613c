"""`elip eval --benchmark flickr`, as a script."""

import sys

from elip.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", "--benchmark", "flickr", *sys.argv[1:]]))
