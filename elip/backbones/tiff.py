"""The TIFF tags that Pillow does not apply to single-band images of more than 8 bits."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

type Tags = Mapping[int, Any]

BITS_PER_SAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLE_FORMAT, GDAL_NODATA = 258, 262, 339, 42113
WHITE_IS_ZERO, BLACK_IS_ZERO = 0, 1
_UNSIGNED, _SIGNED = (1,), (2,)
_SHORT_TYPE = 3
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}


def is_white_is_zero(tags: Tags) -> bool:
    return tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO


def has_signed_samples(tags: Tags) -> bool:
    return tags.get(SAMPLE_FORMAT) == _SIGNED


def get_max_sample_value(tags: Tags) -> float:
    """Returns the largest value of a signed integer sample type, and infinity for any other type."""
    return 2 ** (tags[BITS_PER_SAMPLE][0] - 1) - 1 if has_signed_samples(tags) else math.inf


def restore_sample_type(pixels: np.ndarray, tags: Tags) -> np.ndarray:
    """Pillow returns uint32 samples as int32, and int8 samples as uint8."""
    if tags and pixels.dtype == np.int32 and tags.get(SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        return pixels.view(np.uint32)
    if pixels.dtype == np.uint8 and has_signed_samples(tags):
        return pixels.view(np.int8)
    return pixels


def find_valid_pixels(pixels: np.ndarray, tags: Tags) -> np.ndarray:
    """Returns a mask of the pixels that are finite and differ from a GeoTIFF's nodata value."""
    is_valid = np.isfinite(pixels)
    try:
        nodata = np.float64(tags[GDAL_NODATA].strip("\0"))
    except KeyError, AttributeError, ValueError:
        return is_valid
    if pixels.dtype.kind == "f":  # the tag is text, and often rounded: -3.40282e+38
        return is_valid & ~np.isclose(pixels, nodata, rtol=1e-5, atol=0)
    return pixels != nodata


def relabel_as_black_is_zero(content: bytes) -> bytes:
    """Changes the first image's WhiteIsZero tag, if `content` is such a TIFF. The samples stay as they are."""
    byte_order = _BYTE_ORDERS.get(content[:4])
    if byte_order is None or len(content) < 8:
        return content
    (offset,) = struct.unpack_from(f"{byte_order}I", content, 4)
    old_entry, new_entry = (
        struct.pack(f"{byte_order}HHIH", PHOTOMETRIC_INTERPRETATION, _SHORT_TYPE, 1, value)
        for value in (WHITE_IS_ZERO, BLACK_IS_ZERO)
    )
    return content[:offset] + content[offset:].replace(old_entry, new_entry, 1)
