"""The parts around the blocks that every family shares: the image stem and the text encoder."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from elip.backbones.images import Preprocessing
from elip.backbones.layers import Affine, Block, Linear, Weights, frozen, plain_norm
from elip.runtime.devices import send


class Stem(nn.Module):
    """Pixels to the tokens that enter the first block."""

    def __init__(
        self,
        *,
        preprocessing: Preprocessing,
        convolution: Affine,
        positions: Tensor,
        class_token: Tensor | None = None,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.width, _, self.patch_size, _ = convolution.weight.shape
        self.patches = Linear(Weights(convolution.weight.permute(0, 2, 3, 1).flatten(1), convolution.bias))
        self.positions = frozen(positions.reshape(-1, self.width))
        self.prefix = frozen(torch.empty(0, self.width) if class_token is None else class_token.reshape(1, -1))
        self.norm = plain_norm(norm or nn.Identity())

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, size, size, 3] -> [B, N, W]"""
        pixels, side, preprocessing = send(pixels, self.positions.device), self.patch_size, self.preprocessing
        mean, std = send(255 * torch.tensor([preprocessing.mean, preprocessing.std]), pixels.device)
        # [B, rows, columns, side, side, 3]; like the convolution, this drops a remainder at the edges.
        patches = pixels.unfold(1, side, side).unfold(2, side, side).permute(0, 1, 2, 4, 5, 3).contiguous()
        # One constant per value of a patch keeps the inner loop long enough to vectorise.
        values = patches.flatten(3).flatten(1, 2).float().sub_(mean.repeat(side**2)).div_(std.repeat(side**2))
        tokens = self.patches(values.to(self.positions.dtype))
        return self.norm(torch.cat([self.prefix.expand(len(tokens), -1, -1), tokens], 1).add_(self.positions))


class TextEncoder(nn.Module):
    """A transformer that is read at one token.

    With `end_token` it is CLIP's: causal, and read at the first such token, so what follows is never
    computed. Without, it is SigLIP's: it sees the padding and is read at the last position.
    """

    def __init__(
        self,
        *,
        embedding: nn.Embedding,
        positions: Tensor,
        blocks: Iterable[Block],
        norm: nn.Module,
        projection: Affine,
        end_token: int | None,
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.positions = frozen(positions)
        self.blocks = nn.ModuleList(blocks)
        self.norm = plain_norm(norm)
        self.projection = Linear(projection)
        self.end_token = end_token

    def lengths(self, tokens: Tensor) -> Tensor:
        """How many of each text's tokens [B, context] affect its embedding."""
        if self.end_token is None:
            return torch.full((len(tokens),), tokens.shape[1])
        return (tokens == self.end_token).int().argmax(1) + 1

    def forward(self, tokens: Tensor) -> Tensor:
        """Token ids [B, context] on the CPU -> [B, D]"""
        lengths = self.lengths(tokens)
        length, device = int(lengths.max()), self.positions.device
        x = self.embedding(send(tokens[:, :length], device)) + self.positions[:length]
        read = send(lengths - 1, device)
        causal = None if self.end_token is None else x.new_ones(length, length, dtype=torch.bool).tril()
        *body, last = self.blocks
        for block in body:
            x, _ = block(x, visible=causal)
        x, _ = last(x, read, None if causal is None else causal[read, None, None])
        return self.projection(self.norm(x[:, 0]))
