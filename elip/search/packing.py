"""Images' KV caches in a few bits, for the disk.

What is stored is each prompted block's normalised input, which is half the size of its keys and values. An image's
mean patch is taken out, and a fixed rotation spreads the rest evenly over the channels, so one step size fits all.

Shapes: I images, L prompted blocks, N stored patches, W width, H heads, d = W / H, M rows that meet an image.
"""

import operator
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from elip.backbones.attention import Folded, KeysValues, Projected
from elip.backbones.layers import Reader
from elip.model.tower import PromptedTower
from elip.runtime.devices import send

STEPS = {2: 0.996, 4: 0.34, 8: 0.031}
"""For each number of bits, the quantisation step with the least error on a normal distribution of variance 1."""
OFFSETS = {2: 0.5}
"""Added to the codes. Four levels must lie evenly around zero."""


class PackedCache(NamedTuple):
    rows: Tensor
    summary: Tensor
    means: Tensor
    """[I, L, W]"""
    steps: Tensor
    """[I, L, N]"""
    codes: Tensor
    """[I, L, N, W] in int8. At fewer bits a byte holds several values, the lowest bits for the first channels."""
    projections: list[tuple[Tensor, Tensor]]
    """Each block's key and value weights, as `Folded` takes them, for rotated inputs."""

    def select(self, index: Tensor) -> PackedCache:
        rows, summary, means, steps, codes = (part.index_select(0, send(index, part.device)) for part in self[:-1])
        return PackedCache(rows, summary, means, steps, codes, self.projections)

    def _inputs(self, depth: int, index: Tensor | slice) -> Tensor:
        """[I, N, W]"""
        codes, width = self.codes[index, depth], self.means.shape[-1]
        inputs = self.means.new_empty(*codes.shape[:2], width)
        bits = 8 * codes.shape[-1] // width
        for number, part in enumerate(inputs.chunk(8 // bits, -1), 1):
            part.copy_(codes << 8 - number * bits >> 8 - bits)  # the shift to the right restores the sign
        if offset := OFFSETS.get(bits):
            inputs.add_(offset)
        return inputs.mul_(self.steps[index, depth, :, None]).add_(self.means[index, depth, None])

    def match(self, index: Tensor, token_queries: Tensor) -> Tensor:
        inputs, (weight, bias) = self._inputs(-1, send(index.flatten(), self.codes.device)), self.projections[-1]
        inputs, weight, bias = inputs.view(len(index), -1, inputs.shape[2]), weight[1].flatten(0, 1), bias[1].flatten()
        if token_queries.shape[1] < inputs.shape[1]:
            return inputs @ (token_queries @ weight).mT + (token_queries @ bias)[:, None]
        return F.linear(inputs, weight, bias) @ token_queries.mT

    def patches(self, depth: int, num_rows: int) -> KeysValues:
        inputs, (weight, bias) = self._inputs(depth, slice(None)), self.projections[depth]
        _, heads, _, width = weight.shape
        count = inputs.shape[1]
        if num_rows * (width + heads * count) < count * width:
            return Folded(inputs, weight, bias)
        projected = F.linear(inputs, weight.flatten(0, 2), bias.flatten())
        return Projected(*projected.unflatten(-1, (2, heads, -1)).permute(2, 0, 3, 1, 4))


class Packer:
    """Packs and unpacks the KV caches of a tower with read-only attention."""

    def __init__(self, tower: PromptedTower, bits: int, keep_patches: float) -> None:
        self.tower, self.backbone, self.bits = tower, tower.backbone, bits
        stem, depth = self.backbone.stem, len(tower.readers)
        self.count = max(1, round(keep_patches * (len(stem.positions) - len(stem.prefix))))
        self.layout = f"states-from{tower.prompted_blocks.start}-{self.count}x{bits}"
        """The name of the file. Any model on the same backbone and blocks can read it."""
        summary = tower.summarize(stem.positions[None]).shape[1:]
        fields = [
            ("rows", "<f4", tuple(stem.prefix.shape)),
            ("summary", "<f4", tuple(summary)),
            ("means", "<f2", (depth, stem.width)),
            ("steps", "<f2", (depth, self.count)),
            ("codes", "i1", (depth, self.count, stem.width * bits // 8)),
        ]
        self.record = np.dtype(fields, align=True)

    @cached_property
    def rotation(self) -> Tensor:
        """A fixed random rotation, which stored indexes depend on. NumPy never changes this generator, and fixing the
        signs makes the QR factorisation unique."""
        width = self.backbone.stem.width
        q, r = torch.linalg.qr(torch.from_numpy(np.random.RandomState(0).standard_normal((width, width))))
        return (q * r.diagonal().sign()).to(self.backbone.device, torch.float32)

    @cached_property
    def projections(self) -> list[tuple[Tensor, Tensor]]:
        layers = (reader.key_value_weights() for reader in self.tower.readers)
        return [((weight.float() @ self.rotation).to(weight.dtype), bias) for weight, bias in layers]

    def pack(self, pixels: Tensor) -> tuple[np.ndarray, Tensor]:
        """A record for each image, and its first-stage features."""
        cache, features = self.tower.encode_and_embed(pixels, self._most_attended)
        inputs = cache.keys_values.float() @ self.rotation  # [I, L, N, W]
        means = inputs.mean(2).half()
        inputs -= means[:, :, None]
        steps = (inputs.square().mean(-1).sqrt() * STEPS[self.bits]).clamp(min=1e-6).half()
        largest = 2 ** (self.bits - 1)
        codes = (
            (inputs / steps[..., None] - OFFSETS.get(self.bits, 0)).round().clamp(-largest, largest - 1).to(torch.int8)
        )
        if self.bits < 8:
            parts = enumerate(codes.chunk(8 // self.bits, -1))
            codes = reduce(operator.or_, ((part & 2**self.bits - 1) << number * self.bits for number, part in parts))
        records = np.zeros(len(pixels), self.record)
        fields = cache.rows.float(), cache.summary.float(), means, steps, codes
        for name, part in zip(PackedCache._fields, fields, strict=False):
            records[name] = part.cpu().numpy()
        return records, features

    def _most_attended(self, block: Reader, x: Tensor, keys_values: Tensor) -> Tensor:
        """[I, N, W]: the inputs of the patches that some head attends most, from the class token or the mean token."""
        normed, prefix = block.norm(x), len(self.backbone.stem.prefix)
        asking = block.queries(normed[:, :1] if prefix else normed.mean(1, keepdim=True))
        attention = (asking @ keys_values[:, 0, :, prefix:].mT).float().softmax(-1).amax((1, 2))
        return normed[:, prefix:].take_along_dim(attention.topk(self.count).indices[..., None], 1)

    def unpack(self, records: np.ndarray) -> PackedCache:
        device, dtype = self.backbone.device, self.backbone.dtype
        rows, summary, means, steps, codes = (
            torch.from_numpy(records[name]).to(device) for name in PackedCache._fields[:-1]
        )
        return PackedCache(rows.to(dtype), summary, means.to(dtype), steps.to(dtype), codes, self.projections)
