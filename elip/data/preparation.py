"""`elip prepare`: sources -> features -> groups -> shards."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from xxhash import xxh3_64_hexdigest

from elip.backbones import Backbone, load_backbone
from elip.data import prepared
from elip.data.cells import check_faiss
from elip.data.collection import ROWS_PER_BATCH, Collection
from elip.data.downloads import plan_download
from elip.data.embeddings import GivenEmbeddings, find_files
from elip.data.features import Features, embed, is_embedded, remove_features
from elip.data.forecast import forecast
from elip.data.grouping import Grouping, make_groups, measure_hardness
from elip.data.images import FileSurvey, survey_files
from elip.data.learnability import Judge, keep_learnable, load_judges
from elip.data.options import TRAINING_TEMPLATES, SourceOptions, WithUids
from elip.data.parts import read_for_training
from elip.data.selection import Selection, images_in, select_images
from elip.data.shards import TAR_OVERHEAD, ShardWriter, plan_shards
from elip.data.sources import Source, as_list
from elip.data.sources.columns import UrlTableError
from elip.data.thumbnails import THUMBNAIL_BYTES
from elip.data.work import IN_MEMORY, Work
from elip.errors import ElipError
from elip.recipes import PrepareSettings, Recipe, for_training, load_recipe, with_changes
from elip.runtime import processes
from elip.runtime.forecast import Forecast
from elip.runtime.progress import log
from elip.storage.outputs import Output
from elip.storage.paths import exists
from elip.text import normalize_text, printable

CAPTIONS_CHECKED_FOR_LENGTH = 5000
FEATURES_PREFIX = "embedded-"
HASH_LENGTH = 16
WORK = ".elip-work"

Narrowing = Callable[[Collection, np.ndarray, Backbone], tuple[np.ndarray, list[prepared.KeptConcept]]]
"""Marks which of a collection's marked training images to keep, and says how many each concept got."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked `prepare` for."""

    sources: Source | Sequence[Source]
    recipe: PrepareSettings
    """If it is a whole `Recipe`, the data also keeps its training settings."""
    options: SourceOptions | None = None
    exclude: Sequence[Source] = ()
    embeddings: str | os.PathLike[str] | None = None
    narrow: Narrowing | None = None

    @property
    def class_templates(self) -> tuple[str, ...]:
        return (self.options and self.options.templates) or TRAINING_TEMPLATES


@dataclass(frozen=True)
class Listed:
    """What is known before any image is embedded."""

    collection: Collection
    survey: FileSurvey
    problems: dict[int, str]
    backbone: Backbone
    given: GivenEmbeddings | None
    concepts: list[prepared.KeptConcept] | None


def prepare(
    sources: Source | Sequence[Source],
    out: str | os.PathLike[str],
    settings: PrepareSettings | None = None,
    options: SourceOptions | None = None,
    *,
    exclude: Sequence[Source] = (),
    embeddings: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str | None = None,
    **changes: Any,
) -> prepared.Manifest | None:
    """Write training data to `out`. Any setting of a recipe may be given by name, as in `backbone="ViT-B-32:openai"`.

    Under `accelerate launch`, only the first process returns the manifest.
    """
    recipe = with_changes(settings or load_recipe("fast"), changes)
    request = Request(sources=sources, recipe=recipe, options=options, exclude=exclude, embeddings=embeddings)
    with processes.joined(device) as (accelerator, own_device):
        try:
            return prepare_on(accelerator, own_device, request, Output(Path(out), prepared.ENTRIES, overwrite))
        except UrlTableError as error:
            if accelerator.is_main_process and (steps := plan_download(sources, options or SourceOptions(), Path(out))):
                raise ElipError(steps) from error
            raise


def dry_run(request: Request, device: str | None = None) -> Forecast:
    """Lists the sources and times a few batches. It writes nothing."""
    started = time.monotonic()
    with processes.joined(device) as (accelerator, own_device):
        listed = _list(request, accelerator, own_device, IN_MEMORY)
        wanted = _all_but(listed.problems, len(listed.collection))
        job = listed.backbone, listed.given, request.recipe, accelerator.num_processes
        return forecast(listed.collection, wanted, *job, started, _disk_needed(listed, is_embedded=False))


def prepare_on(
    accelerator: Accelerator, device: torch.device, request: Request, output: Output
) -> prepared.Manifest | None:
    """`prepare`, for processes that have already joined."""
    output.check()
    folder = output.folder / WORK
    with _writing(output, folder) if accelerator.is_main_process else nullcontext() as staging:
        accelerator.wait_for_everyone()  # no process writes before the first holds the lock
        work = Work.shared(folder, accelerator)
        listed = _list(request, accelerator, device, work)
        collection, backbone, problems = listed.collection, listed.backbone, listed.problems
        judges = load_judges(request.recipe, backbone) if staging else None
        wanted = _all_but(problems, len(collection))
        features_folder = output.folder / prepared.FEATURES / _features_name(listed, wanted)
        if staging:
            _check_disk(output.folder, listed, is_embedded(features_folder))
        features = embed(collection, wanted, backbone, features_folder, accelerator, listed.given)
        problems |= features.problems
        _check_problems(collection, problems, request.recipe)
        structure = collection.images["split"].to_numpy(), collection.items(), *collection.relevance.nonzero()
        if collection.judgements:
            structure += collection.judgements.splits, *collection.judgements.grades.nonzero()
        work = work.given(
            features_folder.name, request.recipe.only(PrepareSettings), [xxh3_64_hexdigest(own) for own in structure]
        )
        del structure
        manifest = _group_and_write(request, listed, features, features_folder.name, judges, work, staging)
    if manifest:
        for stale in set(features_folder.parent.glob(FEATURES_PREFIX + "[0-9a-f]" * HASH_LENGTH)) - {features_folder}:
            remove_features(stale)
    if manifest and problems:
        skipped = collection.describe(problems)
        log.warning(f"Skipped {len(problems):,} images, listed in {output.folder / 'skipped.jsonl'}:{skipped}")
    return manifest


@contextmanager
def _writing(output: Output, work: Path) -> Iterator[Path]:
    """The finished jobs in `work` are kept after a kill or a fault of the machine, but not after bad input."""
    was_there = exists(output.folder)
    try:
        with output.staged() as staging:
            try:
                yield staging
            except ElipError:
                shutil.rmtree(work, ignore_errors=True)
                raise
            shutil.rmtree(work, ignore_errors=True)
    finally:
        with suppress(OSError):
            if not was_there:
                output.folder.rmdir()  # it succeeds only if nothing was written


def _list(request: Request, accelerator: Accelerator, device: torch.device, work: Work) -> Listed:
    settings = request.recipe
    options = replace(request.options or SourceOptions(), templates=request.class_templates)
    files = None if request.embeddings is None else find_files(Path(request.embeddings))
    options = WithUids.like(options) if files else options
    collection = read_for_training(request.sources, request.exclude, options, settings.seed, work)
    # Loading takes a while, so it waits for the checks unless it is needed before them.
    load = cache(lambda: load_backbone(settings.backbone, device, settings.precision))
    concepts = None
    if request.narrow:
        pool = collection.in_split("", "train")
        kept, concepts = request.narrow(collection, pool, load()) if accelerator.is_main_process else (pool, None)
        collection = collection.subset(broadcast_object_list([kept])[0] | ~pool)
    if accelerator.is_main_process:
        check_faiss(len(collection), device)
    survey = survey_files(collection)
    uncaptioned = np.flatnonzero(~collection.has_caption() & ~collection.in_split("test", "exclude"))
    # In a click log, most images were only shown.
    problems = dict.fromkeys([] if collection.judgements else uncaptioned.tolist(), "no caption") | survey.problems
    _check_problems(collection, problems, settings)
    if given := GivenEmbeddings(files, collection, load(), work) if files else None:
        given.check()
    return Listed(collection, survey, problems, load(), given, concepts)


def _group_and_write(
    request: Request,
    listed: Listed,
    features: Features,
    features_name: str,
    judges: tuple[Judge, Judge] | None,
    work: Work,
    staging: Path | None,
) -> prepared.Manifest | None:
    """Every process takes its share of each stage. Only the first has a `staging` folder, and finishes alone."""
    collection, problems, settings = listed.collection, listed.problems, request.recipe.only(PrepareSettings)
    rng, device = np.random.default_rng(settings.seed), listed.backbone.device
    selection = select_images(collection, features, _all_but(problems, len(collection)), settings, rng, device, work)
    relevance, group = selection.relevance, partial(_group, features, selection, settings, rng, device)
    random_hardness = measure_hardness(features, relevance, group("random", work), rng)
    passes = [group(settings.grouping, work.given(number)) for number in range(settings.num_passes)]
    if not (hardness := measure_hardness(features, relevance, passes[0], rng)).usable_negatives:
        raise ElipError("No caption has a negative: all images share their captions or are copies. Add other images.")

    only_rejected = np.zeros(len(collection), bool) if relevance.rejected is None else images_in(relevance.rejected)
    only_rejected &= ~selection.train
    splits = {
        "train": passes[0] + list(np.flatnonzero(only_rejected)[:, None]),
        "validation": list(np.flatnonzero(selection.validation & ~selection.train & ~only_rejected)[:, None]),
    }
    plan = {
        f"{split}-{number:05d}.tar": groups
        for split, all_groups in splits.items()
        for number, groups in enumerate(plan_shards(all_groups, listed.survey.sizes))
    }
    work, writer = (
        work.given("shards", work.num_processes),
        ShardWriter(collection, relevance, listed.survey.sizes, features.digests),
    )
    assert work.folder
    shards = writer.write(folder := work.folder / "shards", plan, work)
    work.wait_for_all()  # the first process is about to remove what the others are reading
    if staging is None:
        return None
    if judges:
        stored = prepared.StoredImages([folder / name for name in plan], writer.places, features.digests)
        passes = keep_learnable(passes, judges, settings.keep_share, collection, relevance, stored)
        hardness = measure_hardness(features, relevance, passes[0], rng)
    prepared.write_tables(staging / "tables", collection, selection, writer.places, passes)
    _write_skipped(staging / "skipped.jsonl", collection, problems, selection)
    manifest = prepared.Manifest(
        backbone=listed.backbone.spec,
        settings=settings,
        sources=[printable(os.fspath(source)) for source in as_list(request.sources)],
        features=features_name,
        counts=_counts(collection, problems, selection) | {"groups": len(passes[0])},
        truncated_captions_percent=_truncated_percent(collection, listed.backbone, rng),
        hardness=hardness,
        random_hardness=random_hardness,
        shards=shards,
        concepts=listed.concepts,
        judged=collection.judgements is not None,
        class_templates=request.class_templates,
        recipe=for_training(request.recipe) if isinstance(request.recipe, Recipe) else None,
    )
    # The shards leave together with the records of their jobs, so that no later run takes them for written.
    work.folder.rename(staging / "work").joinpath("shards").rename(staging / "shards")
    prepared.write_manifest(staging, manifest)
    return manifest


def _all_but(problems: dict[int, str], count: int) -> np.ndarray:
    return ~np.isin(np.arange(count), list(problems))


def _check_problems(collection: Collection, problems: dict[int, str], settings: PrepareSettings) -> None:
    def among(marked: np.ndarray) -> dict[int, str]:
        return {image: problem for image, problem in problems.items() if marked[image]}

    if bad := among(collection.in_split("exclude")):
        raise ElipError(
            f"{len(bad):,} images of --exclude cannot be read, so their copies cannot be found. "
            f"Mend or remove them:{collection.describe(bad)}"
        )
    usable = ~collection.in_split("test", "exclude")
    if len(bad := among(usable)) > settings.max_bad_share * usable.sum():
        raise ElipError(
            f"{len(bad):,} of {usable.sum():,} images cannot be used, which is over {settings.max_bad_share:.0%}. "
            f"Check --images and the captions, or raise --max-bad-share:{collection.describe(bad)}"
        )


def _features_name(listed: Listed, wanted: np.ndarray) -> str:
    backbone, captions = listed.backbone, listed.collection.captions
    given_version = listed.given and listed.given.version
    inputs = backbone.spec.get_identity(), backbone.dtype, listed.survey.digest, given_version
    digest = hashlib.sha256(repr(inputs).encode() + wanted.tobytes())
    for start in range(0, len(captions), ROWS_PER_BATCH):
        # The features depend on the normalized text, so those of captions that were embedded as written are not reused.
        texts = list(map(normalize_text, captions[start : start + ROWS_PER_BATCH].to_pylist()))
        digest.update(repr(texts).encode())
    return FEATURES_PREFIX + digest.hexdigest()[:HASH_LENGTH]


def _disk_needed(listed: Listed, is_embedded: bool) -> int:
    collection, backbone = listed.collection, listed.backbone
    vectors = len(collection.captions) + len(collection) * backbone.vectors_per_image
    features = 0 if is_embedded else 2 * backbone.embedding_size * vectors + THUMBNAIL_BYTES * len(collection)
    # The features exist twice while their blocks are joined, which is before the shards are written.
    return features + max(features, int(listed.survey.sizes.sum()) + TAR_OVERHEAD * len(collection))


def _check_disk(folder: Path, listed: Listed, is_embedded: bool) -> None:
    needed, written = (
        _disk_needed(listed, is_embedded),
        sum(path.stat().st_size for path in folder.glob(f"{WORK}/**/*.tar")),
    )
    if needed - written > (free := shutil.disk_usage(folder).free):
        raise ElipError(
            f"Preparing needs about {needed / 1e9:.2f} GB in {folder}, and {free / 1e9:.2f} GB are free. "
            "Free some space, choose another --out, or pass --limit."
        )
    sizes = f"{len(listed.collection):,} images and {len(listed.collection.captions):,} captions"
    log.info(f"Preparing {sizes}, which need about {needed / 1e9:.2f} GB of disk.")


def _group(
    features: Features,
    selection: Selection,
    settings: PrepareSettings,
    rng: np.random.Generator,
    device: torch.device,
    grouping: Grouping,
    work: Work,
) -> list[np.ndarray]:
    return make_groups(
        features,
        selection.relevance,
        np.flatnonzero(selection.train).astype(np.int32),
        grouping=grouping,
        size=settings.group_size,
        max_per_caption=settings.max_per_caption or max(1, settings.group_size // 4),
        rng=rng,
        device=device,
        work=work,
    )


def _counts(collection: Collection, problems: dict[int, str], selection: Selection) -> dict[str, int]:
    counts = {}
    for split, marked, relevance in (
        ("train", selection.train, selection.relevance),
        ("validation", selection.validation, selection.validation_relevance),
    ):
        counts[f"{split}_images"] = int(marked.sum())
        counts[f"{split}_captions"] = len(relevance.all_captions(np.flatnonzero(marked)))
    if selection.relevance.rejected is not None:
        counts["hard_negatives"] = selection.relevance.rejected.nnz
    families = selection.relevance.families[selection.train | selection.validation]
    counts["images_with_relatives"] = int((np.bincount(families)[families] > 1).sum())
    counts["test_images"] = int(collection.in_split("test", "exclude").sum())
    return (
        counts
        | {reason: int(marked.sum()) for reason, marked in selection.left_out.items()}
        | {"skipped": len(problems)}
    )


def _write_skipped(path: Path, collection: Collection, problems: dict[int, str], selection: Selection) -> None:
    reasons = dict(problems)
    for reason, marked in selection.left_out.items():
        reasons |= dict.fromkeys(np.flatnonzero(marked).tolist(), reason.replace("_", " "))
    images = np.array(sorted(reasons), dtype=np.int64)
    with path.open("w", encoding="utf-8") as file:
        for image, name in zip(images.tolist(), collection.names(images), strict=True):
            entry = {"image": name, "reason": reasons[image], "origin": collection.origin(image)}
            file.write(json.dumps(entry, ensure_ascii=False) + "\n")


def _truncated_percent(collection: Collection, backbone: Backbone, rng: np.random.Generator) -> float:
    texts = collection.captions.take(
        rng.choice(count := len(collection.captions), min(count, CAPTIONS_CHECKED_FOR_LENGTH), False)
    ).to_pylist()
    return 100 * backbone.cuts_short(texts).float().mean().item()
