"""Concept names as text embeddings, through prompt templates."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from elip.backbones import Backbone
from elip.backbones.open_clip_files import open_clip_file
from elip.data.feature_store import embed_texts


def expand(prompts: Sequence[str]) -> list[str]:
    """The templates, with the named sets written out."""
    if all("{}" in prompt for prompt in prompts):
        return list(prompts)
    published = open_clip_file("zero_shot_metadata")
    sets = {"ensemble": published.SIMPLE_IMAGENET_TEMPLATES, "openai": published.OPENAI_IMAGENET_TEMPLATES}
    return [template for p in prompts for template in ([make("{}") for make in sets[p]] if p in sets else [p])]


def embed_prompts(backbone: Backbone, names: Sequence[str], prompts: Sequence[str]) -> Tensor:
    """[names, templates, D]"""
    templates = expand(prompts)
    texts = [template.replace("{}", name) for name in names for template in templates]
    return embed_texts(backbone, texts).unflatten(0, (len(names), len(templates)))


def embed_names(backbone: Backbone, names: Sequence[str], prompts: Sequence[str]) -> Tensor:
    """CLIP's zero-shot weights [names, D]: the unit mean over the templates."""
    return F.normalize(embed_prompts(backbone, names, prompts).mean(1), dim=-1)
