"""Tiny versions of pictures, which tell a copy from another photo of a like thing."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from elip.data.arrays import Rows

SIDE = 24
GREY_BYTES = SIDE**2
THUMBNAIL_BYTES = GREY_BYTES + 2 * (SIDE // 2) ** 2
"""The brightness, then the two colour planes at half its resolution, as in a JPEG."""
COARSE_SHARE = 0.1
"""The share of the broad light and shade that an outline keeps. Without it, a blurred picture's would be noise."""
COLOUR_NOISE = 4
"""In levels of 255. Without this floor, compression would change a grey picture's faint colours beyond any limit."""


def thumbnails(images: Sequence[np.ndarray]) -> np.ndarray:
    """[images, THUMBNAIL_BYTES]. The squares of pixels are shrunk together, as one tall picture."""
    tall = Image.fromarray(np.concatenate(images)).resize((SIDE, SIDE * len(images)), Image.Resampling.BOX)
    grey, *colours = tall.convert("YCbCr").split()
    return np.hstack(
        [np.asarray(plane).reshape(len(images), -1) for plane in (grey, *(own.reduce(2) for own in colours))]
    )


def outlines(thumbnails: Rows, images: np.ndarray) -> Tensor:
    """Unit vectors [images, SIDE * SIDE] whose product ignores brightness and contrast.

    Each pixel is taken mostly relative to its neighbours. Otherwise any two dark shirts on a white ground would agree.
    """
    grey = torch.from_numpy(thumbnails[images][:, :GREY_BYTES]).float().view(-1, SIDE, SIDE)
    steps = torch.arange(SIDE)
    near = ((steps[:, None] - steps).abs() <= 1).float()
    # The sums are whole numbers, so a flat picture has exactly no outline.
    local_mean = near @ grey @ near / (near.sum(1, keepdim=True) * near.sum(0))
    ground = local_mean.lerp(grey.mean((1, 2), keepdim=True), COARSE_SHARE)
    return F.normalize((grey - ground).flatten(1), dim=-1)


def colour_change(thumbnails: Rows, left: np.ndarray, right: np.ndarray) -> Tensor:
    """[left, right]: how far two pictures' colours differ, as a share of the more colourful one's."""
    first, second = (torch.from_numpy(thumbnails[images][:, GREY_BYTES:]).float() - 128 for images in (left, right))
    strength = torch.maximum(first.norm(dim=1, keepdim=True), second.norm(dim=1))
    return torch.cdist(first, second) / (strength + COLOUR_NOISE * first.shape[1] ** 0.5)
