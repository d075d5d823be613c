"""BLIP-2's Q-Former, which is both its text encoder and the head of its image tower."""

import re
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from elip.backbones.base import Backbone, Queries
from elip.backbones.encoders import Stem
from elip.backbones.heads import Head
from elip.backbones.layers import Block
from elip.runtime.devices import send

MAX_WORDS = 35
"""Tokens kept of a text, as in LAVIS's retrieval evaluation."""
DROPPED_MARKS = re.compile(r'[!"#()*.:;~]')
"""LAVIS removes these from every caption, so BLIP-2 has never seen them."""
TEMPERATURE = 0.07
"""LAVIS's initial first-stage temperature. transformers' checkpoints do not keep the learned one."""


class QFormerText(nn.Module):
    """The Q-Former without an image."""

    def __init__(self, model: Any, pad_token: int) -> None:
        super().__init__()
        self.embeddings = model.embeddings
        self.qformer = model.qformer
        self.projection = model.text_projection
        self.learned_queries = nn.Buffer(model.query_tokens[0].detach(), persistent=False)
        self.pad_token = pad_token

    def lengths(self, tokens: Tensor) -> Tensor:
        return (tokens != self.pad_token).sum(1)

    def forward(self, tokens: Tensor) -> Tensor:
        """The first stage's text embedding [B, D], read at the text's class token."""
        tokens = tokens[:, : int(self.lengths(tokens).max())].to(self.projection.weight.device)
        text_tokens = self.embeddings(input_ids=tokens)
        output = self.qformer(query_embeds=text_tokens, query_length=0, attention_mask=tokens != self.pad_token)
        return self.projection(output.last_hidden_state[:, 0])

    def after_queries(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The learned queries followed by the text [B, queries + length, C], and which are not padding."""
        queries = self.learned_queries.expand(len(tokens), -1, -1)
        present = F.pad(tokens != self.pad_token, (queries.shape[1], 0), value=True)
        return self.embeddings(input_ids=tokens, query_embeds=queries), present

    def mapper_input(self, tokens: Tensor) -> Tensor:
        """ELIP-B's text feature [B, D]: the first learned query, after a pass that skips cross-attention.

        The library's forward insists on an image wherever there are queries, so its sub-layers are called.
        """
        x, present = self.after_queries(tokens)
        x = self.qformer.layernorm(x)
        mask = torch.zeros_like(present, dtype=x.dtype).masked_fill(~present, -torch.inf)[:, None, None]
        count = len(self.learned_queries)
        for layer in self.qformer.encoder.layer:
            x = layer.attention(hidden_states=x, attention_mask=mask)
            x = torch.cat([layer.feed_forward_chunk_query(x[:, :count]), layer.feed_forward_chunk(x[:, count:])], 1)
        return F.normalize(self.projection(x[:, 0]).float(), dim=-1)


class QFormerHead(Head):
    supports_readonly = False  # it never sees the prompts, so they must act through the patches
    prompt_depth = Fraction(2, 3)

    def __init__(self, model: Any, text: QFormerText) -> None:
        super().__init__()
        self.norm = model.vision_model.post_layernorm
        self.projection = model.vision_projection
        self.text = text

    def embed(self, tokens: Tensor) -> Tensor:
        queries = self.text.learned_queries.expand(len(tokens), -1, -1)
        output = self.text.qformer(query_embeds=queries, encoder_hidden_states=self.norm(tokens).to(queries.dtype))
        return F.normalize(self.projection(output.last_hidden_state).float(), dim=-1)

    def forward(self, tokens: Tensor, num_prompts: int, summary: Tensor | None, text_tokens: Tensor) -> Tensor:
        """The mean query output, then a 1 for the match head's bias: the head is linear, so it can come last."""
        x, present = self.text.after_queries(send(text_tokens, tokens.device))
        count = len(self.text.learned_queries)
        image = self.norm(tokens[:, : tokens.shape[1] - num_prompts]).to(x.dtype)
        output = self.text.qformer(
            query_embeds=x, query_length=count, attention_mask=present, encoder_hidden_states=image
        )
        return F.pad(output.last_hidden_state[:, :count].float().mean(1), (0, 1), value=1.0)


class Blip2Backbone(Backbone):
    text: QFormerText
    head: QFormerHead

    def __init__(
        self,
        *,
        name: str,
        stem: Stem,
        blocks: Iterable[Block],
        model: Any,
        tokenize: Callable[[list[str]], Tensor],
        pad_token: int,
    ) -> None:
        text = QFormerText(model, pad_token)
        super().__init__(
            name=name,
            stem=stem,
            blocks=blocks,
            head=QFormerHead(model, text),
            tokenize=lambda texts: tokenize([DROPPED_MARKS.sub(" ", text) for text in texts]),
            text=text,
            embedding_size=model.text_projection.out_features,
            logit_scale=1 / TEMPERATURE,
        )
        self.vectors_per_image = len(text.learned_queries)
        self.match_head = torch.cat([model.itm_head.weight, model.itm_head.bias[:, None]], 1).detach()

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        """The Q-Former overflows in fp16, so there only the image tower is narrowed, as transformers does it."""
        for part in (self.stem, *self.blocks, self.head.norm) if dtype == torch.float16 else (self,):
            part.to(dtype)
        self.to(device)

    def query_tokens(self, texts: Sequence[str]) -> Tensor:
        tokens = self.tokenize(list(texts))
        return tokens[:, : int(self.text.lengths(tokens).max())]

    @torch.no_grad()
    def queries_of(self, tokens: Tensor, embeddings: Tensor) -> Queries:
        batch_size = self.tokens_per_batch // (len(self.text.learned_queries) + tokens.shape[1])
        features = torch.cat([self.text.mapper_input(batch) for batch in send(tokens, self.device).split(batch_size)])
        return Queries(send(embeddings, self.device).float(), features, tokens)
