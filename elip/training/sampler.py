"""What each step trains on. That depends only on the data, the seed and the step, and never on the processes.

A step holds whole groups, and a caption meets only the images of its own group. Each trained score therefore fills a
matrix with a row for each caption of the step, and a column for each place in a group. Every process draws the captions
of all groups, which is cheap, and works out the pairs of its own images alone.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from elip.backbones import first_stage_scores
from elip.data.arrays import in_batches
from elip.data.features import Features, rows_of
from elip.data.prepared import PreparedData
from elip.model.scores import Objective
from elip.recipes import TrainSettings

_ORDER, _PAIRS = range(2)  # separate random streams
MIN_STEPS_PER_EPOCH = 600
"""A step takes more groups only while an epoch keeps this many steps."""
MAX_IMAGES_PER_STEP = 512
IMAGE_VISITS = 50_000
"""Data with fewer images than this gets two or three epochs."""
LEARNING_RATE = 1e-3
STEPS_PER_VALIDATION = 2000
REJECTED_PER_IMAGE = 2
"""A group of a click log is joined by up to this many times its size of images that its queries rejected."""
REJECTED_BONUS = 1000.0


def sized_to(settings: TrainSettings, num_images: int, group_size: int) -> TrainSettings:
    """The settings, with a value that suits that many training images for each that was left open."""
    most = min(num_images // MIN_STEPS_PER_EPOCH, MAX_IMAGES_PER_STEP) // group_size
    groups = 1 if settings.groups_per_step else 2 ** int(math.log2(max(most, 1)))  # so that processes share them evenly
    return replace(
        settings,
        groups_per_step=settings.groups_per_step or groups,
        epochs=settings.epochs or min(math.ceil(IMAGE_VISITS / num_images), 3),
        learning_rate=LEARNING_RATE * groups**0.25 if settings.learning_rate is None else settings.learning_rate,
    )


class Group(NamedTuple):
    images: np.ndarray
    captions: np.ndarray
    rows: dict[str, np.ndarray]
    """For each trained score, the places among `captions` of those that train it."""


class OwnPairs(NamedTuple):
    """One process's part of one score's matrix."""

    captions: np.ndarray
    """The places among the batch's captions of those that have a pair here."""
    rows: np.ndarray
    """Their rows in the matrix."""
    query_of_pair: np.ndarray
    """Places among `captions`."""
    image_of_pair: np.ndarray
    """Places among the batch's images."""
    cells: np.ndarray
    """Each pair's place in the flattened matrix."""
    labels: np.ndarray
    """The whole matrix, with 1 at this process's positives, -1 at its negatives, and 0 elsewhere."""
    first_columns: np.ndarray
    """For each row, the number of images in the groups before its own."""


class Batch(NamedTuple):
    """One process's share of a step."""

    captions: np.ndarray
    images: np.ndarray
    pairs: dict[str, OwnPairs]
    num_step_images: int


class BatchSampler:
    def __init__(
        self,
        data: PreparedData,
        features: Features,
        logit_scale: float,
        objectives: Mapping[str, Objective],
        settings: TrainSettings,
    ) -> None:
        """`settings` are those that `sized_to` returns."""
        self.passes, self.relevance, self.features = data.passes, data.relevance, features
        self.logit_scale, self.objectives, self.settings = logit_scale, objectives, settings
        self.groups_per_step = settings.groups_per_step or 1
        self.images_per_step = self.groups_per_step * data.manifest.settings.group_size
        num_groups = sum(len(self.passes[epoch % len(self.passes)]) for epoch in range(settings.epochs or 1))
        wanted = settings.max_steps or max(math.ceil(num_groups / self.groups_per_step), settings.min_steps)
        self.num_steps = wanted if objectives else 0
        self.repeats_images = self.num_steps > math.ceil(len(self.passes[0]) / self.groups_per_step)
        num_epochs = math.ceil(self.num_steps * self.groups_per_step / len(self.passes[0]))
        # Small data runs many short epochs and overfits early, and large data has one long epoch. Both get more checks.
        usual = max(num_epochs // 2, self.num_steps // STEPS_PER_VALIDATION)
        checks = settings.num_validations or min(max(usual, 2), 10)
        self.validated_steps = {math.ceil(self.num_steps * check / checks) for check in range(1, checks + 1)}
        self.relevance.masks(np.zeros(1, int), np.zeros(1, int))  # builds its tables once, before the threads need them

    def steps(self, first: int = 0) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Each step's number, and the images of each of its groups."""
        groups = islice(self._groups(), first * self.groups_per_step, None)
        return ((step, list(islice(groups, self.groups_per_step))) for step in range(first, self.num_steps))

    def _groups(self) -> Iterator[np.ndarray]:
        for epoch in count():
            groups = self.passes[epoch % len(self.passes)]
            for number in np.random.default_rng([self.settings.seed, _ORDER, epoch]).permutation(len(groups)):
                yield groups[number]

    def batch(self, step: int, groups: list[np.ndarray], process: int = 0, num_processes: int = 1) -> Batch:
        """Processes take consecutive images of the step, and so whole groups where there are enough."""
        rngs = [np.random.default_rng([self.settings.seed, _PAIRS, step, number]) for number in range(len(groups))]
        drawn = list(map(self._draw, groups, rngs, strict=True))
        groups = [group.images for group in drawn]
        total = sum(map(len, groups))
        owners = ((np.arange(total) + 1) * num_processes - 1) // total
        is_mine = np.split(owners == process, np.cumsum([len(group) for group in groups[:-1]], dtype=int))
        is_dealt = len(groups) == 1 and not (self.settings.cache_gb and self.repeats_images)
        labels = {n: self._labels(drawn[n], rngs[n]) for n, own in enumerate(is_mine) if own.any() or is_dealt}
        if is_dealt:  # no image needs to meet its KV cache again, so the first score's pairs can be shared evenly
            is_mine = [deal((next(iter(labels[0].values())) != 0).sum(0), num_processes) == process]
        return batch_of(drawn, labels, is_mine)

    def _draw(self, images: np.ndarray, rng: np.random.Generator) -> Group:
        # In one fixed, scrambled order an image mostly meets the same process, and so its KV cache, in every epoch.
        images, by_image = images[np.argsort(images.astype(np.int64) * 2_654_435_761 % 2**32)], self.relevance.by_image
        starts = by_image.indptr[images]
        has_several = by_image.indptr[images + 1] - starts > 1
        several = (rng.permutation(self.relevance.captions_of(image)) for image in images[has_several])
        limited = (captions[: self.settings.captions_per_image] for captions in several)
        captions = np.unique(np.concatenate([by_image.indices[starts[~has_several]], *limited]))
        everyone, rows = np.arange(len(captions)), {}
        for name, (_, _, limit) in self.objectives.items():
            rows[name] = np.sort(rng.choice(everyone, limit, False)) if limit and limit < len(captions) else everyone
        if self.relevance.rejected is not None:
            rejected = self.relevance.draw_rejected(captions, REJECTED_PER_IMAGE * len(images), rng)
            images = np.concatenate([images, np.setdiff1d(rejected, images)])
        return Group(images, captions, rows)

    def _labels(self, group: Group, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """For each score, [its rows, images]: 1 for a positive, and -1 for a negative that it is to score."""
        positive, negative = self.relevance.masks(group.captions, group.images)
        texts, images = rows_of(self.features.texts, group.captions), rows_of(self.features.images, group.images)
        logits, labels = first_stage_scores(texts, images).numpy() * self.logit_scale, {}
        if self.relevance.rejected is not None:  # they are chosen before any other negative
            logits += REJECTED_BONUS * self.relevance.rejected[group.captions][:, group.images].toarray()
        for name, rows in group.rows.items():
            number = self.objectives[name].num_negatives
            chosen = choose_negatives(logits[rows], negative[rows], number, self.settings, rng)
            labels[name] = positive[rows].astype(np.float32) - chosen
        return labels


def batch_of(groups: list[Group], labels: Mapping[int, Mapping[str, np.ndarray]], is_mine: list[np.ndarray]) -> Batch:
    """`is_mine` marks this process's images in each group, and `labels` has at least the groups that hold any."""
    first_images, first_captions = (np.cumsum([0, *(len(group[part]) for group in groups)]) for part in (0, 1))
    place_of_image = np.cumsum(np.concatenate(is_mine)) - 1
    width, pairs = max(len(group.images) for group in groups), {}
    for name in groups[0].rows:
        heights = [len(group.rows[name]) for group in groups]
        matrix, first_rows = np.zeros((sum(heights), width), np.float32), np.cumsum([0, *heights])
        for number, own in labels.items():
            matrix[first_rows[number] : first_rows[number + 1], : len(is_mine[number])] = own[name] * is_mine[number]
        cells, first_columns = np.flatnonzero(matrix), first_images[:-1].repeat(heights)
        row, column = np.divmod(cells, width)
        # A process without pairs still encodes one caption, so that every process runs the same modules.
        has_pair = matrix.any(1) if len(cells) else np.arange(len(matrix)) == 0
        captions = np.concatenate([group.rows[name] + first_captions[n] for n, group in enumerate(groups)])[has_pair]
        members = has_pair.cumsum()[row] - 1, place_of_image[first_columns[row] + column]
        pairs[name] = OwnPairs(captions, np.flatnonzero(has_pair), *members, cells, matrix, first_columns)
    used = np.unique(np.concatenate([own.captions for own in pairs.values()]))
    return Batch(
        captions=np.concatenate([group.captions for group in groups])[used],
        images=np.concatenate([group.images[own] for group, own in zip(groups, is_mine, strict=True)]),
        pairs={name: own._replace(captions=used.searchsorted(own.captions)) for name, own in pairs.items()},
        num_step_images=int(first_images[-1]),
    )


def deal(pairs_of_image: np.ndarray, num_processes: int) -> np.ndarray:
    """Each image's process, such that all get as many images, and about as many pairs."""
    owners, loads = np.zeros(len(pairs_of_image), np.int64), np.zeros(num_processes)
    for images in in_batches(np.argsort(-pairs_of_image, kind="stable"), num_processes) if num_processes > 1 else ():
        owners[images] = loads.argsort(kind="stable")[: len(images)]
        loads[owners[images]] += pairs_of_image[images]
    return owners


def choose_negatives(
    logits: np.ndarray, allowed: np.ndarray, number: int | None, settings: TrainSettings, rng: np.random.Generator
) -> np.ndarray:
    """For each caption, `number` of the `allowed` pairs [captions, images], chosen by their first-stage `logits`."""

    def places(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.where(among, -keys, np.inf).argsort(1, kind="stable").argsort(1)

    if settings.skip_hardest:  # a caption never loses its last negative
        skipped = np.minimum(settings.skip_hardest, allowed.sum(1, keepdims=True) - 1)
        allowed = allowed & (places(logits, allowed) >= skipped)
    if settings.negative_choice == "sampled":
        logits = logits + rng.gumbel(size=logits.shape)  # the top of these is a draw from the softmax
    return allowed if number is None or number >= allowed.sum(1).max() else allowed & (places(logits, allowed) < number)
