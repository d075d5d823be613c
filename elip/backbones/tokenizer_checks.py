"""Rejects a tokenizer that is missing, incomplete or made for another model.

transformers raises no error for missing tokenizer files. It builds a vocabulary of special tokens instead, under which
all texts have the same embedding.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from elip.backbones.base import Backbone
from elip.backbones.identity import get_vocabulary, unwrap_tokenizer
from elip.errors import ElipError, first_line

PROBE_COUNT = 64
_WORD_TOKEN = re.compile(r"[▁Ġ]?([a-z]{3,})(?:</w>)?")
"""A token of at least three letters, with the word boundary marker of SentencePiece, byte-level BPE or CLIP."""


def make_tokenizer_error(name: str, reason: str) -> ElipError:
    return ElipError(
        f"The tokenizer of the backbone '{name}' is missing or unusable: {reason}. Restore its files "
        "(tokenizer.json and tokenizer_config.json), or for a hub model run `elip download` with that name."
    )


@contextmanager
def translate_tokenizer_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # for a corrupt file, `tokenizers` raises the base class
        raise make_tokenizer_error(name, first_line(error).rstrip(".")) from error


def check_tokenizer(backbone: Backbone, tokenizer: Any) -> None:
    """Raises ElipError unless `tokenizer`, which is the library's, fits the text encoder of `backbone`."""
    with translate_tokenizer_errors(backbone.spec.name):
        defect = _find_defect(backbone, tokenizer)
    if defect:
        raise make_tokenizer_error(backbone.spec.name, defect)


def _find_defect(backbone: Backbone, tokenizer: Any) -> str | None:
    vocabulary, tokenizer = get_vocabulary(tokenizer), unwrap_tokenizer(tokenizer)
    added_ids = {*tokenizer.all_special_ids, *getattr(tokenizer, "added_tokens_decoder", ())}
    regular_tokens = {token: token_id for token, token_id in vocabulary.items() if token_id not in added_ids}
    if len(regular_tokens) < 2:
        return "its vocabulary has only special tokens"
    embedding = next(module for module in backbone.text.modules() if isinstance(module, nn.Embedding))
    # An embedding table may be padded, and may lack added tokens such as BLIP-2's <image>.
    if len(vocabulary) < embedding.num_embeddings / 2 or max(regular_tokens.values()) >= embedding.num_embeddings:
        return f"it has {len(vocabulary):,} tokens, and the model has {embedding.num_embeddings:,} token embeddings"

    # The probes come from the vocabulary, so that the checks hold for any language.
    words = {match[1] for token in regular_tokens if (match := _WORD_TOKEN.fullmatch(token))}
    probes = sorted(words or {token.lower() for token in regular_tokens})
    probes = probes[:: max(1, len(probes) // PROBE_COUNT)]
    tokens = backbone.tokenize(probes)
    if len(tokens.unique(dim=0)) <= len(probes) / 2:
        return "it gives different words the same token ids"
    special_ids = backbone.tokenize([""])
    token_counts = (~torch.isin(tokens, special_ids)).sum(1)
    if words and (token_counts >= torch.tensor([len(probe) for probe in probes])).float().mean() > 0.5:
        return "it splits the words of its own vocabulary into characters, so its BPE merges are missing"
    sentence_tokens = backbone.tokenize([" ".join(probes)])
    ignored_tokens = sentence_tokens[0, int(backbone.get_token_counts(sentence_tokens)) :]
    if not torch.isin(ignored_tokens, special_ids).all():
        return "it does not append the end-of-text token at which the model pools"
    return None
