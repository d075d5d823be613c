"""`elip import`: the ELIP authors' released checkpoints, as model folders.

A checkpoint holds the whole model. Only its mapper (and ELIP-B's match head) is kept, so every other
weight is first checked against the public backbone that the model folder will name.
"""

import os
import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from elip.backbones import load_with_library_model
from elip.backbones.layers import Activation
from elip.errors import ElipError, first_few, first_line
from elip.model.folders import CONFIG, WEIGHTS
from elip.model.fusion import fixed_fusion
from elip.recipes import load_recipe
from elip.reranker import Reranker
from elip.storage.outputs import Output
from elip.storage.paths import is_file

Weights = dict[str, Tensor]


class Variant(NamedTuple):
    title: str
    recipe: str
    prefix: str
    text_size: int
    activation: Activation


VARIANTS = (
    Variant("ELIP-C", "elip_c", "visual.transformer.vpt_generator.", 512, "gelu"),
    Variant("ELIP-S", "elip_s", "visual.trunk.vpt_generator.", 1152, "gelu"),
    Variant("ELIP-S-2", "elip_s2", "visual.trunk.vpt_generator.", 1536, "gelu_tanh"),
    Variant("ELIP-B", "elip_b", "vpt_generator.", 256, "gelu"),
)
EXPERIMENTS = {"vpt_generator_deep": "one mapper per block", "prompt_proj": "a projection after the mapper"}
MAPPER_KEYS = {f"{layer}.{part}" for layer in (0, 2, 4) for part in ("weight", "bias")}

# LAVIS's names for BLIP-2's weights, and transformers'.
_LAVIS_NAMES = (
    (r"^visual_encoder\.cls_token", "vision_model.embeddings.class_embedding"),
    (r"^visual_encoder\.pos_embed", "vision_model.embeddings.position_embedding"),
    (r"^visual_encoder\.patch_embed\.proj", "vision_model.embeddings.patch_embedding"),
    (r"^visual_encoder\.blocks", "vision_model.encoder.layers"),
    (r"\.norm(\d)\.", r".layer_norm\1."),
    (r"\.attn\.proj\.", ".self_attn.projection."),
    (r"\.attn\.", ".self_attn."),
    (r"^ln_vision", "vision_model.post_layernorm"),
    (r"^Qformer\.bert\.embeddings\.LayerNorm", "qformer.layernorm"),
    (r"^Qformer\.bert\.embeddings", "embeddings"),
    (r"^Qformer\.bert", "qformer"),
    (r"attention\.self\.", "attention.attention."),
    (r"^(vision|text)_proj\.", r"\1_projection."),
)
# open_clip's trainer stores its learning rate as a NumPy number. Arrays, and types that hold objects, stay refused.
_numpy_scalar = np.float64().__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [
    _numpy_scalar,
    (_numpy_scalar, "numpy.core.multiarray.scalar"),  # its name before NumPy 2
    np.dtype,
    *(type(np.dtype(kind)) for kind in (np.float64, np.float32, np.int64)),
]
# No score depends on these, and the authors' training clamps the scale.
_UNUSED = re.compile(r"^(logit_scale|logit_bias|temp|Qformer\.cls\..*|.*position_ids)$")
_BLIP2_POSITIONS = "vision_model.embeddings.position_embedding"


def import_checkpoint(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    backbone: str | None = None,
    overwrite: bool = False,
) -> str:
    """Write the model folder, and return the variant's name."""
    path = Path(checkpoint)
    Output(Path(out), (WEIGHTS, CONFIG), overwrite).check()
    weights = _read(path)
    variant = _recognise(path, weights)
    mapper = {
        key.removeprefix(variant.prefix): weights.pop(key) for key in list(weights) if key.startswith(variant.prefix)
    }
    if mapper.keys() != MAPPER_KEYS:
        raise _experimental(
            path, f"a mapper with the weights {', '.join(sorted(mapper))}, not the paper's three layers"
        )
    hidden_size, text_size = mapper["0.weight"].shape
    if text_size == 2 * variant.text_size:
        raise _experimental(path, "a mapper of doubled input width")

    recipe = load_recipe(variant.recipe)
    frozen, library_model = load_with_library_model(backbone or recipe.backbone)
    if text_size == variant.text_size and frozen.spec.activation != variant.activation:
        raise ElipError(
            f"{variant.title} was trained on a tower with {variant.activation}, and '{frozen.spec.name}' has "
            f"{frozen.spec.activation}. Name the paper's backbone with --backbone."
        )
    if variant.recipe == "elip_b":
        weights = _from_lavis(weights)
    _check_frozen(path, weights, library_model.state_dict(), frozen.spec.name)

    num_prompts = max(1, len(mapper["4.weight"]) // frozen.stem.width)
    settings = replace(recipe, hidden_size=hidden_size, num_prompts=num_prompts, mapper_init="torch")
    model = Reranker(frozen, settings, fixed_fusion(recipe.fusion, recipe.scores or ()))
    prompts: Any = model.scores["prompts"]
    for key, expected in prompts.mapper.state_dict().items():
        if mapper[key].shape != expected.shape or not mapper[key].isfinite().all():
            raise ElipError(
                f"{path}: {variant.prefix}{key} has the shape {tuple(mapper[key].shape)}. "
                f"It must be {tuple(expected.shape)} and finite to fit '{frozen.spec.name}'."
            )
    prompts.mapper.load_state_dict(mapper)
    if prompts.match_head is not None:
        prompts.match_head.copy_(torch.cat([weights["itm_head.weight"], weights["itm_head.bias"][:, None]], 1))
    model.save(out, overwrite=overwrite)
    return variant.title


def _read(path: Path) -> Weights:
    if not is_file(path):
        raise ElipError(f"{path} is not a file. docs/paper.md lists the authors' downloads.")
    try:
        with torch.serialization.safe_globals(_NUMPY_NUMBERS):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ElipError(
            f"{path} holds more than tensors and plain values, and is not opened, as that could run code."
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise ElipError(f"{path} is not a whole PyTorch checkpoint: {first_line(error)} Download it again.") from error
    weights = content.get("state_dict", content.get("model", content)) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise ElipError(f"{path} holds no model weights under `state_dict` or `model`. Use a released ELIP file.")
    return {str(key).removeprefix("module."): value for key, value in weights.items()}


def _experimental(path: Path, design: str) -> ElipError:
    return ElipError(f"{path} is one of the authors' experimental variants, with {design}. Use a released ELIP file.")


def _recognise(path: Path, weights: Weights) -> Variant:
    for mark, design in EXPERIMENTS.items():
        if any(mark in key for key in weights):
            raise _experimental(path, f"{design} ({mark})")
    matching = [variant for variant in VARIANTS if any(key.startswith(variant.prefix) for key in weights)]
    if not matching:
        raise ElipError(f"{path} has no prompt mapper (vpt_generator), so it is not ELIP-C, S, S-2 or B.")
    first_layer = weights.get(f"{matching[0].prefix}0.weight")
    if first_layer is None or first_layer.ndim != 2:
        raise _experimental(path, "a mapper that is not the paper's three layers")
    return next((variant for variant in matching if variant.text_size == first_layer.shape[1]), matching[0])


def _from_lavis(weights: Weights) -> Weights:
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in _LAVIS_NAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    # EVA has no key bias, and stores the other two apart.
    for block in [key.removesuffix("q_bias") for key in renamed if key.endswith(".q_bias")]:
        if f"{block}v_bias" in renamed:
            query, value = renamed.pop(f"{block}q_bias"), renamed.pop(f"{block}v_bias")
            renamed[f"{block}qkv.bias"] = torch.cat([query, torch.zeros_like(query), value])
    return renamed


def _check_frozen(path: Path, found: Weights, expected: Weights, backbone: str) -> None:
    problems = []
    for key in sorted(key for key in found.keys() | expected.keys() if not _UNUSED.match(key)):
        if key not in found:
            problems.append(f"{key} is missing")
        elif key not in expected:
            problems.append(f"{key} is unknown, perhaps from an experimental variant (late fusion, a pool, tuned text)")
        elif found[key].shape != expected[key].shape:
            # The authors' loader resizes this table, so it may be stored at another resolution.
            if key != _BLIP2_POSITIONS or found[key].shape[-1] != expected[key].shape[-1]:
                problems.append(f"{key} has the shape {tuple(found[key].shape)}, not {tuple(expected[key].shape)}")
        # The tolerance allows for either copy having passed through fp16.
        elif not key.startswith("itm_head.") and not torch.allclose(
            found[key].float(), expected[key], rtol=2e-3, atol=1e-5
        ):
            problems.append(f"{key} has other values")
    if problems:
        raise ElipError(
            f"{path} was not trained on a frozen '{backbone}'. If you have its backbone, name it with --backbone:"
            f"{first_few(problems, len(problems))}"
        )
