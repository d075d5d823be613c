"""Each preprocessing option gives the library's pixel values, or is rejected."""

import pytest
import torch
import transformers
from open_clip.transform import PreprocessCfg, image_transform_v2
from torch.testing import assert_close

from elip import ElipError
from elip.backbones.preprocessing_configs import convert_image_processor, convert_open_clip_config
from tests.helpers import picture

SIZE = 32
SQUARE = {"height": SIZE, "width": SIZE}
IMAGE = picture(1, (67, 40))


def assert_pixels_match(preprocessing, expected):
    """Compares in 8-bit levels, because the scale of `expected` depends on the options."""
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])
    actual = torch.tensor(preprocessing.load(IMAGE)).float()
    assert_close(actual, 255 * (expected.movedim(0, -1) * std + mean), atol=2.1, rtol=0)


def build_processor(**options):
    return transformers.CLIPImageProcessor(**{"size": {"shortest_edge": SIZE}, "crop_size": SQUARE} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"do_normalize": False},
        {"do_rescale": False},
        {"do_normalize": False, "do_rescale": False},
        {"rescale_factor": 1 / 127.5},
        {"rescale_factor": 1 / 127.5, "do_normalize": False},
        {"image_mean": 0.4, "image_std": 0.2},
        {"do_convert_rgb": False},
        {"resample": 2},
        {"size": SIZE, "crop_size": SIZE},
        {"size": SQUARE},
        {"size": SQUARE, "do_center_crop": False, "crop_size": 16},
    ],
    ids=str,
)
def test_image_processor_option_is_applied(options):
    processor = build_processor(**options)
    expected = processor(IMAGE, return_tensors="pt").pixel_values[0]
    assert_pixels_match(convert_image_processor("lab/model", processor, SIZE), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_resize": False}, "do_resize=False"),
        ({"do_center_crop": False}, "do_center_crop=False"),
        ({"crop_size": 28}, "crop_size=.*28"),
        ({"size": {"shortest_edge": 36}}, "size=.*36"),
        ({"size": {"shortest_edge": SIZE, "longest_edge": 40}}, "longest_edge"),
        ({"size": {"height": SIZE, "width": 48}}, "size=.*48"),
        ({"size": {"max_height": SIZE, "max_width": SIZE}}, "max_height"),
        ({"resample": 0}, "resample=0"),
        ({"do_pad": True, "pad_size": {"height": 40, "width": 40}}, "does more than"),
    ],
    ids=str,
)
def test_unsupported_image_processor_option_is_rejected(options, message):
    with pytest.raises(ElipError, match=message):
        convert_image_processor("lab/model", build_processor(**options), SIZE)


def test_image_processor_with_an_extra_step_is_rejected():
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": SIZE}, do_center_crop=True, crop_size=SQUARE)
    with pytest.raises(ElipError, match="ConvNextImageProcessor, does more than"):
        convert_image_processor("lab/model", processor, SIZE)


@pytest.mark.parametrize(
    "options",
    [{"mean": 0.5, "std": 0.25}, {"interpolation": "bilinear"}, {"interpolation": "random"}, {"resize_mode": "squash"}],
    ids=str,
)
def test_open_clip_option_is_applied(options):
    config = PreprocessCfg(size=SIZE, **options)
    assert_pixels_match(convert_open_clip_config("model", vars(config)), image_transform_v2(config, False)(IMAGE))


@pytest.mark.parametrize(
    ("key", "value"),
    [("resize_mode", "longest"), ("interpolation", "nearest"), ("mode", "L"), ("size", (32, 48)), ("mean", (0, 0))],
)
def test_unsupported_open_clip_option_is_rejected(key, value):
    with pytest.raises(ElipError, match=key):
        convert_open_clip_config("model", vars(PreprocessCfg()) | {key: value})
