"""Heads turn the last block's tokens into the vector that is scored.

Shapes: B images or pairs, N tokens, W width, H heads, d = W / H, D embedding size.
"""

from fractions import Fraction

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from elip.backbones.attention import fold_keys
from elip.backbones.layers import Affine, FeedForward, Linear, frozen, plain_norm


class Head(nn.Module):
    reads_class_token_only = False
    """If so, the last block computes that one row."""
    supports_readonly = True
    prompt_depth = Fraction(5, 6)
    """How far up the tower the prompts enter by default."""
    prompt_scale = 1.0
    """The default factor on the mapper's output."""

    def embed(self, tokens: Tensor) -> Tensor:
        """First-stage features of unprompted tokens [B, N, W]: unit vectors [B, vectors, D] in fp32."""
        raise NotImplementedError

    def summarize(self, patches: Tensor) -> Tensor:
        """What the head needs of the patches [B, N, W], when pairs carry only their own rows."""
        return torch.empty(len(patches), 0, device=patches.device)

    def attention(self, tokens: Tensor) -> Tensor | None:
        """The weight [B, N] that the head gives each token, if it pools them itself."""
        return None

    def forward(self, tokens: Tensor, num_prompts: int, summary: Tensor | None, text_tokens: Tensor) -> Tensor:
        """Pair features [B, D] in fp32. `tokens` end with the prompts; `text_tokens` are the query's token ids."""
        raise NotImplementedError


class ClassTokenHead(Head):
    """CLIP: the class token, normalised and projected."""

    reads_class_token_only = True

    def __init__(self, norm: nn.Module, projection: Affine) -> None:
        super().__init__()
        self.norm = plain_norm(norm)
        self.projection = Linear(projection)

    def embed(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.projection(self.norm(tokens[:, :1])).float(), dim=-1)

    def forward(self, tokens: Tensor, num_prompts: int, summary: Tensor | None, text_tokens: Tensor) -> Tensor:
        return self.embed(tokens)[:, 0]


class AttentionPoolHead(Head):
    """SigLIP: one learned query attends to every token, prompts included."""

    prompt_scale = 10.0  # chosen on validation images

    def __init__(
        self,
        *,
        norm: nn.Module,
        pool_query: Tensor,
        query: Affine,
        key: Affine,
        value: Affine,
        output: Affine,
        feed_forward: FeedForward,
        num_heads: int,
    ) -> None:
        super().__init__()
        pool_query = F.linear(pool_query.flatten(), query.weight, query.bias).view(1, num_heads, 1, -1)  # [1, H, 1, d]
        # The query is constant, so it folds into the key projection. The key's bias cancels in the softmax.
        logits = fold_keys(pool_query, key.weight.unflatten(0, (num_heads, -1)))[0, :, 0]
        self.logits = frozen(logits * pool_query.shape[3] ** -0.5)  # [H, W]
        # For prompts that change the query. As buffers, they are no part of the hash that names the feature cache.
        self.query = nn.Buffer(pool_query.detach() * pool_query.shape[3] ** -0.5, persistent=False)
        self.key_weight = nn.Buffer(key.weight.detach(), persistent=False)
        self.num_heads = num_heads
        self.norm = plain_norm(norm)
        self.value = Linear(value)
        self.output = Linear(output)
        self.feed_forward = feed_forward

    def _logits_and_values(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N, H, 1] and [B, N, H, d], in fp32"""
        normed = self.norm(tokens)
        logits = F.linear(normed.float(), self.logits.float())
        return logits[..., None], self.value(normed).float().unflatten(-1, (len(self.logits), -1))

    def summarize(self, patches: Tensor) -> Tensor:
        """All patches as one token [B, H, 1 + d]: their log-sum-exp as its logit, and their pooled value."""
        logits, values = self._logits_and_values(patches)
        return torch.cat([logits.logsumexp(1), (logits.softmax(1) * values).sum(1)], -1)

    def attention(self, tokens: Tensor) -> Tensor:
        return F.linear(self.norm(tokens).float(), self.logits.float()).softmax(1).mean(2)

    def _pool(self, tokens: Tensor, summary: Tensor | None) -> Tensor:
        logits, values = self._logits_and_values(tokens)
        if summary is not None:
            logits = torch.cat([logits, summary[:, None, :, :1]], 1)
            values = torch.cat([values, summary[:, None, :, 1:]], 1)
        return self.finish((logits.softmax(1) * values).sum(1).flatten(1).to(tokens.dtype))

    def finish(self, gathered: Tensor, shift: Tensor | float = 0.0) -> Tensor:
        """Unit vectors [B, D] from what attention gathered [B, W]. `shift` is added before the MLP."""
        return F.normalize(self.feed_forward(self.output(gathered) + shift).float(), dim=-1)

    def queries(self, normed: Tensor) -> Tensor:
        """[B, H, 1, d], whatever the tokens are."""
        return self.query.expand(len(normed), -1, -1, -1)

    def key_value_weights(self) -> tuple[Tensor, Tensor]:
        """As a block's. The key's bias cancels in the softmax, and is left out."""
        assert self.value.bias is not None
        weight, bias = torch.stack([self.key_weight, self.value.weight]), F.pad(self.value.bias[None], (0, 0, 1, 0))
        return weight.unflatten(1, (self.num_heads, -1)), bias.unflatten(1, (self.num_heads, -1))

    def keys_values(self, normed: Tensor) -> Tensor:
        """[B, N, W] -> [B, 2, H, N, d]"""
        both = torch.stack([F.linear(normed, self.key_weight), self.value(normed)], 1)
        return both.unflatten(-1, (self.num_heads, -1)).transpose(2, 3)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._pool(tokens, None)[:, None]

    def forward(self, tokens: Tensor, num_prompts: int, summary: Tensor | None, text_tokens: Tensor) -> Tensor:
        return self._pool(tokens, summary)
