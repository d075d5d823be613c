"""The scores that a model can mix, one class in each file."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from elip.backbones import Backbone
from elip.errors import ElipError
from elip.model.pooling import NUM_PROMPTS
from elip.model.scores.adapter import Adapter
from elip.model.scores.base import Context, Objective, Pairs, Score, TrainingData
from elip.model.scores.first_stage import FirstStage
from elip.model.scores.hubness import Hubness
from elip.model.scores.late_interaction import LateInteraction
from elip.model.scores.prompts import Prompts
from elip.model.tower import PromptedTower
from elip.recipes import ModelSettings, TrainSettings, with_changes
from elip.recipes.settings import score_names
from elip.runtime.plugins import find_class
from elip.storage.outputs import to_plain

__all__ = [
    "BUILT_IN",
    "Context",
    "Objective",
    "Pairs",
    "Score",
    "Scores",
    "TrainingData",
    "needs_kv_cache",
    "with_defaults_written_out",
]

NUM_PROMPT_TOKENS = 4
BUILT_IN = {kind.name: kind for kind in (FirstStage, Prompts, LateInteraction, Adapter, Hubness)}
"""In the order in which they are built and fitted. A user's own scores come after them."""


class Scores(nn.ModuleDict):
    """A model's scores by name. Their parameters are all that a saved model holds."""

    def __init__(self, tower: PromptedTower, design: ModelSettings) -> None:
        super().__init__()
        self.by_name: dict[str, Score] = {}
        for kind in _find(design.scores or ()).values():
            settings = with_changes(kind.Settings, design.score_settings[kind.name])
            self[kind.name] = self.by_name[kind.name] = kind(Context(tower, design, settings, dict(self.by_name)))
        self.need_kv_cache = any(score.needs_kv_cache for score in self.by_name.values())

    def objectives(self, settings: TrainSettings) -> dict[str, Objective]:
        """Of the scores that the optimizer's steps train."""
        return {name: found for name, score in self.by_name.items() if (found := score.objective(settings))}


def with_defaults_written_out(settings: ModelSettings, backbone: Backbone) -> ModelSettings:
    """A saved model states every value, so that it does not change when a default does."""
    readonly = backbone.head.supports_readonly if settings.attention == "auto" else settings.attention == "readonly"
    allowed = [
        name
        for name, kind in BUILT_IN.items()
        if kind.suits(backbone) and (readonly or not kind.needs_readonly_attention)
    ]
    kinds = _find(allowed if settings.scores is None else settings.scores)
    names = [kind.name for kind in kinds.values()]
    for kind in kinds.values():
        if kind.needs_readonly_attention and not readonly:
            raise ElipError(f"The score {kind.name} needs read-only attention, and this model's is full. Leave it out.")
    for name in settings.score_settings.keys() - set(names):
        raise ElipError(f"score_settings names '{name}', which is none of the model's scores: {', '.join(names)}.")
    layer = min(kind.first_block(backbone) for kind in kinds.values())
    last = len(backbone.blocks) - 1
    # The entry also decides which KV cache the other scores read, so a stated one holds without the prompts.
    has_entry = Prompts.name in names or settings.prompt_entry == "pooling"
    is_pooling = has_entry and _enter_at_pooling(settings, readonly, last)
    return replace(
        settings.only(ModelSettings),
        scores=tuple(kinds),
        score_settings={
            kind.name: to_plain(with_changes(kind.Settings, settings.score_settings.get(kind.name, {}), kind.name))
            for kind in kinds.values()
        },
        attention="readonly" if readonly else "full",
        prompt_entry="pooling" if is_pooling else "tokens",
        prompt_layer=last if is_pooling else layer if settings.prompt_layer is None else settings.prompt_layer,
        prompt_scale=settings.prompt_scale or (1.0 if is_pooling else backbone.head.prompt_scale),
        num_prompts=settings.num_prompts or (NUM_PROMPTS if is_pooling else NUM_PROMPT_TOKENS),
    )


def needs_kv_cache(names: Sequence[str]) -> bool:
    """Whether any of the scores, given by built-in name or import path, reads the image encoder's KV cache."""
    return any(kind.needs_kv_cache for kind in _find(names).values())


def _enter_at_pooling(settings: ModelSettings, readonly: bool, last_block: int) -> bool:
    if settings.prompt_entry == "auto":
        return readonly and (settings.prompt_layer, settings.num_prompts, settings.mapper) == (None, None, "mlp")
    fits = readonly and settings.prompt_layer in (None, last_block) and settings.num_prompts in (None, NUM_PROMPTS)
    if settings.prompt_entry == "pooling" and not fits:
        raise ElipError("--prompt-entry pooling goes with no --attention full, --prompt-layer or --num-prompts.")
    return settings.prompt_entry == "pooling"


def _find(typed: Sequence[str]) -> dict[str, type[Score]]:
    """The classes by their built-in names or import paths, in one order however they were typed."""
    words = score_names(typed)
    kinds = {word: find_class(word, BUILT_IN, "score") for word in [*filter(words.__contains__, BUILT_IN), *words]}
    if not kinds:
        raise ElipError(f"A model needs at least one score. Use {', '.join(BUILT_IN)}, or your own as module:Class.")
    for word, kind in kinds.items():
        if not (isinstance(kind, type) and issubclass(kind, Score) and getattr(kind, "name", "").isidentifier()):
            raise ElipError(f"'{word}' must subclass elip.model.scores.Score, and have a one-word `name`.")
        if sum(getattr(other, "name", "") == kind.name for other in kinds.values()) > 1:
            raise ElipError(f"Two of the scores are named '{kind.name}'. Give each class its own `name`.")
    return kinds
