"""A faster way to call CLIP's tokenizer."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

WORDS_REMEMBERED = 100_000


def clip_tokenize(tokenizer: Any) -> Callable[[list[str]], Tensor]:
    """The same tokens as open_clip's `SimpleTokenizer`, many times faster.

    No token spans a space, so each word of a plain text is looked up once.
    """
    encode_word = lru_cache(WORDS_REMEMBERED)(tokenizer.encode)

    def tokenize(texts: list[str]) -> Tensor:
        rows = np.zeros((len(texts), tokenizer.context_length), np.int64)
        for row, text in zip(rows, texts, strict=True):
            is_plain = text.isascii() and text.isprintable() and "&" not in text  # an & may start an HTML entity
            tokens = [*encode_word(word) for word in text.split()] if is_plain else tokenizer.encode(text)
            tokens = [tokenizer.sot_token_id, *tokens[: len(row) - 2], tokenizer.eot_token_id]
            row[: len(tokens)] = tokens
        return torch.from_numpy(rows)

    return tokenize
