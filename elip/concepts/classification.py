"""`elip classify`: zero-shot, REAL-Prompt or REAL-Linear, with accuracy where the labels are known."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from elip.backbones import check_same_backbone, first_stage_scores, load_backbone
from elip.concepts.encoding import embed_names
from elip.concepts.linear import load_classifier
from elip.concepts.options import EncoderOptions, Method
from elip.concepts.vocabulary import Concept, Concepts, in_tail, is_counted, load_concepts, number_by_label
from elip.concepts.words import words_of
from elip.data.arrays import links, sample
from elip.data.collection import Collection, collect
from elip.data.feature_store import embed_images
from elip.data.images import survey_files
from elip.data.options import ForImages, SourceOptions
from elip.data.sources import ImageRef, Source, read_rows
from elip.data.sources.locations import format_location
from elip.data.splits import choose_split
from elip.errors import ElipError, first_few
from elip.recipes.settings import DEFAULT_BACKBONE, Split
from elip.runtime.progress import log
from elip.storage.outputs import Output, save_csv, write_versioned

PREDICTIONS, RECORD = "predictions.csv", "classification.json"
NUM_GUESSES = 5
IMAGES_PER_BATCH = 1024


class Prediction(NamedTuple):
    image: str
    concepts: list[str]
    """The five likeliest concepts, best first."""
    probabilities: list[float]
    labels: list[str]


@dataclass(frozen=True, kw_only=True)
class Summary:
    method: Method
    backbone: str
    split: str
    images: int
    labelled: int
    skipped_images: list[str]
    accuracy: dict[str, float] = field(default_factory=dict)
    """In percent. `mean_per_class`, `head` and `tail` are means over the classes that have images."""
    per_class: list[tuple[str, float]] = field(default_factory=list)


class Classification(NamedTuple):
    summary: Summary
    predictions: list[Prediction]


def classify(
    sources: Source | Sequence[Source],
    concepts: Concepts | None = None,
    out: str | os.PathLike[str] | None = None,
    encoder: EncoderOptions | None = None,
    options: SourceOptions | None = None,
    *,
    classifier: str | os.PathLike[str] | None = None,
    method: Method | None = None,
    split: Split | None = None,
    overwrite: bool = False,
) -> Classification:
    """The classes are those of `classifier`, or `concepts`, or else the sources' own labels."""
    encoder, options = encoder or EncoderOptions(), replace(ForImages.like(options), templates=("{}",))
    output = None if out is None else Output(Path(out), (PREDICTIONS, RECORD), overwrite)
    if output:
        output.check()
    if classifier is not None and concepts is not None:
        raise ElipError("A classifier has its own concepts. Give --classifier or --concepts, not both.")
    split_name, collection = choose_split(collect(read_rows(sources, options)), split)
    collection = collection.subset(sample(np.ones(len(collection), dtype=bool), options.limit, encoder.seed))
    fitted, listed, weights = (None, None, None) if classifier is None else load_classifier(Path(classifier))
    listed = listed or (_labels_as_concepts(collection) if concepts is None else load_concepts(concepts, options))
    method = _choose_method(method, listed, fitted is not None)
    truth = _match_labels(collection, listed)
    problems = survey_files(collection).problems

    name = encoder.backbone or (fitted.backbone.name if fitted else DEFAULT_BACKBONE)
    backbone = load_backbone(name, encoder.device, encoder.precision, fitted.backbone if fitted else None)
    if fitted:
        check_same_backbone(fitted.backbone, backbone.spec, Path(str(classifier)))
    if weights is None or method != "real-linear":
        names = [concept.name if method == "zero-shot" else concept.prompt_name for concept in listed]
        weights = embed_names(backbone, names, encoder.prompts)
    images = np.setdiff1d(np.arange(len(collection)), list(problems))
    features, _ = embed_images(backbone, collection, images, problems)
    if len(problems) == len(collection):
        raise ElipError(f"No image can be read. Check --images:{collection.describe(problems)}")
    if problems:
        log.warning(f"Skipped {len(problems):,} images:{collection.describe(problems)}")
    readable = np.flatnonzero(~np.isin(images, list(problems)))
    images, truth = images[readable], truth[images[readable]]
    probabilities, guesses = _best_guesses(weights, features[torch.from_numpy(readable)], backbone.logit_scale)

    summary = Summary(
        method=method,
        backbone=backbone.spec.name,
        split=split_name,
        images=len(images),
        labelled=int(np.count_nonzero(np.diff(truth.indptr))),
        skipped_images=list(collection.names(np.array(sorted(problems), dtype=np.int64))),
    )
    labels = np.split(truth.indices, truth.indptr[1:-1])
    predictions = [
        Prediction(image, [listed[n].name for n in best], chances.tolist(), [listed[n].name for n in own])
        for image, best, chances, own in zip(collection.names(images), guesses, probabilities, labels, strict=True)
    ]
    summary = _with_accuracy(summary, guesses, truth, listed) if summary.labelled else summary
    if output:
        with output.staged() as staging:
            save_csv(staging / PREDICTIONS, prediction_table(predictions, collection.refs(images)))
            write_versioned(staging / RECORD, summary)
    return Classification(summary, predictions)


def _labels_as_concepts(collection: Collection) -> list[Concept]:
    if len(collection.captions) < 2:
        raise ElipError("The images are not in class folders, so name the classes with --concepts FILE.")
    return [Concept(label) for label in collection.captions.to_pylist()]


def _choose_method(method: Method | None, concepts: Sequence[Concept], has_classifier: bool) -> Method:
    if method == "real-linear" and not has_classifier:
        raise ElipError("real-linear needs --classifier, which `elip concepts fit` writes.")
    if method == "real-prompt" and not is_counted(concepts):
        raise ElipError("real-prompt needs --concepts with counts, which `elip concepts count` writes.")
    return method or ("real-linear" if has_classifier else "real-prompt" if is_counted(concepts) else "zero-shot")


def _match_labels(collection: Collection, concepts: Sequence[Concept]) -> sparse.csr_array:
    """[images, concepts]. Folders and captions that name no concept are not labels."""
    known, labels = number_by_label(concepts), collection.captions.to_pylist()
    numbers = np.array([known.get(words_of(label), -1) for label in labels], dtype=np.int64)
    if unknown := [label for label, number in zip(labels, numbers, strict=True) if number < 0]:
        log.warning(f"These labels name no concept, so their images are not scored:{first_few(unknown, len(unknown))}")
    meaning = links(np.flatnonzero(numbers >= 0), numbers[numbers >= 0], (len(labels), len(concepts)))
    return sparse.csr_array(collection.relevance.T @ meaning)


def _best_guesses(weights: Tensor, features: Tensor, logit_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities and concept numbers, each [images, 5]."""
    best = [
        (logit_scale * first_stage_scores(weights, batch).T).softmax(1).topk(min(NUM_GUESSES, len(weights)))
        for batch in features.split(IMAGES_PER_BATCH)
    ]
    probabilities, guesses = (torch.cat(parts).numpy() for parts in zip(*best, strict=True))
    return probabilities, guesses


def _with_accuracy(
    summary: Summary, guesses: np.ndarray, truth: sparse.csr_array, concepts: Sequence[Concept]
) -> Summary:
    right = truth[np.arange(len(guesses)).repeat(guesses.shape[1]), guesses.flatten()].reshape(guesses.shape)
    sizes = truth.sum(0)
    per_class = 100 * (truth.T @ right[:, 0].astype(float)) / sizes.clip(1)
    accuracy = {"top1": 100 * right[:, 0].sum() / summary.labelled, "top5": 100 * right.any(1).sum() / summary.labelled}
    parts = {"mean_per_class": np.ones(len(concepts), dtype=bool)}
    if is_counted(concepts):
        parts |= {"head": ~in_tail(concepts), "tail": in_tail(concepts)}
    accuracy |= {name: per_class[part & (sizes > 0)].mean() for name, part in parts.items() if sizes[part].any()}
    return replace(
        summary,
        accuracy={name: float(value) for name, value in accuracy.items()},
        per_class=[(concepts[number].name, float(per_class[number])) for number in np.flatnonzero(sizes).tolist()],
    )


def prediction_table(predictions: Sequence[Prediction], images: Iterable[ImageRef]) -> Iterator[Sequence[object]]:
    """Yields the rows of predictions.csv. Its last two columns make it a source, from any working directory."""
    guess_columns = [f"guess_{rank}" for rank in range(2, len(predictions[0].concepts) + 1)]
    yield ("image", "label", "prediction", "probability", *guess_columns, "filepath", "pseudo_label")
    for (name, (best, *others), probabilities, labels), image in zip(predictions, images, strict=True):
        source_cells = format_location(image), _format_classes(labels or [best])
        yield (name, "; ".join(labels), best, round(probabilities[0], 4), *others, *source_cells)


def _format_classes(names: list[str]) -> str:
    """A JSON list also protects a name such as `+size`, to which `save_csv` would prepend an apostrophe."""
    return names[0] if len(names) == 1 and names[0][:1].isalnum() else json.dumps(names, ensure_ascii=False)
