"""From a file's bytes to the picture that a viewer shows. No setting of Pillow's is changed."""

import io
import struct
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError
lazy import pillow_heif

from elip.backbones import tiff

# Pillow would otherwise hand a file that holds PostScript to Ghostscript, whatever its name.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
MAX_PHOTO_PIXELS = 300_000_000
"""For JPEG and HEIC, which phones save at 200 megapixels. The other formats have Pillow's own limit."""
JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
FRAME_MARKERS = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")
"""They start the segment that gives a JPEG's size: baseline, extended and progressive."""
UNDECODED = 128
"""The grey with which libjpeg fills the rows that a file lacks."""
FULL_SCALES = (255, 1023, 4095, 16_383, 65_535)
"""Cameras and scanners store 8, 10, 12, 14 or 16 bits in a 16-bit file, and do not say which."""
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transposition that turns a picture upright, by its EXIF orientation."""


def suffix_of(content: bytes) -> str:
    """For a file that `decode` has read."""
    if content.startswith((JPEG_START, PNG_START)):
        return "jpg" if content.startswith(JPEG_START) else "png"
    try:
        return str(_open_image(content).format).lower().replace("jpeg2000", "jp2")
    except UnidentifiedImageError:
        return "heic"


def decode(content: bytes, min_side: int) -> Image.Image:
    """A JPEG may come at a reduced size, which is much faster, but never below `min_side`."""
    if content.startswith(JPEG_START):
        return _decode_jpeg(content, min_side)
    try:
        image = _open_image(content)
        image.load()
    except OSError, SyntaxError, ValueError:
        if content.startswith(PNG_START) and (bare := _without_metadata(content)) != content:
            return decode(bare, min_side)
        if not pillow_heif.is_supported(content):
            raise
        photo = pillow_heif.open_heif(content)
        _check_size(photo.size)
        return photo.to_pillow()
    return image


def _open_image(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), "r", FORMATS)
    except UnidentifiedImageError:
        # Pillow opens 12-bit, 32-bit and signed TIFFs only as BlackIsZero. `as_displayed` inverts them by this tag.
        image: Any = Image.open(io.BytesIO(tiff.relabel_as_black_is_zero(content)), "r", ["TIFF"])
        if not _needs_scaling(image.mode, image.tag_v2):
            raise
        image.tag_v2[tiff.PHOTOMETRIC_INTERPRETATION] = tiff.WHITE_IS_ZERO
        return image


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PHOTO_PIXELS:
        raise ValueError(f"its {size[0]:,} x {size[1]:,} pixels exceed the limit of {MAX_PHOTO_PIXELS:,}")


class _Photo(JpegImagePlugin.JpegImageFile):
    """Pillow refuses a large JPEG by its full size, at which it is never decoded here. This applies our own limit."""

    def _open(self) -> None:
        file, place = self.fp, 2
        assert isinstance(file, io.BytesIO)
        content = file.getvalue()
        while content[place : place + 1] == b"\xff" and content[place : place + 2] not in FRAME_MARKERS:
            place += 2 + int.from_bytes(content[place + 2 : place + 4])
        if content[place : place + 2] not in FRAME_MARKERS:
            return super()._open()
        height, width = struct.unpack_from(">HH", content, place + 5)
        _check_size((width, height))
        # Pillow parses a header that says 1 x 1. libjpeg then reads the true file from its start.
        self.fp = io.BytesIO(b"".join([content[: place + 5], struct.pack(">HH", 1, 1), content[place + 9 :]]))
        super()._open()
        self.fp, self._size = file, (width, height)
        return None


def _decode_jpeg(content: bytes, min_side: int) -> Image.Image:
    def opened(data: bytes) -> _Photo:
        image = _Photo(io.BytesIO(data))
        image.draft(None, (min_side, min_side))
        return image

    image = opened(content)
    try:
        image.load()
    except OSError:
        # A phone's panorama has all its rows but no end marker, and then a trailer that libjpeg stumbles over.
        image = opened(content + bytes(16))
        image.load_prepare()
        image.im.paste((UNDECODED,) * len(image.mode) if image.mode != "L" else UNDECODED, (0, 0, *image.size))
        with suppress(OSError):
            image.load()
        image.tile = []  # what has been decoded is the picture
        if (np.asarray(image)[-1, -1] == UNDECODED).all():
            raise
    return image


def _without_metadata(png: bytes) -> bytes:
    """Pillow refuses a PNG for one bad text or profile chunk. Those that hold the picture start with a capital."""
    kept, place = [PNG_START], len(PNG_START)
    while place + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, place)
        if kind[:1].isupper() or kind == b"tRNS":
            kept.append(png[place : place + length + 12])
        place += length + 12
    return b"".join(kept)


def as_displayed(image: Image.Image) -> Image.Image:
    """RGB as a viewer shows it: upright, deep pixels scaled to 8 bits, transparency over white."""
    image.load()  # a TIFF turns itself upright here
    tags = getattr(image, "tag_v2", {})
    with suppress(Exception):  # on damaged EXIF data, Pillow raises a dozen kinds
        if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
    if _needs_scaling(image.mode, tags):
        image = Image.fromarray(_scale_to_8_bits(np.asarray(image), tags))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _needs_scaling(mode: str, tags: tiff.Tags) -> bool:
    return mode.startswith(("I", "F")) or (mode == "L" and tiff.has_signed_samples(tags))


def _scale_to_8_bits(pixels: np.ndarray, tags: tiff.Tags) -> np.ndarray:
    """Maps 0 to black, and the first usual full scale that holds the values to white. Any other range is stretched.

    A WhiteIsZero TIFF is then inverted. Nodata pixels do not affect the range, and become black.
    """
    pixels = tiff.restore_sample_type(pixels, tags)
    is_valid = tiff.find_valid_pixels(pixels, tags)
    if not is_valid.any():
        return np.zeros(pixels.shape, np.uint8)
    values = pixels[is_valid].astype(np.float32)
    low, high = min(0.0, float(values.min())), float(values.max())
    scales = (1, *FULL_SCALES) if pixels.dtype.kind == "f" else FULL_SCALES
    white = next((scale for scale in scales if scale / 8 < high <= scale), high) if low == 0 else high
    white = min(white, tiff.get_max_sample_value(tags))
    levels = ((values - low) * (255 / (white - low or 1))).round().astype(np.uint8)
    scaled = np.zeros(pixels.shape, np.uint8)
    scaled[is_valid] = 255 - levels if tiff.is_white_is_zero(tags) else levels
    return scaled
