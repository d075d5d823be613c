"""How an index stores its images. Kept apart from it so that `elip index --help` need not import torch."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from elip.recipes.settings import Settings, bounded

DEFAULT_LIMIT = 10


@dataclass(frozen=True, kw_only=True)
class IndexOptions(Settings):
    """How the index stores the images' KV caches, which make a query fast."""

    budget_gb: float | None = bounded(None, 0, 1e6)
    """Disk space for KV caches, in GB. Images beyond it are encoded whenever they are a candidate. Default: the index's
    current setting, or 20."""
    bits: Literal[2, 4, 8] | None = None
    """Bits per stored value: 2, 4 or 8. Default: the index's current setting, or 4."""
    keep_patches: float | None = bounded(None, 0.01, 1)
    """The share of an image's patches that is stored, the most attended first. Default: the index's current setting, or
    0.95."""

    def over(self, earlier: IndexOptions) -> IndexOptions:
        return replace(earlier, **{name: value for name, value in asdict(self).items() if value is not None})


DEFAULTS = IndexOptions(budget_gb=20.0, bits=4, keep_patches=0.95)
