"""The paper's protocol for a model on a benchmark, and the figures that others have published for it."""

from collections.abc import Sequence
from dataclasses import replace

from elip.backbones import Backbone, Preprocessing
from elip.evaluation.metrics import RECALLS
from elip.evaluation.options import IMAGE_TO_TEXT
from elip.evaluation.results import Published
from elip.evaluation.tasks import Task
from elip.model.fusion import Fusion
from elip.reranker import Reranker

TOP_K_FOR_CLASSES = 1000


def _variant(backbone: Backbone) -> str:
    return "B" if backbone.match_head is not None else "C" if backbone.head.reads_class_token_only else "S"


def default_top_k(task: Task, model: Reranker) -> int:
    own = TOP_K_FOR_CLASSES if task.classes else model.settings.top_k
    return task.benchmark.top_k.get(_variant(model.backbone), own)


def score_rule(task: Task, model: Reranker, direction: str, names: Sequence[str] | None) -> Fusion:
    """A model's own fusion, or its part for `names`. ELIP-B's sum weighs the match logit by the benchmark."""
    fusion = (model.tuned.fusion_for_captions if direction == IMAGE_TO_TEXT else None) or model.fusion
    if _variant(model.backbone) == "B" and fusion == {"first_stage": 1, "prompts": 1}:
        fusion = fusion | {"prompts": task.benchmark.match_weight}
    if names is None:
        return fusion
    # Scores that all have no weight are mixed as an untrained model would mix them.
    kept = {name: fusion[name] for name in names if name in fusion}
    return kept or {name: model.scores.by_name[name].default_weight for name in names}


def preprocessing_for(task: Task, backbone: Backbone) -> Preprocessing:
    own = backbone.spec.preprocessing
    return replace(own, resize="squash", interpolation="bicubic") if task.benchmark.squashed else own


def published(task: Task, backbone: Backbone) -> Published | None:
    first_stage, elip = (
        dict(zip(RECALLS, table.get(backbone.spec.name, ()), strict=False))
        for table in (task.benchmark.published_first_stage, task.benchmark.published_elip)
    )
    return Published(first_stage=first_stage, elip=elip) if first_stage or elip else None
