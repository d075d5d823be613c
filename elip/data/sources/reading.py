"""The account of how sources were read: every file, row and column is either used or counted here."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from elip.runtime.progress import status
from elip.text import printable

EXAMPLES_SHOWN = 3
NAMES_SHOWN = 30


class Reading:
    """The readers fill it in as they go. All the sources of one command share it."""

    def __init__(self) -> None:
        self.layouts: dict[str, None] = {}
        self.roles: dict[str, dict[str, None]] = {}
        self.splits: Counter[str] = Counter()
        """The number of rows in each split."""
        self.unused_columns: dict[str, None] = {}
        self.unused: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = {}

    def layout(self, name: str) -> None:
        self.layouts[name] = None

    def role(self, role: str, *places: str) -> None:
        """`places` are the columns or members that the role was taken from."""
        if places:
            self.roles.setdefault(role, {}).update(dict.fromkeys(places))

    def skip(self, what: str, example: object = None, count: int = 1) -> None:
        """`what` is in the plural, such as `rows above the header`."""
        if count:
            self.unused[what] += count
            examples = self.examples.setdefault(what, [])
            examples += [str(example)] if example is not None and len(examples) < EXAMPLES_SHOWN else []

    def skip_files(self, names: Iterable[str], kind: str = "files") -> None:
        for name in names:
            stem, dot, suffix = name.rpartition("/")[2].rpartition(".")
            self.skip(f"{kind} ending in .{suffix.lower()}" if stem and dot else f"{kind} without an extension", name)

    def add(self, other: Reading) -> None:
        self.layouts |= other.layouts
        self.unused_columns |= other.unused_columns
        for role, places in other.roles.items():
            self.role(role, *places)
        self.splits.update(other.splits)
        self.unused.update(other.unused)
        for what, examples in other.examples.items():
            self.examples[what] = (self.examples.get(what, []) + examples)[:EXAMPLES_SHOWN]

    def describe(self, sources: Iterable[object]) -> str:
        lines = [f"Read {_some(map(str, sources), EXAMPLES_SHOWN)} as {', '.join(self.layouts)}:"]
        lines += [f"{role}: {_some(places)}" for role, places in self.roles.items()]
        splits = ", ".join(f"{count:,} {split or 'in no split'}" for split, count in self.splits.items())
        lines.append(f"rows: {splits or 0}")
        if self.unused_columns:
            lines.append(f"columns not used ({len(self.unused_columns):,}): {_some(map(repr, self.unused_columns))}")
        for what, count in islice(self.unused.items(), NAMES_SHOWN):
            examples = self.examples[what] + ["..."] * (0 < len(self.examples[what]) < count)
            lines.append(f"{what}, not used ({count:,})" + (f": {', '.join(examples)}" if examples else ""))
        if others := sum(islice(self.unused.values(), NAMES_SHOWN, None)):
            lines.append(f"others, not used ({others:,})")
        return printable("\n  ".join(lines))

    def report(self, sources: Iterable[object]) -> None:
        status.info(self.describe(sources))


def _some(names: Iterable[str], limit: int = NAMES_SHOWN) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
