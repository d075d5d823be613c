"""What every backbone offers, whichever library its weights came from."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from elip.backbones.activations import Activation
from elip.backbones.encoders import Stem
from elip.backbones.heads import Head
from elip.backbones.identity import hash_adapters
from elip.backbones.images import Preprocessing
from elip.backbones.layers import Block
from elip.errors import ElipError, NonFiniteError
from elip.runtime.devices import all_finite, send, total
from elip.storage.cache import Cache
from elip.text import normalize_text

TEXTS_SORTED_TOGETHER = 16_384
PASSES_OF_TOKENS_PER_BATCH = 25
"""A query brings few new tokens, so they are embedded in passes of this fraction of a batch."""
CHARACTERS_READ = 4096
"""Texts are cut here, far beyond any context, since a tokenizer takes seconds and gigabytes for a very long one."""
NO_TOKEN = -1
SCORES_PER_BATCH = 1 << 22
"""First-stage scores that are computed at a time."""
OVERFLOW_REMEDY = "Its values are too large for that type. Pass --precision fp32, or bf16 on a GPU since Ampere."


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """A backbone's identity, stored with everything that was computed from it."""

    name: str
    activation: Activation
    preprocessing: Preprocessing
    fingerprint: str
    """A hash of a sample of the weights, which tells when the name has come to mean another model."""
    # These two are None in what was stored without them. Stored names hash the repr, which therefore leaves them out.
    weights: str | None = field(default=None, repr=False)
    """A hash of every weight, which also tells a fine-tuned copy from the original."""
    tokenizer: str | None = field(default=None, repr=False)
    revision: str | None = field(default=None, repr=False, compare=False)
    """The hub commit that it was loaded from. It locates the backbone and is not part of its identity."""

    @property
    def pinned_name(self) -> str:
        """The name that loads the same hub commit again."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def get_identity(self) -> tuple[object, ...]:
        """Returns the values of all fields except `revision`, for use in a cache key."""
        return self.name, self.activation, astuple(self.preprocessing), self.fingerprint, self.weights, self.tokenizer

    def differences(self, other: BackboneSpec) -> list[str]:
        """The fields that show `other` to be another backbone. Its name may differ."""
        names = "fingerprint", "activation", "preprocessing", "weights", "tokenizer"
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in names)
        return [name for name, ours, theirs in pairs if ours and theirs and ours != theirs]


class Queries(NamedTuple):
    embeddings: Tensor
    """[T, D], the first stage's unit vectors."""
    features: Tensor
    """[T, D], the mapper's input."""
    tokens: Tensor
    """[T, length], token ids on the CPU. Markers and padding are NO_TOKEN, except for a head that reads the text."""
    in_step: tuple[Tensor, int] | None = None
    """In training: these queries' numbers among those of all processes, and how many there are."""

    def select(self, index: Tensor | slice) -> Queries:
        on_device = index if isinstance(index, slice) else send(index, self.embeddings.device)
        return Queries(self.embeddings[on_device], self.features[on_device], self.tokens[index])

    def dropout(self, x: Tensor, probability: float) -> Tensor:
        """Dropout on [T, ...] in training. A query gets the same mask in whichever process it is."""
        if self.in_step is None or not probability:
            return x
        numbers, count = self.in_step
        return x * F.dropout(x.new_ones(count, *x.shape[1:]), probability)[send(numbers, x.device)]


def unsupported(name: str, reason: str) -> ElipError:
    return ElipError(
        f"The backbone '{name}' is not supported: {reason}. "
        "Use a fixed-resolution ViT of the CLIP, SigLIP, SigLIP 2 or BLIP-2 family."
    )


class Backbone(nn.Module):
    """A frozen model's parts. An adapter builds one from the library's fp32 model."""

    vectors_per_image = 1
    match_head: Tensor | None = None
    """[2, features] in fp32: the (no match, match) classifier, where a pair's score is not a cosine."""

    def __init__(
        self,
        *,
        name: str,
        stem: Stem,
        blocks: Iterable[Block],
        head: Head,
        tokenize: Callable[[list[str]], Tensor],
        text: nn.Module,
        embedding_size: int,
        logit_scale: float,
    ) -> None:
        """`text` maps token ids to embeddings, and has `lengths`, as `TextEncoder` does."""
        super().__init__()
        self.blocks = list(blocks)
        self._registered_blocks = nn.ModuleList(self.blocks)
        self.stem = stem
        self.head = head
        self._tokenize, self._tokenizing = tokenize, threading.Lock()
        self.text = text
        self.known_tokens: dict[int, int] = {}
        """The tokens that were embedded as texts of their own, with their rows in a table on the device."""
        self._token_table, self._adding_tokens = torch.empty(0, embedding_size, dtype=torch.float16), threading.Lock()
        self._unchecked: list[Tensor] | None = None
        self.embedding_size = embedding_size
        self.logit_scale = logit_scale
        sample = [stem.positions, self.blocks[-1].output.weight, next(text.parameters()).flatten()[:4096]]
        digest = hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in sample))
        self.spec = BackboneSpec(
            name=name,
            activation=self.blocks[0].feed_forward.activation,
            preprocessing=stem.preprocessing,
            fingerprint=digest.hexdigest()[:16],
        )

    @cached_property
    def digest(self) -> str:
        """A hash of every weight in the precision in use, which names the feature cache.

        It takes a second for each 1.5 GB, so it is itself cached, under the hash of the library's weights.
        """
        form = repr((self.spec.activation, self.dtype, self.device.type)).encode()
        known, keys = Cache("digests"), [f"{self.spec.weights} {hash_adapters()} ".encode() + form]
        if self.spec.weights and (found := dict(known.get(keys))):
            return found[0].hex()
        digest = hashlib.sha256(form)
        for parameter in self.parameters():
            digest.update(parameter.detach().flatten().view(torch.uint8).cpu().numpy().data)
        known.put([(keys[0], digest.digest())])
        return digest.hexdigest()

    @property
    def device(self) -> torch.device:
        return self.stem.positions.device

    @property
    def dtype(self) -> torch.dtype:
        return self.stem.positions.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def pair_logit_scale(self) -> float:
        """Turns a pair's score into a logit. The authors cap a cosine's at 100, and a match score is one already."""
        return min(self.logit_scale, 100.0) if self.match_head is None else 1.0

    @property
    def tokens_per_batch(self) -> int:
        """A batch large enough to keep the device busy. A CPU is fastest while the activations fit its cache."""
        return 1600 if self.device.type == "cpu" else 16_384

    @property
    def images_per_batch(self) -> int:
        return max(1, self.tokens_per_batch // len(self.stem.positions))

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        self.to(device, dtype)

    def check_finite(self, *outputs: Tensor) -> None:
        """Whatever the frozen model computes passes here before anything stores or ranks it."""
        if self._unchecked is not None:
            self._unchecked.append(total(*outputs))
        elif not all_finite(*outputs):
            raise self.not_finite()

    def not_finite(self) -> NonFiniteError:
        remedy = "Use another copy of its weights." if self.dtype != torch.float16 else OVERFLOW_REMEDY
        return NonFiniteError(f"'{self.spec.name}' gave features that are not finite in {self.dtype_name}. {remedy}")

    @contextmanager
    def checking_later(self) -> Iterator[list[Tensor]]:
        """Each check waits for the device. In this block they only collect sums, which the caller must check."""
        self._unchecked = []
        try:
            yield self._unchecked
        finally:
            self._unchecked = None

    def run_block(self, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """One ordinary image block. The last computes only the rows that the head reads."""
        class_only = self.head.reads_class_token_only and index == len(self.blocks) - 1
        return self.blocks[index](x, x.new_zeros(len(x), dtype=torch.long) if class_only else None)

    def tokens_after(self, num_blocks: int, pixels: Tensor) -> Tensor:
        """uint8 [I, size, size, 3] -> [I, tokens, W]"""
        x = self.stem(pixels)
        for index in range(num_blocks):
            x, _ = self.run_block(index, x)
        return x

    @torch.no_grad()
    def encode_images(self, pixels: Tensor) -> Tensor:
        """uint8 [I, size, size, 3] -> first-stage features [I, vectors, D]"""
        features = self.head.embed(self.tokens_after(len(self.blocks), pixels))
        self.check_finite(features)
        return features

    def tokenize(self, texts: list[str]) -> Tensor:
        """Token ids [T, context length]. Every caption and query is normalized here, since some tokenizers do not."""
        texts = [normalize_text(text)[:CHARACTERS_READ] for text in texts]
        with self._tokenizing:  # a fast tokenizer sets its padding on each call, which two threads cannot share
            return self._tokenize(texts)

    def cuts_short(self, texts: list[str]) -> Tensor:
        """Marks the texts that fill the context: one more word leaves their tokens as they were."""
        return (self.tokenize(texts) == self.tokenize([f"{text} x" for text in texts])).all(1)

    def encode_text(self, texts: Sequence[str], advance: Callable[[int], object] = int) -> Tensor:
        """Unit vectors [T, D] in fp32, on the CPU. `advance` hears the size of each batch, for a progress bar."""
        blocks = batched(texts, TEXTS_SORTED_TOGETHER)
        embedded = [self.encode_tokens(self.tokenize(list(block)), advance) for block in blocks]
        return torch.cat([torch.empty(0, self.embedding_size), *embedded])

    def encode_tokens(self, tokens: Tensor, advance: Callable[[int], object] = int) -> Tensor:
        # Texts of like length share a batch, so little padding is computed.
        lengths, order = self.get_token_counts(tokens).sort(descending=True, stable=True)
        done, parts = 0, [torch.empty(0, self.embedding_size, device=self.device)]
        while done < len(order):
            batch = order[done : done + max(1, self.tokens_per_batch // int(lengths[done]))]
            parts.append(self._embed_text(tokens[batch]))
            done += len(batch)
            advance(len(batch))
        self.check_finite(*parts)
        return torch.cat(parts).cpu()[order.argsort()]

    @torch.no_grad()
    def _embed_text(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.text(tokens).float(), dim=-1)

    def queries(self, texts: Sequence[str], embeddings: Tensor) -> Queries:
        """Everything the re-ranker needs of `texts`, given their `encode_text` embeddings."""
        return self.queries_of(self.query_tokens(texts), embeddings)

    def queries_of(self, tokens: Tensor, embeddings: Tensor) -> Queries:
        embeddings = send(embeddings, self.device).float()
        return Queries(embeddings, embeddings, tokens)

    def query_tokens(self, texts: Sequence[str]) -> Tensor:
        """`Queries.tokens` of these texts. It does not use the device, so any thread may call it."""
        tokens = self.tokenize(["", *texts])
        is_word = ~torch.isin(tokens[1:], tokens[0])
        length = int(is_word.any(0).cumsum(0).argmax()) + 1
        return tokens[1:].where(is_word, NO_TOKEN)[:, :length]

    def embed_single_tokens(self, tokens: list[int]) -> Tensor:
        """Unit vectors [U, D] in fp32: the embedding of each token as a text of its own. Each is computed once."""
        with self._adding_tokens:
            if new := [token for token in dict.fromkeys(tokens) if token not in self.known_tokens]:
                self._add_tokens(new)
            rows = torch.tensor([self.known_tokens[token] for token in tokens], dtype=torch.long)
            return self._token_table.to(self.device).index_select(0, send(rows, self.device)).float()

    def _add_tokens(self, new: list[int]) -> None:
        blank, one_word = self.tokenize(["", "a"])
        place = int((blank != one_word).int().argmax())
        alone = torch.cat([one_word[: place + 1], blank[place:-1]])[None]
        # Every pass has one shape, so that a token's last bits do not depend on the tokens that came with it.
        size = max(1, self.tokens_per_batch // PASSES_OF_TOKENS_PER_BATCH // int(self.get_token_counts(alone)))
        start, end = len(self.known_tokens), len(self.known_tokens) + len(new)
        if end > len(self._token_table):  # growing by half keeps the copying in proportion to the table
            self._token_table = F.pad(
                self._token_table.to(self.device), (0, 0, 0, end + end // 2 - len(self._token_table))
            )
        for first, batch in zip(range(start, end, size), torch.tensor(new).split(size), strict=True):
            texts = alone.repeat(size, 1)
            texts[: len(batch), place] = batch
            self._token_table[first : first + len(batch)] = self._embed_text(texts)[: len(batch)]
        self.check_finite(self._token_table[start:end])
        self.known_tokens.update(zip(new, range(start, end), strict=True))

    def get_token_counts(self, tokens: Tensor) -> Tensor:
        """[T]: how many leading token ids of each text affect its embedding."""
        return self.text.lengths(tokens)  # type: ignore[operator]


def first_stage_scores(texts: Tensor, images: Tensor) -> Tensor:
    """[T, D] and [I, vectors, D] -> [T, I]: the best cosine over an image's vectors."""
    return (texts @ images.flatten(0, 1).T).unflatten(1, images.shape[:2]).amax(-1)
