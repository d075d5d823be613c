"""The queries that validate a model. Classes are asked for in phrasings that training did not see.

Training and validation share their classes, and so their captions. Validating on those captions would measure, and fit
the gates to, exact strings that a user is unlikely to type.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from elip.backbones import Backbone
from elip.data.feature_store import embed_texts
from elip.data.features import Features, rows_of
from elip.data.prepared import PreparedData
from elip.text import caption_key

VALIDATION_TEMPLATES = ("{}.", "show me a {}", "some {}", "a snapshot that shows a {}", "{} pictures", "looking for {}")
TARGET_PHRASING_COUNT = 600
"""With many classes, each gets only as many of the templates as this total allows, and at least one."""
NO_CAPTION = -1


class ValidationQueries(NamedTuple):
    texts: list[str]
    embeddings: Tensor
    """[T, D], on the CPU."""
    captions: np.ndarray
    """[T]: each query's index among the data's captions, or `NO_CAPTION` for a new phrasing."""
    relevance: sparse.csr_array
    """[T, validation images], boolean."""


def build_validation_queries(data: PreparedData, features: Features, backbone: Backbone) -> ValidationQueries:
    """Returns the captions of the validation images, with those of each training class replaced by new phrasings."""
    captions = data.validation_relevance.all_captions(data.validation_images)
    texts = data.texts(captions)
    relevance = data.validation_relevance.pairs[captions][:, data.validation_images]
    templates = data.manifest.class_templates or ()
    # A caption with more images than the validation split gives it also has training images.
    is_trained_on = np.diff(data.relevance.pairs[captions].indptr) > np.diff(relevance.indptr)
    trained_rows = {caption_key(texts[row]): row for row in np.flatnonzero(is_trained_on).tolist()}
    rows_by_class = find_classes(trained_rows, templates)
    phrasings = rephrase_classes(list(rows_by_class), templates)

    replaced_rows = [*rows_by_class[name] for name in phrasings.values()]
    kept_rows = np.setdiff1d(np.arange(len(texts)), replaced_rows)
    phrasing_rows = np.array([rows_by_class[name][0] for name in phrasings.values()], dtype=np.int64)
    embeddings = [rows_of(features.texts, captions[kept_rows])]
    if phrasings:
        embeddings.append(embed_texts(backbone, list(phrasings)))
    return ValidationQueries(
        texts=[texts[row] for row in kept_rows] + list(phrasings),
        embeddings=torch.cat(embeddings),
        captions=np.append(captions[kept_rows], np.full(len(phrasings), NO_CAPTION)),
        relevance=relevance[np.append(kept_rows, phrasing_rows)],
    )


def find_classes(rows_by_caption: dict[str, int], templates: Sequence[str]) -> dict[str, list[int]]:
    """Finds the names that occur in all of `templates`.

    Args:
        rows_by_caption: A row index for each caption, by its `caption_key`.
        templates: Those that turned the class names into captions.

    Returns:
        For each class name, the rows of its captions.
    """
    if not templates:
        return {}
    prefix, *suffixes = map(re.escape, caption_key(templates[0]).split("{}"))
    pattern = re.compile(f"{prefix}(?P<name>.+)" + "(?P=name)".join(suffixes))
    rows_by_class = {}
    for match in filter(None, map(pattern.fullmatch, rows_by_caption)):
        keys = [caption_key(template.replace("{}", match["name"])) for template in templates]
        if all(key in rows_by_caption for key in keys):
            rows_by_class[match["name"]] = [rows_by_caption[key] for key in keys]
    return rows_by_class


def rephrase_classes(class_names: Sequence[str], training_templates: Sequence[str]) -> dict[str, str]:
    """Returns the class name of each new phrasing. The classes take the unused templates in rotation."""
    trained_keys = set(map(caption_key, training_templates))
    templates = [template for template in VALIDATION_TEMPLATES if template not in trained_keys]
    phrasings = {}
    for class_index, name in enumerate(class_names):
        template_count = min(len(templates), max(1, TARGET_PHRASING_COUNT // len(class_names)))
        for offset in range(template_count):
            template = templates[(class_index + offset) % len(templates)]
            phrasings[template.replace("{}", name)] = name
    return phrasings
