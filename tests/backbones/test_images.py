import io

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from elip.backbones import Preprocessing, decoding
from elip.errors import ImageError
from tests.helpers import picture

PREPROCESSING = Preprocessing(size=32, resize="crop", interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
PHOTO = picture(3, (96, 64))


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def difference(content, shown):
    return np.abs(PREPROCESSING.load(content).astype(float) - PREPROCESSING.load(shown)).mean()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "WEBP"), ("RGB", "BMP"), ("RGBA", "PNG")],
)
def test_formats_and_colour_models(mode, kind):
    assert difference(encoded(PHOTO.convert(mode), kind, **({} if kind == "TIFF" else {"quality": 95})), PHOTO) < 3


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_palettes(kind):
    assert difference(encoded(PHOTO.quantize(), kind), PHOTO.quantize().convert("RGB")) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert difference(encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), kind, exif=exif), PHOTO) < 4


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(kind):
    grey = PHOTO.convert("L")
    assert difference(encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), kind), grey) == 0


def test_floating_point_images_run_from_zero_to_one():
    grey = PHOTO.convert("L")
    assert difference(encoded(Image.fromarray(np.asarray(grey, dtype=np.float32) / 255), "TIFF"), grey) == 0


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (Image.new("RGBA", (40, 40)), {}),
        (Image.new("LA", (40, 40)), {}),
        (Image.new("P", (40, 40)), {"transparency": 0}),
    ],
)
def test_transparency_shows_white_not_the_hidden_colour(image, options):
    assert (PREPROCESSING.load(encoded(image, "PNG", **options)) == 255).all()


def test_reduced_jpeg_decoding_is_close_to_full_decoding():
    content = encoded(picture(0, (1200, 900)), "JPEG")
    assert difference(content, Image.open(io.BytesIO(content))) < 1.5


def test_truncated_oversized_and_foreign_files_are_errors(monkeypatch):
    whole = encoded(PHOTO, "JPEG")
    for content, message in (
        (whole[:-300], "truncated"),
        (b"", "known format"),
        (encoded(PHOTO, "EPS"), "known format"),
    ):
        with pytest.raises(ImageError, match=message):
            PREPROCESSING.load(content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ImageError, match="exceeds limit"):
        PREPROCESSING.load(encoded(PHOTO, "PNG"))


@pytest.mark.parametrize(("kind", "factor"), [("uint16", 1), ("uint16", 4), ("uint16", 16), ("float32", 1)])
def test_deep_images_that_use_a_narrow_range(kind, factor):
    grey = PHOTO.convert("L")
    assert difference(encoded(Image.fromarray(np.asarray(grey).astype(kind) * factor), "TIFF"), grey) < 1.5


def test_heic_is_read_without_changing_pillow():
    formats, limit = set(Image.registered_extensions()), Image.MAX_IMAGE_PIXELS
    pillow_heif.from_pillow(PHOTO).save(file := io.BytesIO(), quality=95)
    assert difference(file.getvalue(), PHOTO) < 4
    assert (set(Image.registered_extensions()), Image.MAX_IMAGE_PIXELS) == (formats, limit)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_has_its_own_limit_of_pixels(monkeypatch, progressive):
    content = encoded(picture(0, (1200, 900)), "JPEG", progressive=progressive, exif=b"Exif\0\0" + b"\xff\xc0" * 20)
    whole = Image.open(io.BytesIO(content)).copy()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    assert difference(content, whole) < 1.5
    monkeypatch.setattr(decoding, "MAX_PHOTO_PIXELS", 10**6)
    with pytest.raises(ImageError, match="1,200 x 900 pixels exceed"):
        PREPROCESSING.load(content)


def test_good_pixels_behind_bad_metadata_or_a_missing_end():
    jpeg, png = encoded(PHOTO, "JPEG", quality=95), encoded(PHOTO, "PNG")
    bad_exif = encoded(PHOTO, "JPEG", quality=95, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    bad_text = png[:33] + b"\0\0\0\3tEXta\0b" + bytes(4) + png[33:]
    for content in (jpeg[:-2], jpeg[:-2] + b"SEFH" * 50, bad_exif, bad_text):
        assert difference(content, PHOTO) < 3
