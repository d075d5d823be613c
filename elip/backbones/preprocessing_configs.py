"""Converts each library's image preprocessing config to a `Preprocessing`, or rejects it."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from PIL import Image

from elip.backbones.base import unsupported
from elip.backbones.images import Preprocessing

type Interpolation = Literal["bicubic", "bilinear"]

_TRANSFORMERS_INTERPOLATIONS: dict[int, Interpolation] = {2: "bilinear", 3: "bicubic"}
# "random" applies only to training. open_clip evaluates with bicubic.
_OPEN_CLIP_INTERPOLATIONS: dict[str, Interpolation] = {
    "bilinear": "bilinear",
    "bicubic": "bicubic",
    "random": "bicubic",
}
MAX_MEAN_PIXEL_ERROR = 1.0
"""In 8-bit levels. Pillow and torchvision round differently when they resize."""


def convert_open_clip_config(name: str, config: dict[str, Any]) -> Preprocessing:
    """`config` is the `preprocess_cfg` of the backbone `name`."""
    size = config["size"]
    height, width = (size, size) if isinstance(size, int) else size
    if height != width:
        raise unsupported(name, f"its image size, {size}, is not square")
    supported_values = {
        "mode": ["RGB"],
        "resize_mode": ["shortest", "squash"],
        "interpolation": list(_OPEN_CLIP_INTERPOLATIONS),
    }
    for key, values in supported_values.items():
        if config[key] not in values:
            raise unsupported(name, f"its preprocess_cfg sets {key}={config[key]!r}, which must be one of {values}")
    return Preprocessing(
        size=height,
        resize="crop" if config["resize_mode"] == "shortest" else "squash",
        interpolation=_OPEN_CLIP_INTERPOLATIONS[config["interpolation"]],
        mean=_broadcast_to_channels(name, "mean", config["mean"]),
        std=_broadcast_to_channels(name, "std", config["std"]),
    )


def convert_image_processor(name: str, processor: Any, image_size: int) -> Preprocessing:
    """`processor` is the transformers image processor of the backbone `name`, whose input is `image_size` square."""
    if processor.resample not in _TRANSFORMERS_INTERPOLATIONS:
        reason = f"its image processor sets resample={processor.resample}, which must be 2 (bilinear) or 3 (bicubic)"
        raise unsupported(name, reason)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    # The stem always divides by 255, so any other factor is folded into the mean and the standard deviation.
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    if not math.isclose(scale, 1, rel_tol=1e-4):
        mean, std = np.divide(mean, scale).tolist(), np.divide(std, scale).tolist()
    preprocessing = Preprocessing(
        size=image_size,
        resize=_get_resize_mode(name, processor, image_size),
        interpolation=_TRANSFORMERS_INTERPOLATIONS[processor.resample],
        mean=_broadcast_to_channels(name, "image_mean", mean),
        std=_broadcast_to_channels(name, "image_std", std),
    )
    _check_processor_output(name, processor, preprocessing)
    return preprocessing


def _get_resize_mode(name: str, processor: Any, image_size: int) -> Literal["squash", "crop_floor"]:
    square = {"height": image_size, "width": image_size}
    size = dict(processor.size) if processor.do_resize else None
    crop_size = dict(processor.crop_size or {}) if processor.do_center_crop else None
    if size == square and crop_size in (None, square):
        return "squash"
    if size == {"shortest_edge": image_size} and crop_size == square:
        return "crop_floor"
    resize_setting = "do_resize=False" if size is None else f"size={size}"
    crop_setting = "do_center_crop=False" if crop_size is None else f"crop_size={crop_size}"
    raise unsupported(
        name,
        f"its image processor sets {resize_setting} and {crop_setting}. It must resize to {image_size} x {image_size}, "
        f"or resize the shortest edge to {image_size} and center-crop to that square",
    )


def _broadcast_to_channels(name: str, key: str, value: float | Sequence[float]) -> tuple[float, float, float]:
    match value:
        case (int() | float() as scalar) | [scalar]:
            return scalar, scalar, scalar
        case [red, green, blue]:
            return red, green, blue
    raise unsupported(name, f"its preprocessing sets {key}={value}, which must be 1 or 3 numbers")


def _check_processor_output(name: str, processor: Any, preprocessing: Preprocessing) -> None:
    """Compares both pipelines on one image, which detects any step of `processor` that the conversion does not read."""
    colors = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    image = Image.fromarray(colors).resize((3 * preprocessing.size, 2 * preprocessing.size))
    normalized = processor(image, return_tensors="pt").pixel_values[0].movedim(0, -1).numpy()
    actual = preprocessing.load(image)
    if normalized.shape == actual.shape:
        expected = 255 * (normalized * preprocessing.std + preprocessing.mean)
        if np.abs(actual - expected).mean() <= MAX_MEAN_PIXEL_ERROR:
            return
    reason = f"its image processor, {type(processor).__name__}, does more than resize, crop, rescale and normalize"
    raise unsupported(name, reason)
