# The default: read-only prompts from a late block, a small mapper, and each caption's hardest negatives.
# Its values are the defaults that `elip prepare --help` and `elip train --help` show.
base: fast
