import sys

from elip.cli import main

sys.exit(main())
