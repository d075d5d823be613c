"""What every score offers to training, evaluation and search.

Shapes: T queries, I images, P pairs, D embedding size. An image has one vector, or 32 with BLIP-2.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from elip.backbones import Backbone, Queries
from elip.model.tower import KVCache, PromptedTower
from elip.recipes import ModelSettings, TrainSettings
from elip.runtime.devices import send


class Context(NamedTuple):
    """What a score is built from."""

    tower: PromptedTower
    design: ModelSettings
    settings: Any
    """An instance of the score's own `Settings`."""
    earlier: Mapping[str, Score]
    """The scores that come before it in the model, and are fitted before it."""


class Objective(NamedTuple):
    """How a score is trained by the optimizer's steps."""

    loss: nn.Module
    """Called as an `elip.losses.Loss` is."""
    num_negatives: int | None = None
    """Scored for each caption, the hardest first. None takes all of its group."""
    max_captions: int | None = None
    """Of each group. None takes all."""


class Pairs:
    """The pairs to score, as places among some queries and some images."""

    def __init__(self, queries: Tensor, images: Tensor, device: torch.device) -> None:
        self.on_host, self.device = (queries, images), device

    def __len__(self) -> int:
        return len(self.on_host[0])

    @cached_property
    def queries(self) -> Tensor:
        """[P], on the device."""
        return send(self.on_host[0], self.device)

    @cached_property
    def images(self) -> Tensor:
        """[P], on the device."""
        return send(self.on_host[1], self.device)


class TrainingData(Protocol):
    """The training split, for `Score.fit`. Images and captions go by their numbers, and tensors are on the CPU."""

    settings: TrainSettings
    images: np.ndarray

    def positive_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The caption and the image of each."""

    def masks(self, captions: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which pairs [captions, images] are positive, and which may serve as negatives."""

    def draw_rejected(self, captions: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
        """At most `limit` images that a click log showed for some of these queries, and that were no match."""

    def captions_of(self, images: np.ndarray, limit: int | None = None) -> np.ndarray:
        """The distinct captions of the images, or of the first `limit` of each."""

    def texts(self, captions: np.ndarray) -> list[str]: ...

    def text_embeddings(self, captions: np.ndarray) -> Tensor:
        """[captions, D]"""

    def image_features(self, images: np.ndarray) -> Tensor:
        """[images, vectors, D]"""

    def kv_caches(self, images: np.ndarray) -> Iterator[KVCache]:
        """Batch by batch, on the device. Unlike the rest, this runs the backbone."""


class Score(nn.Module):
    """One way to score a pair. A subclass needs a `name` and a `forward`, and overrides what else it needs."""

    name: ClassVar[str]
    needs_kv_cache: ClassVar[bool] = False
    """Whether it reads an image's KV cache. Otherwise it reads the image's first-stage features."""
    needs_readonly_attention: ClassVar[bool] = False
    default_weight: ClassVar[float] = 0.2
    """In the final score, when there are no validation images to fit the weights on."""
    reach: ClassVar[float] = 0.25
    """How well it transfers: the distance beyond the gate's onset at which it keeps half of its weight."""

    @dataclass(frozen=True)
    class Settings:
        """A recipe changes these under `score_settings`, and they are saved with the model."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.tower, self.design, self.settings = context.tower, context.design, context.settings

    @property
    def backbone(self) -> Backbone:
        """A property, so that the frozen weights do not count among the score's own."""
        return self.tower.backbone

    @classmethod
    def first_block(cls, backbone: Backbone) -> int:
        """The earliest block whose keys and values it needs by default."""
        return len(backbone.blocks) - 1

    @classmethod
    def suits(cls, backbone: Backbone) -> bool:
        """Whether a built-in score is among that backbone's defaults."""
        return True

    def describe(self) -> str:
        """A line for the model card."""
        return (self.__doc__ or "").partition("\n")[0]

    def fit(self, data: TrainingData) -> None:
        """Sets whatever needs no optimizer steps. Every process calls this once, before the first step."""

    def objective(self, settings: TrainSettings) -> Objective | None:
        """None if the optimizer's steps do not train this score."""
        return None

    def encode_queries(self, queries: Queries) -> Any:
        """The work that depends on the queries alone. By default their embeddings [T, D]."""
        return queries.embeddings

    def encode_images(self, images: Any) -> Any:
        """The work that depends on the images alone. It gets their features [I, vectors, D], or their KV cache."""
        return images

    def forward(self, queries: Any, images: Any, pairs: Pairs) -> Tensor:
        """Scores [P] in fp32, from what the two methods above returned. There may be no pairs at all."""
        raise NotImplementedError

    def query_maps(self, queries: Queries, pixels: Tensor) -> dict[str, Tensor]:
        """For `elip explain`: maps [rows, columns] of one image's patches for one query, by their titles."""
        return {}

    def word_maps(self, words: list[str], pixels: Tensor) -> list[Tensor]:
        """For `elip explain`: a map for each word of a query, if this score can tell where it finds one."""
        return []
