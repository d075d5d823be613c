"""The one image loader: from a file to the square of pixels that a backbone sees."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from elip.backbones.decoding import as_displayed, decode
from elip.errors import ImageError, first_line

ImageInput = str | os.PathLike[str] | bytes | Image.Image


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: int
    resize: Literal["squash", "crop", "crop_floor"]
    """Both crops scale the shortest side and keep the centre. Libraries round an odd margin differently."""
    interpolation: Literal["bicubic", "bilinear"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def load(self, source: ImageInput) -> np.ndarray:
        """Pixels [size, size, 3] as uint8. The stem normalises them on the device."""
        try:
            if isinstance(source, Image.Image):
                return self._fit(source)
            content = source if isinstance(source, bytes) else Path(source).read_bytes()
            return self._fit(decode(content, 2 * self.size))  # twice the target hides a JPEG's reduced decoding
        except Exception as error:  # on damaged files, Pillow raises a dozen kinds
            name = f"{os.fspath(source)}: " if isinstance(source, str | os.PathLike) else ""
            raise ImageError(name + describe_failure(error)) from error

    def _fit(self, image: Image.Image) -> np.ndarray:
        image = as_displayed(image)
        resample = Image.Resampling[self.interpolation.upper()]
        if self.resize == "squash":
            return np.asarray(image.resize((self.size, self.size), resample))
        width, height = (int(self.size * side / min(image.size)) for side in image.size)
        halve = round if self.resize == "crop" else int
        left, top = halve((width - self.size) / 2), halve((height - self.size) / 2)
        # Resizing only the kept box spares a thin panorama from being blown up whole.
        x, y = image.width / width, image.height / height
        box = (left * x, top * y, min((left + self.size) * x, image.width), min((top + self.size) * y, image.height))
        return np.asarray(image.resize((self.size, self.size), resample, box))


def stack(pixels: Sequence[np.ndarray]) -> torch.Tensor:
    """Loaded images as the batch that a stem takes."""
    return torch.from_numpy(np.stack(pixels))


def describe_failure(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format"
    return (error.strerror if isinstance(error, OSError) else None) or first_line(error)
