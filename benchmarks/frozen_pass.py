"""Lets many runs share one pass of frozen image work, which is kept on disk."""

import hashlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from benchmarks.common import seconds
from elip.backbones import Backbone
from elip.storage.outputs import whole_file

tokens_after = Backbone.tokens_after


class FrozenPass:
    """Keeps each image's tokens as they enter the pooling layer, in fp16. Earlier blocks are computed as usual."""

    def __init__(self, folder):
        self.folder, self.seconds = folder, 0.0

    @contextmanager
    def shared(self):
        with mock.patch.object(Backbone, "tokens_after", lambda *arguments: self.tokens_after(*arguments)):
            yield self

    def tokens_after(self, backbone, num_blocks, pixels):
        if num_blocks < (kept := kept_blocks(backbone)):
            return tokens_after(backbone, num_blocks, pixels)
        folder = self.folder / backbone.spec.weights
        paths = [folder / f"{hashlib.md5(image.numpy().tobytes()).hexdigest()}.npy" for image in pixels]
        if new := [number for number, path in enumerate(paths) if not path.exists()]:
            self.seconds += seconds(lambda: _store(tokens_after(backbone, kept, pixels[new]), [paths[n] for n in new]))
        x = torch.from_numpy(np.stack(list(map(np.load, paths)))).to(backbone.device, backbone.dtype)
        for index in range(kept, num_blocks):
            x, _ = backbone.run_block(index, x)
        return x


def kept_blocks(backbone):
    return len(backbone.blocks) - backbone.head.reads_class_token_only


def seconds_per_image(backbone):
    """Of the work that is kept, so that a run's time can be told as if it had done that work itself."""
    size = backbone.spec.preprocessing.size
    pixels = torch.zeros(backbone.images_per_batch, size, size, 3, dtype=torch.uint8)
    with torch.no_grad():
        return min(seconds(lambda: tokens_after(backbone, kept_blocks(backbone), pixels)) for _ in range(3)) / len(
            pixels
        )


def _store(tokens, paths):
    for own, path in zip(tokens.half().cpu().numpy(), paths, strict=True):
        with whole_file(path) as unfinished:
            np.save(unfinished, own)
