"""The location of an image as the text of a table cell: a file, a member of a tar shard, or a Parquet cell."""

import os
import re
from functools import lru_cache
from pathlib import Path

import pyarrow.compute as pc

from elip.data.options import SourceOptions
from elip.data.sources.parquet_files import PARQUET_BATCH, holds_bytes, image_bytes, open_parquet, parquet_errors
from elip.data.sources.rows import ImageRef, image_at, is_parquet
from elip.data.sources.tar_headers import read_members
from elip.errors import ElipError
from elip.storage.paths import is_file

CACHED_SHARD_COUNT = 256
_SHARD_LOCATION = re.compile(r"(?P<shard>.+?\.(?:tar|parquet|pq))#(?P<member>.+)", re.IGNORECASE)


def format_location(image: ImageRef) -> str:
    """Returns an absolute `FILE`, `SHARD.tar#MEMBER` or `TABLE.parquet#COLUMN/ROW`, which `locate_image` parses."""
    path = os.path.abspath(image.file)  # noqa: PTH100
    if image.position < 0:
        return path
    return f"{path}#{image.member}/{image.position}" if is_parquet(path) else f"{path}#{image.member}"


def locate_image(location: str, source: Path, options: SourceOptions, origin: str) -> ImageRef:
    """Like `image_at`, but `location` may also name an image inside a shard."""
    if "#" not in location or not (match := _SHARD_LOCATION.fullmatch(location.strip())):
        return image_at(location, source, options, origin)
    shard, member = Path(image_at(match["shard"], source, options, origin).file), match["member"]
    if not is_file(shard):
        return image_at(location, source, options, origin)
    column = member.rpartition("/")[0] if is_parquet(shard.name) else ""
    if (image := _index_shard(shard, column, shard.stat().st_ctime_ns).get(member)) is None:
        raise ElipError(
            f"{origin}: {shard} has no image '{member}'. Write SHARD.tar#MEMBER or TABLE.parquet#COLUMN/ROW."
        )
    return image


@lru_cache(CACHED_SHARD_COUNT)
def _index_shard(shard: Path, column: str, _ctime_ns: int) -> dict[str, ImageRef]:
    """Returns the images of `shard` by the text after `#`. `_ctime_ns` invalidates the cache entry."""
    name = str(shard)
    if not is_parquet(name):
        with shard.open("rb") as archive:
            members = read_members(archive, shard)
        return {member.name: ImageRef(name, member.name, member.offset, member.size) for member in members}
    with parquet_errors(shard):
        file = open_parquet(shard)
        if column not in file.schema_arrow.names or not holds_bytes(file.schema_arrow.field(column).type):
            return {}
        batches = file.iter_batches(PARQUET_BATCH, columns=[column])
        sizes = (size for batch in batches for size in pc.binary_length(image_bytes(batch[0])).to_pylist())
        return {f"{column}/{row}": ImageRef(name, column, row, size) for row, size in enumerate(sizes) if size}
