"""Hashes that tell one backbone from any other, whatever it is called."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

PROBE = "Two DOGS, a child's red ball & 1984 trees - running (quickly)!"


def hash_weights(model: nn.Module) -> str:
    """A hash of the library's own weights. Neither their names, nor their order, nor our adapters affect it."""
    tensors = (parameter.detach().flatten().view(torch.uint8).numpy() for parameter in model.parameters())
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(map(xxhash.xxh3_64_digest, tensors))))


@cache
def hash_adapters() -> str:
    """A hash of the code that turns a library's weights into ours."""
    code = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return xxhash.xxh3_64_hexdigest(b"".join([*code, torch.__version__.encode()]))


def unwrap_tokenizer(tokenizer: Any) -> Any:
    """Returns the transformers tokenizer inside open_clip's `HFTokenizer`, or else `tokenizer` itself."""
    return getattr(tokenizer, "tokenizer", tokenizer)


def get_vocabulary(tokenizer: Any) -> dict[str, int]:
    tokenizer = unwrap_tokenizer(tokenizer)
    return tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else tokenizer.encoder


def hash_tokenizer(tokenizer: Any, tokenize: Callable[[list[str]], Tensor]) -> str:
    """A hash of its vocabulary, and of its tokens for one sentence, which show how it cleans and marks a text."""
    vocabulary = get_vocabulary(tokenizer)
    words = "\0".join(sorted(vocabulary, key=vocabulary.__getitem__))
    return xxhash.xxh3_64_hexdigest(words.encode(errors="replace") + tokenize([PROBE]).long().numpy().tobytes())
