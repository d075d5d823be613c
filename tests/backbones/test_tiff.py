"""WhiteIsZero and GeoTIFF nodata, for each sample type and byte order."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from elip.backbones.decoding import as_displayed, decode, suffix_of

LEVELS = np.arange(256).reshape(16, 16)
SHORT, ASCII = 3, 2
DEFLATE = 8


def encode_tiff(samples, byte_order, *, white_is_zero=False, nodata=None, is_compressed=False):
    """Pillow cannot write most of these layouts."""
    strip = samples.astype(samples.dtype.newbyteorder(byte_order)).tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    nodata_text = (nodata or "").encode().ljust(32, b"\0")
    tags = {
        256: samples.shape[1],
        257: samples.shape[0],
        258: 8 * samples.itemsize,
        259: DEFLATE if is_compressed else 1,
        262: 0 if white_is_zero else 1,
        273: 8 + len(nodata_text),
        278: samples.shape[0],
        279: len(strip),
        339: "uif".index(samples.dtype.kind) + 1,
    }
    entries = [struct.pack(f"{byte_order}HHIH2x", tag, SHORT, 1, value) for tag, value in tags.items()]
    if nodata:
        entries.append(struct.pack(f"{byte_order}HHII", 42113, ASCII, len(nodata_text), 8))
    body = nodata_text + strip + bytes(len(strip) % 2)
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(f"{byte_order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{byte_order}H", len(entries)) + b"".join(entries) + bytes(4)


def decode_levels(content):
    return np.asarray(as_displayed(decode(content, 32)))[..., 0].astype(int)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("dtype", "full_scale"),
    [("uint8", 255), ("uint16", 4095), ("uint16", 65535), ("int16", 32767), ("uint32", 2**32 - 1), ("float32", 1)],
)
def test_white_is_zero_is_inverted(dtype, full_scale, byte_order, is_compressed):
    samples = ((255 - LEVELS) / 255 * full_scale).astype(dtype)
    content = encode_tiff(samples, byte_order, white_is_zero=True, is_compressed=is_compressed)
    assert np.abs(decode_levels(content) - LEVELS).max() <= 1
    assert suffix_of(content) == "tiff"


def test_white_is_zero_is_inverted_in_a_pil_image():
    content = encode_tiff(((255 - LEVELS) * 257).astype("uint16"), "<", white_is_zero=True)
    assert (np.asarray(as_displayed(Image.open(io.BytesIO(content))))[..., 0] == LEVELS).all()


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("dtype", "low", "high", "fill_value", "nodata"),
    [
        ("int8", -100, 100, -128, "-128"),
        ("int16", 0, 1023, -32768, "-32768"),
        ("int16", -500, 3000, -9999, "-9999.0"),
        ("uint16", 0, 4095, 65535, "65535"),
        ("int32", 0, 65535, -(2**31), "-2147483648"),
        ("uint32", 0, 16383, 2**32 - 1, "4294967295"),
        ("float32", 0, 1, -9999, "-9999"),
        ("float32", 0, 1, np.finfo("float32").min, "-3.40282e+38"),
        ("float32", 0, 255, 9.96921e36, "9.969209968386869e+36"),
        ("float32", -1, 1, np.nan, "nan"),
        ("float32", -30, -10, np.nan, None),
    ],
)
def test_nodata_is_black_and_excluded_from_the_range(dtype, low, high, fill_value, nodata, byte_order):
    samples, expected = (low + LEVELS / 255 * (high - low)).astype(dtype), LEVELS.copy()
    samples[5:7], expected[5:7] = fill_value, 0
    assert np.abs(decode_levels(encode_tiff(samples, byte_order, nodata=nodata)) - expected).max() <= 2


def test_tile_without_valid_pixels_is_black():
    assert not decode_levels(encode_tiff(np.full((4, 4), -9999, "int16"), "<", nodata="-9999")).any()
