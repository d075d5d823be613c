"""Our occlusion benchmark, from the masks of any COCO-format instances file. It is not the paper's Occluded COCO."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle
from scipy import ndimage, sparse
from scipy.spatial import ConvexHull

from elip.data.arrays import links
from elip.data.options import SourceOptions
from elip.data.sources.coco import annotations_by_image, category_names, instance_rows, is_instances
from elip.data.sources.reading import Reading
from elip.data.sources.structured import load_json
from elip.errors import ElipError, first_line
from elip.evaluation.tasks import Task, task_of_rows
from elip.runtime.progress import progress_bar
from elip.storage.paths import is_file
from elip.text import caption_key

MIN_SIZE = 0.003
"""The smallest instance, as a share of the image. Nobody can see whether a smaller one is covered."""
MIN_PIECE = 0.05
"""The smallest piece of an instance that counts, as a share of its area."""
MIN_SPLIT = 0.3
"""An instance is split if one other object fills this share of the gap between its pieces."""
MIN_COVER = 0.15
"""An instance is covered if one other object takes this share of its convex hull."""
IN_FRONT = 3
"""The object in front reaches this many times further into the other's hull than the other does into its own."""

Mask = dict[str, Any]


def _shared(*masks: Mask) -> float:
    return float(rle.area(rle.merge(list(masks), intersect=True)))


def _polygons(segmentation: list[Any]) -> list[Any]:
    """An annotation's polygons, without those of fewer than three points, which have no area."""
    return [part for part in segmentation if len(part) >= 6]


def _has_mask(annotation: Any) -> bool:
    segmentation = annotation.get("segmentation")
    return bool(_polygons(segmentation) if isinstance(segmentation, list) else segmentation)


class Shape:
    def __init__(self, segmentation: Any, height: int, width: int) -> None:
        self.size = (height, width)
        if isinstance(segmentation, list):
            self.mask = rle.merge(rle.frPyObjects(_polygons(segmentation), *self.size))
        elif tuple(segmentation["size"]) != self.size:
            raise ValueError("a mask's size is not its image's")
        else:
            self.mask = (
                segmentation if isinstance(segmentation["counts"], str) else rle.frPyObjects(segmentation, *self.size)
            )
        self.area = _shared(self.mask)
        self.hull = self.pieces = self.mask
        if self.area:
            left, top, across, down = rle.toBbox(self.mask).astype(int)
            labels, _ = ndimage.label(rle.decode(self.mask)[top : top + down, left : left + across], np.ones((3, 3)))
            large = np.flatnonzero(np.bincount(labels.flat)[1:] >= MIN_PIECE * self.area) + 1
            if len(large):
                corners = [_corners(labels == label) + np.array([left, top]) for label in large]
                self.hull = self._hull_of(np.concatenate(corners))
                self.pieces = rle.merge([self._hull_of(points) for points in corners])

    def _hull_of(self, points: np.ndarray) -> Mask:
        return rle.frPyObjects([points[ConvexHull(points).vertices].flatten().tolist()], *self.size)[0]

    def is_hidden_by(self, other: Shape) -> bool:
        taken = _shared(self.hull, other.mask)
        # A mask within another says nothing: it is as often a part, or the same object labelled twice, as on top.
        if not taken or _shared(self.mask, other.mask) >= min(self.area, other.area) / 2:
            return False
        gap = _shared(self.hull) - _shared(self.hull, self.pieces)
        between = taken - _shared(self.hull, self.pieces, other.mask)
        if gap >= MIN_PIECE * self.area and between >= MIN_SPLIT * gap:
            return True
        return taken >= MIN_COVER * _shared(self.hull) and taken >= IN_FRONT * _shared(other.hull, self.mask)


def _corners(piece: np.ndarray) -> np.ndarray:
    """[points, (x, y)]: the outer corners of each row's first and last pixel."""
    rows = np.flatnonzero(piece.any(1))
    sides = piece[rows].argmax(1), piece.shape[1] - piece[rows, ::-1].argmax(1)
    return np.concatenate([np.stack([x, y], 1) for x in sides for y in (rows, rows + 1)])


def occluded_instances(image: Any, annotations: list[Any]) -> list[Any]:
    """The annotations of objects that another splits or covers. Crowds are neither."""
    objects = [each for each in annotations if not each.get("iscrowd") and _has_mask(each)]
    if len(objects) < 2:
        return []
    shapes = [Shape(each["segmentation"], image["height"], image["width"]) for each in objects]
    return [
        annotation
        for annotation, shape in zip(objects, shapes, strict=True)
        if shape.area >= MIN_SIZE * image["height"] * image["width"]
        and any(shape.is_hidden_by(other) for other in shapes if other is not shape)
    ]


def occlusion_task(path: Path, options: SourceOptions) -> Task:
    """A class's positives hold an occluded instance, and its negatives none. Its other images are not ranked."""
    content: Any = load_json(path, options) if is_file(path) else None
    if not is_instances(content):
        raise ElipError(f"{path} is not a COCO-format instances file. Give one such as instances_val2017.json.")
    found, where = set(), os.fspath(path)
    try:
        task = task_of_rows(instance_rows(content, path, options), "all", "occlusion")
        names, images = category_names(content, path), annotations_by_image(content, path, options)
        if len(images) != len(task.gallery):
            raise ValueError("two images have one file name")
        reading = Reading()
        reading.layout("COCO instances with masks")
        reading.splits[""] = len(images)
        reading.skip("instances without a mask", count=sum(not _has_mask(each) for each in content["annotations"]))
        reading.report([path])
        rows = {caption_key(text): row for row, text in enumerate(task.texts)}
        with progress_bar("Finding occlusions", len(images), " images") as bar:
            for number, (_, image, annotations) in enumerate(images):
                where = f"{path}, image {number + 1}"
                hidden = occluded_instances(image, annotations)
                found |= {(rows[caption_key(names[str(each["category_id"])])], number) for each in hidden}
                bar.update()
    except ElipError:
        raise
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise ElipError(
            f"{where} is not in COCO's format ({type(error).__name__}: {first_line(error)}). Mend it."
        ) from error
    if not found:
        raise ElipError(f"No instance in {path} is split or covered by another. The rule needs masks, not only boxes.")
    queries, positives = np.array(sorted(found)).T
    grades = links(queries, positives, task.grades.shape)
    return replace(task, grades=grades, pool=sparse.csr_array(~task.grades.toarray() | grades.toarray()))
