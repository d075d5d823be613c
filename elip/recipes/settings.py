"""Every setting, once. The options, their help, the recipe files and the records of runs all come from here.

The defaults are the `fast` recipe.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from elip.errors import ElipError

Precision = Literal["auto", "bf16", "fp16", "fp32"]
Split = Literal["train", "validation", "test", "all"]
ScoreSettings = dict[str, dict[str, Any]]

DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"
DEFAULT_CACHE_GB = 4.0


def bounded(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"bounds": (low, high)})


def score_names(typed: Sequence[str]) -> list[str]:
    """`Late-Interaction, adapter` names two scores. An import path keeps its spelling."""
    words = " ".join(typed).replace(",", " ").split()
    return [word if ":" in word else word.lower().replace("-", "_") for word in words]


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value, (low, high) = getattr(self, setting.name), setting.metadata.get("bounds", (None, None))
            if low is not None and value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise ElipError(f"{setting.name} must be {allowed}, not {value}.")

    def only[Part: Settings](self, part: type[Part]) -> Part:
        return part(**{setting.name: getattr(self, setting.name) for setting in fields(part)})


@dataclass(frozen=True, kw_only=True)
class SharedSettings(Settings):
    seed: int = bounded(0, 0, 2**32 - 1)
    """The seed of every random choice."""
    precision: Precision = "auto"
    """The number format of the frozen backbone. `auto` is the narrowest that the device multiplies in hardware."""


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(SharedSettings):
    """How to prepare the data."""

    backbone: str = DEFAULT_BACKBONE
    """The frozen model: ARCHITECTURE:TAG or hf-hub:ID for open_clip, a transformers id, or a folder."""
    grouping: Literal["hard", "random", "file"] = "hard"
    """Which images share a group: those that the backbone confuses, random ones, or neighbours in the source."""
    group_size: int = bounded(32, 2, 4096)
    """Images in a group. A caption's negatives come from its own group."""
    num_passes: int = bounded(3, 1, 100)
    """How many different groupings of the images to make. The epochs take them in turn."""
    max_per_caption: int | None = bounded(None, 1)
    """The most images with one caption that a hard group may hold. Default: a quarter of the group."""
    mask_near_duplicates: bool = True
    """Treat re-encoded and resized copies as one picture, as identical files always are."""
    validation_share: float = bounded(0.1, 0, 0.5)
    """The share of the images that is held out for validation, unless the sources have a validation split."""
    max_validation_images: int = bounded(1000, 2)
    """The most images that --validation-share holds out."""
    max_bad_share: float = bounded(0.1, 0, 1)
    """Fail if more than this share of the images is missing, undecodable or without a caption."""
    keep_share: float = bounded(1.0, 0.001, 1)
    """The share of the groups to keep: those where the loss of --learner most exceeds that of --reference (JEST)."""
    learner: str | None = None
    """With --keep-share, the weaker model, as a model folder or a backbone. Default: the backbone alone."""
    reference: str | None = None
    """With --keep-share, the stronger model, as a model folder or a backbone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.keep_share < 1) != (self.reference is not None) or (self.learner and not self.reference):
            raise ElipError("Learnability selection needs both --keep-share below 1 and --reference.")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    scores: tuple[str, ...] | None = None
    """The scores that the model mixes: any of first_stage, prompts, late_interaction, adapter and hubness, and your own
    as module:Class. Default: those of the five that suit the backbone, or the first two with --fusion replace
    or add."""
    score_settings: ScoreSettings = field(default_factory=dict, hash=False)
    """Settings that belong to one score, in YAML, such as '{hubness: {max_clusters: 1024}}'."""
    attention: Literal["auto", "full", "readonly"] = "auto"
    """With `full`, as in the paper, the patches attend to the prompts. With `readonly` they do not, so their keys and
    values can be cached. `auto` is `readonly` wherever the backbone allows it."""
    prompt_entry: Literal["auto", "pooling", "tokens"] = "auto"
    """With `tokens`, as in the paper, the prompts join the image's tokens. With `pooling`, two prompts steer only the
    layer that pools the patches. `auto` is `pooling`, unless the attention is `full` or you set --prompt-layer,
    --num-prompts or --mapper."""
    prompt_layer: int | None = bounded(None, 0)
    """The block of the image encoder where prompt tokens enter, from 0. Default: five sixths of the way up, or two
    thirds for BLIP-2."""
    prompt_scale: float | None = bounded(None, 1e-3, 1e3)
    """The factor by which the mapper's output is multiplied. Default: 1, or 10 for SigLIP's prompt tokens."""
    num_prompts: int | None = bounded(None, 1, 256)
    """Prompt tokens for each query. Default: 4, or the 2 of the pooling layer."""
    mapper: str = "mlp"
    """The network that turns a query into prompts: `mlp`, or your own as module:Class."""
    hidden_size: int = bounded(768, 1, 65_536)
    """The width of the mapper's hidden layers."""
    mapper_init: Literal["torch", "truncated_normal"] = "torch"
    """The first weights for prompt tokens: PyTorch's default, or the paper's (standard deviation 0.02, zero biases)."""
    scale_input: bool = True
    """Give the mapper the text embedding at unit variance, where the paper gives it at unit length."""
    match_score: Literal["margin", "logit"] = "margin"
    """BLIP-2's score: the match logit minus the no-match logit, as in training, or alone, as in the paper."""
    top_k: int = bounded(20, 1)
    """Candidates that are re-ranked for each query in validation, and by default in evaluation and search."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(ModelSettings, SharedSettings):
    """The model, and how to train it."""

    loss: str = "infonce"
    """The prompts' loss: infonce (text to image), symmetric (CLIP's), sigmoid (SigLIP's), match (BLIP-2's), or your own
    as module:Class."""
    learn_temperature: bool = True
    """Learn the logit scale of the prompts' loss. Otherwise it is the backbone's own, capped at 100."""
    num_negatives: int | None = bounded(3, 1)
    """Negative images that the prompts score for each caption. None scores every image of the group."""
    negative_choice: Literal["hardest", "sampled"] = "hardest"
    """Take the negatives with the highest first-stage scores, or draw them from the softmax of those scores."""
    skip_hardest: int = bounded(0, 0)
    """How many of a caption's hardest negatives to leave out, since they may be unlabelled positives."""
    captions_per_image: int = bounded(5, 1)
    """The most captions of one image in a step. They are drawn anew in each step."""
    max_prompted_captions: int | None = bounded(40, 1)
    """The most captions of a group that train the prompts in a step. None uses all, as the other scores do."""
    train_match_head: bool = False
    """Also train BLIP-2's match head, as the paper's authors do."""
    prompt_dropout: float = bounded(0.0, 0, 0.95)
    """The dropout probability on the prompt tokens."""
    groups_per_step: int | None = bounded(None, 1)
    """Groups in one optimizer step, over all processes together. Default: 1 for small data, and up to 512 images' worth
    while an epoch keeps 600 steps."""
    epochs: int | None = bounded(None, 1)
    """Passes over the training images. Default: 3 for under 25,000 images, 2 for under 50,000, and otherwise 1."""
    min_steps: int = bounded(150, 0)
    """The fewest optimizer steps. Small data gets more epochs to reach them."""
    max_steps: int | None = bounded(None, 1)
    """Train for exactly this many steps, whatever --epochs and --min-steps say."""
    learning_rate: float | None = bounded(None, 0, 10)
    """AdamW's peak learning rate. Default: 0.001, rising to 0.002 as large data gets more groups in a step."""
    schedule: Literal["linear", "cosine"] = "linear"
    """How the learning rate falls to zero after the warm-up."""
    warmup_steps: int = bounded(20, 0)
    """Steps in which the learning rate rises to its peak. At most a tenth of the run is spent on them."""
    weight_decay: float = bounded(0.1, 0, 100)
    """AdamW's weight decay. Biases and logit scales have none."""
    max_gradient_norm: float | None = bounded(1.0, 1e-9)
    """The norm to which the gradient is clipped. None turns clipping off."""
    num_validations: int | None = bounded(None, 1)
    """Validations, spread evenly, with the last at the end. Default: one for every two epochs or 2,000 steps, but
    between 2 and 10."""
    selection: Literal["best", "last"] = "best"
    """Save the step with the best validation figures, or the last step."""
    fusion: Literal["tuned", "replace", "add"] = "tuned"
    """The final score: a mix with weights fitted on the validation images, the sum of all scores but the first stage
    (`replace`), or the sum of all (`add`)."""
    fallback: bool = True
    """With --fusion tuned, gate the scores: queries far from the training captions get the first stage's order."""
    chunk_size: int | None = bounded(None, 1)
    """The most pairs in the backbone at a time. It shrinks if memory runs out, and does not change the result."""
    cache_gb: float = bounded(DEFAULT_CACHE_GB, 0, 1e6)
    """Host memory for the images' KV caches, in GB for each process. Images that do not fit are encoded again."""
    checkpoint_minutes: float = bounded(10.0, 0)
    """Minutes between checkpoints. One is also written before each validation, and on SIGTERM."""
    keep_checkpoints: int = bounded(2, 1)
    """How many of the newest checkpoints to keep. All are removed when the run finishes."""
    trackers: tuple[str, ...] = ()
    """Accelerate's trackers, such as wandb or mlflow, to use beside TensorBoard."""


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainSettings, PrepareSettings):
    """One flat set of settings. `prepare` and `train` each read their part."""

    base: str = "fast"
    """The built-in recipe that this one started from."""
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The settings that the user's file or command named, even if it gave them their default values."""

    @property
    def chosen(self) -> frozenset[str]:
        """The settings that do not simply follow the defaults."""
        names = {setting.name for setting in fields(self)} - {"stated"}
        return self.stated | {name for name in names if getattr(self, name) != getattr(_DEFAULTS, name)}


_DEFAULTS = Recipe()
