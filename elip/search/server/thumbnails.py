"""Encodes indexed images as JPEG thumbnails, a few at a time."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import xxhash
from fastapi import HTTPException, Response

from elip.backbones.decoding import as_displayed, decode
from elip.errors import IndexStorageError
from elip.search.index import Index
from elip.search.server.admission import RETRY_HEADERS
from elip.search.server.documents import resolve_ids

THUMBNAIL_SIDES = {"small": 360, "large": 1600}
THREAD_COUNT = 4
"""Bounds the memory, since each thread may hold one image at its full resolution."""
MAX_PENDING_THUMBNAILS = 256


class ThumbnailService:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(THREAD_COUNT, "elip-thumbnail")
        self._pending_count = 0

    async def get_response(self, index: Index, image_id: str, size: str, cached_etag: str) -> Response:
        if self._pending_count >= MAX_PENDING_THUMBNAILS:
            raise HTTPException(429, f"{MAX_PENDING_THUMBNAILS} thumbnails are pending. Retry later.", RETRY_HEADERS)
        self._pending_count += 1
        try:
            future = self._executor.submit(_make_response, index, image_id, THUMBNAIL_SIDES[size], cached_etag)
            return await asyncio.wrap_future(future)
        finally:
            self._pending_count -= 1


def _make_response(index: Index, image_id: str, max_side: int, cached_etag: str) -> Response:
    try:
        content = index.content(resolve_ids(index, [image_id])[image_id])
        headers = {"ETag": f'"{xxhash.xxh3_64_hexdigest(content)}"', "Cache-Control": "private, no-cache"}
        if cached_etag == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(encode_thumbnail(content, max_side), media_type="image/jpeg", headers=headers)
    except IndexStorageError:
        raise
    except (KeyError, OSError, ValueError) as error:
        raise HTTPException(404, "No readable image in the index has this id.") from error


def encode_thumbnail(content: bytes, max_side: int) -> bytes:
    """Re-encoding also drops the EXIF data, such as the GPS position."""
    image = as_displayed(decode(content, max_side))
    image.thumbnail((max_side, max_side))
    image.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return encoded.getvalue()
