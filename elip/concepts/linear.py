"""`elip concepts fit`: REAL-Linear, a classifier fitted on the balanced subset's images and the concepts' prompts."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from elip.backbones import BackboneSpec, first_stage_scores, load_backbone
from elip.concepts.balance import choose_subset, pairs_of
from elip.concepts.encoding import embed_prompts
from elip.concepts.options import BalanceOptions, EncoderOptions
from elip.concepts.vocabulary import Concept, Concepts, load_concepts, save_concepts
from elip.data.feature_store import embed_images
from elip.data.images import survey_files
from elip.data.options import SourceOptions
from elip.data.parts import read_for_training
from elip.data.prepared import KeptConcept
from elip.data.sources import Source
from elip.errors import ElipError, first_line
from elip.recipes.settings import DEFAULT_BACKBONE
from elip.runtime.progress import log, progress_bar
from elip.storage.outputs import Output, read_versioned, write_versioned
from elip.storage.paths import is_file
from elip.storage.written import verify

WEIGHTS, CONCEPTS, RECORD = "classifier.safetensors", "classifier-concepts.json", "classifier.json"

# REAL's values.
BATCH_SIZE = 32
EPOCHS, MAX_STEPS, WARMUP_STEPS = 10, 32_000, 50
LEARNING_RATE, WARMUP_RATE, WEIGHT_DECAY = 1e-4, 1e-5, 0.01
LOGIT_SCALE = 100.0


@dataclass(frozen=True, kw_only=True)
class Fitted:
    backbone: BackboneSpec
    per_concept: int
    images: int
    steps: int
    concepts: list[KeptConcept]


def fit(
    concepts: Concepts,
    sources: Source | Sequence[Source],
    out: str | os.PathLike[str],
    balance: BalanceOptions | None = None,
    encoder: EncoderOptions | None = None,
    options: SourceOptions | None = None,
    *,
    overwrite: bool = False,
) -> Fitted:
    balance, encoder = balance or BalanceOptions(), encoder or EncoderOptions()
    output = Output(Path(out), (WEIGHTS, CONCEPTS, RECORD), overwrite)
    output.check()
    concepts = load_concepts(concepts, options)
    if len(concepts) < 2:
        raise ElipError("A classifier needs at least two concepts. Add some.")
    collection = read_for_training(sources, (), options or SourceOptions(), encoder.seed)
    pool = collection.in_split("", "train")
    backbone = load_backbone(encoder.backbone or DEFAULT_BACKBONE, encoder.device, encoder.precision)
    with output.staged() as staging:
        table, kept = choose_subset(
            concepts, pairs_of(collection, pool), backbone, balance, encoder.prompts, encoder.seed
        )
        images, image_of_row = np.unique(table["image"].to_numpy(), return_inverse=True)
        chosen = collection.subset(np.isin(np.arange(len(collection)), images))
        problems = survey_files(chosen).problems
        present = np.setdiff1d(np.arange(len(chosen)), list(problems))
        features, _ = embed_images(backbone, chosen, present, problems)
        if 2 * len(problems) > len(chosen):
            raise ElipError(f"Most of the subset's images cannot be read. Check --images:{chosen.describe(problems)}")
        if problems:
            log.warning(f"Skipped {len(problems):,} images:{chosen.describe(problems)}")
        usable = ~np.isin(image_of_row, list(problems))
        labels = torch.from_numpy(table["concept"].to_numpy()[usable])
        texts = embed_prompts(backbone, [concept.prompt_name for concept in concepts], encoder.prompts)
        steps = min(MAX_STEPS, math.ceil(EPOCHS * balance.per_concept * len(concepts) / BATCH_SIZE))
        samples, device = features[present.searchsorted(image_of_row[usable])], backbone.device
        weights = fit_weights(samples.to(device), labels.to(device), texts.to(device), steps, encoder.seed)
        save_file({"weights": weights.cpu()}, staging / WEIGHTS)
        save_concepts(concepts, staging / CONCEPTS)
        num_images = len(chosen) - len(problems)
        fitted = Fitted(
            backbone=backbone.spec, per_concept=balance.per_concept, images=num_images, steps=steps, concepts=kept
        )
        write_versioned(staging / RECORD, fitted)
    return fitted


def fit_weights(images: Tensor, labels: Tensor, texts: Tensor, steps: int, seed: int) -> Tensor:
    """[concepts, D], from `images` [N, vectors, D] with their `labels`, and `texts` [concepts, templates, D]."""
    zero_shot = F.normalize(texts.mean(1), dim=-1)
    weights = zero_shot.clone().requires_grad_()
    text_labels = torch.arange(len(texts), device=texts.device).repeat_interleave(texts.shape[1])
    texts = texts.flatten(0, 1)
    optimizer = torch.optim.AdamW([weights], weight_decay=WEIGHT_DECAY, fused=True)
    rng = np.random.default_rng(seed)
    with progress_bar("Fitting", steps, " steps") as bar:
        for step, pictures, prompts in zip(
            range(steps), _shuffled(len(images), rng), _shuffled(len(texts), rng), strict=False
        ):
            scores = torch.cat([first_stage_scores(weights, images[pictures]).T, texts[prompts] @ weights.T])
            F.cross_entropy(LOGIT_SCALE * scores, torch.cat([labels[pictures], text_labels[prompts]])).backward()
            warming = WARMUP_RATE + (LEARNING_RATE - WARMUP_RATE) * step / WARMUP_STEPS
            falling = LEARNING_RATE * (1 + math.cos(math.pi * (step - WARMUP_STEPS) / steps)) / 2
            optimizer.param_groups[0]["lr"] = warming if step < WARMUP_STEPS else falling
            optimizer.step()
            optimizer.zero_grad()
            bar.update()
    return (weights.detach() + zero_shot) / 2


def _shuffled(count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        yield from np.array_split(rng.permutation(count), math.ceil(count / BATCH_SIZE))


def load_classifier(folder: Path) -> tuple[Fitted, list[Concept], Tensor]:
    for name in (RECORD, WEIGHTS):
        if not is_file(folder / name):
            raise ElipError(f"{folder} is not a classifier: it has no {name}. Make one with `elip concepts fit`.")
    verify(folder, RECORD, "Fit it again.")
    fitted, concepts = read_versioned(folder / RECORD, Fitted), load_concepts(folder / CONCEPTS)
    try:
        weights = load_file(folder / WEIGHTS)["weights"]
    except (OSError, SafetensorError, KeyError) as error:
        raise ElipError(f"{folder / WEIGHTS} is damaged: {first_line(error)}. Fit it again.") from error
    if len(weights) != len(concepts):
        raise ElipError(f"{folder / CONCEPTS} no longer fits the weights beside it. Fit the classifier again.")
    return fitted, concepts, weights
