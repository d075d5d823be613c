"""A model's card, in the Hugging Face hub's form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from elip.storage.paths import exists

CARD = "README.md"
MARK = "<!-- elip writes this file anew with the model, unless you remove this line. -->"


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a model was made. It names no folder, since it is shared with the model."""

    recipe: str
    sources: list[str]
    images: int
    captions: int
    validation_images: int
    steps: int
    fine_tuned: bool
    first_stage: dict[str, float] | None = None
    reranked: dict[str, float] | None = None
    gain_intervals: dict[str, tuple[float, float]] | None = None
    """Given when the figures are cross-fitted, so that the choice of the step and the mix has not seen them."""


def is_ours(path: Path) -> bool:
    """A card that the user wrote, or took over, is left alone."""
    return not exists(path) or MARK.encode() in path.read_bytes()


def card_text(
    backbone: str,
    scores: Mapping[str, str],
    fusion: str,
    training: Training | None,
    *,
    backbone_revision: str | None = None,
    custom_classes: Sequence[str] = (),
) -> str:
    """`scores` holds a sentence on each score, by its name. `custom_classes` are `module:Class` names."""
    is_local = Path(backbone).is_absolute()
    base = backbone.removeprefix("hf-hub:")
    lines = ["---", "library_name: elip", "tags: [elip, image-text-retrieval, reranker]"]
    lines += [] if is_local or ":" in base else [f"base_model: {base}", "base_model_relation: adapter"]
    facts = {"Backbone, frozen and not included": _code(Path(backbone).name if is_local else backbone)}
    if backbone_revision:
        facts["Backbone revision"] = _code(backbone_revision)
    facts |= {_code(name): sentence for name, sentence in scores.items()} | {"Final score": _code(fusion)}
    if custom_classes:
        class_names = ", ".join(map(_code, custom_classes))
        facts["Custom code, not included"] = f"{class_names}. Loading imports it, and requires `trust_code=True`."
    if training:
        start = ", from an earlier model" if training.fine_tuned else ""
        sizes = f"{training.images:,} images with {training.captions:,} captions"
        facts |= {"Recipe": f"{_code(training.recipe)}, {training.steps:,} steps{start}"}
        facts |= {"Data": f"{sizes}, from {', '.join(map(_code, training.sources))}"}
    lines += ["---", MARK, "", "# A text-to-image re-ranker", ""]
    lines += ["Light scores on a frozen backbone, after ELIP (arXiv:2502.15682).", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    if training and training.first_stage and training.reranked:
        intervals = {n: f"{low:+.1f} to {high:+.1f}" for n, (low, high) in (training.gain_intervals or {}).items()}
        note = "The step and the score's weights were chosen on them, so expect less on other images."
        note = "Each is scored with a step and weights that were chosen without it." if intervals else note
        lines += ["", f"On {training.validation_images:,} validation images of that data, in percent. {note}", ""]
        lines += ["| | First stage | Re-ranked | 95% interval of the gain |", "|---|---|---|---|"]
        for name, before in training.first_stage.items():
            lines.append(f"| {name} | {before:.1f} | {training.reranked[name]:.1f} | {intervals.get(name, '')} |")
    arguments = '"OWNER/NAME", trust_code=True' if custom_classes else '"OWNER/NAME"'
    usage = ["from elip import Reranker", "", f"model = Reranker.load({arguments})  # or the path of this folder"]
    usage += ['model.rank("a dog catching a ball", ["1.jpg", "2.jpg"])']
    return "\n".join([*lines, "", "```python", *usage, "```", ""])


def _code(text: str) -> str:
    """A name stays text, whatever markup it holds."""
    return f"`{' '.join(text.replace('`', ' ').split())}`"
