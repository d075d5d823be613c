"""Every kind of source of images and captions."""

from elip.data.sources.reader import Source, as_list, read_rows
from elip.data.sources.rows import ImageRef, Row

__all__ = ["ImageRef", "Row", "Source", "as_list", "read_rows"]
