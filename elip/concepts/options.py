"""The settings of REAL's steps. Kept apart from them so that `--help` need not import torch."""

from dataclasses import dataclass
from typing import Literal

from elip.errors import ElipError
from elip.recipes.settings import Settings, SharedSettings, bounded

MIN_CANDIDATES = 2000
FILTER_PROMPTS = ("a photo of a {}.",)
"""REAL filters synonyms through this one template."""


@dataclass(frozen=True, kw_only=True)
class LanguageOptions:
    """The language model."""

    llm: str | None = None
    """A transformers id or folder, run on this machine. With --endpoint: the model's name there."""
    endpoint: str | None = None
    """The base URL of an OpenAI-compatible server."""
    api_key_env: str | None = None
    """The environment variable that holds the key for --endpoint. Default: OPENAI_API_KEY for https://api.openai.com,
    and no key for any other endpoint."""
    domain: str = ""
    """What kind of thing the concepts are, such as `flower`. It is added to the questions that --llm is asked."""

    def hint(self, definition: str) -> str:
        """What follows a concept's name in a question."""
        return f" ({hints})" if (hints := "; ".join(filter(None, (self.domain, definition)))) else ""

    def __post_init__(self) -> None:
        if self.endpoint is not None and not (self.llm and self.endpoint.lower().startswith(("http://", "https://"))):
            raise ElipError("--endpoint takes a URL such as http://localhost:8000/v1, and needs --llm for the model.")
        if self.api_key_env is not None and self.endpoint is None:
            raise ElipError("--api-key-env requires --endpoint.")


@dataclass(frozen=True, kw_only=True)
class MatchOptions(Settings):
    """How captions are matched."""

    plurals: bool = False
    """Also match each synonym's English plural."""
    context: str | None = None
    """A word or phrase that a caption must hold as well, such as `satellite`."""


@dataclass(frozen=True, kw_only=True)
class CountOptions(MatchOptions):
    """How captions are matched and judged."""

    num_judged: int = bounded(100, 1, 10_000)
    """How many of each concept's matching captions --llm judges for relevance."""
    seed: int = bounded(0, 0, 2**32 - 1)
    """The seed that draws the matches which --llm judges."""
    device: str | None = None
    """Where --llm runs: cpu, cuda or cuda:N. Default: the first GPU, or the CPU on a machine without one."""


@dataclass(frozen=True, kw_only=True)
class BalanceOptions(MatchOptions):
    """The balanced subset. Counted concepts are matched with the --plurals and --context of their counts."""

    per_concept: int = bounded(100, 1)
    """Images kept for each concept."""
    max_candidates: int | None = bounded(None, 1)
    """How many of a concept's matching captions are drawn at random and ranked. Default: 2,000, or four times
    --per-concept if that is more."""

    @property
    def num_candidates(self) -> int:
        return self.max_candidates or max(MIN_CANDIDATES, 4 * self.per_concept)


@dataclass(frozen=True, kw_only=True)
class EncoderOptions(SharedSettings):
    """The frozen model."""

    backbone: str | None = None
    """An open_clip or transformers name, or a folder. Default: that of --classifier, or else SigLIP 2 B/16."""
    device: str | None = None
    """cpu, cuda or cuda:N. Default: the first GPU, or the CPU on a machine without one."""
    prompts: tuple[str, ...] = ("ensemble",)
    """Templates with {} for the name, `ensemble` for the 7 that CLIP's authors selected, or `openai` for all 80."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prompts or not all("{}" in prompt or prompt in ("ensemble", "openai") for prompt in self.prompts):
            raise ElipError("Each of --prompts is `ensemble`, `openai`, or a template with {} where the name goes.")


Method = Literal["zero-shot", "real-prompt", "real-linear"]
