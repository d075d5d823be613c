"""open_clip's models: its own ViT (CLIP) and its timm trunks (SigLIP, SigLIP 2)."""

import difflib
import json
from pathlib import Path
from typing import Any

import open_clip
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from open_clip.constants import HF_SAFE_WEIGHTS_NAME, HF_WEIGHTS_NAME
from torch import nn
from transformers.initialization import no_init_weights

from elip.backbones.activations import Activation
from elip.backbones.base import Backbone, unsupported
from elip.backbones.encoders import Stem, TextEncoder
from elip.backbones.heads import AttentionPoolHead, ClassTokenHead, Head
from elip.backbones.images import Preprocessing
from elip.backbones.layers import Affine, Block, FeedForward, Weights, scaled, split
from elip.backbones.preprocessing_configs import convert_open_clip_config
from elip.backbones.tokenizer_checks import translate_tokenizer_errors
from elip.backbones.tokenizing import clip_tokenize
from elip.errors import ElipError
from elip.storage.paths import is_dir

CONFIG_FILE = "open_clip_config.json"
_ACTIVATIONS: dict[str, Activation] = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}

# Settings that the adapter reproduces. Any other must be at the library's default, so that an option
# we have never seen is refused and not silently ignored.
_SHARED_SETTINGS = {"layers", "width", "mlp_ratio", "ls_init_value", "act_kwargs", "norm_kwargs"}
_VISION_SETTINGS = _SHARED_SETTINGS | {
    *("image_size", "patch_size", "head_width", "patch_dropout", "no_ln_pre", "pos_embed_type"),
    *("final_ln_after_pool", "timm_model_name", "timm_model_pretrained", "timm_pool", "timm_proj"),
    *("timm_drop", "timm_drop_path", "timm_model_kwargs"),
}
_TIMM_SETTINGS = {"img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "act_layer"}
_TEXT_SETTINGS = _SHARED_SETTINGS | {
    *("context_length", "vocab_size", "heads", "hf_tokenizer_name", "tokenizer_kwargs"),
    *("no_causal_mask", "pool_type", "proj_bias", "proj_type", "pad_id"),
}


def get_repo_id(name: str) -> str:
    """Returns the hub repository of the weights. An unsupported built-in model is rejected here, before any request."""
    prefix, _, suffix = name.partition(":")
    if prefix == "hf-hub":
        return suffix
    architecture = prefix.replace("/", "-")
    check_architecture(name, _built_in_config(name, architecture, suffix))
    location = open_clip.get_pretrained_cfg(architecture, suffix).get("hf_hub", "")
    if not location.endswith("/"):
        raise unsupported(name, "its weights are not in a hub repository of their own")
    return location.removesuffix("/")


def load_library_model(name: str, revision: str | None = None, token: str | None = None) -> tuple[Any, Any]:
    """open_clip's own fp32 model and tokenizer, with the activation that the weights need.

    The files are downloaded here, because open_clip's loader takes neither a revision nor a token.
    """
    repo_id = None if is_dir(name) else get_repo_id(name)
    hub_options: dict[str, Any] = {"revision": revision, "token": token}
    prefix, _, tag = name.partition(":")
    options: dict[str, Any] = {}
    if repo_id and prefix != "hf-hub":
        architecture = prefix.replace("/", "-")
        config, tag_config = open_clip.get_model_config(architecture), open_clip.get_pretrained_cfg(architecture, tag)
        options = {
            "pretrained": _download_weights(repo_id, hub_options),
            "force_quick_gelu": tag_config.get("quick_gelu", False),
            "force_preprocess_cfg": tag_config,
        }
    else:
        directory = Path(hf_hub_download(repo_id, CONFIG_FILE, **hub_options)).parent if repo_id else Path(name)
        architecture = f"local-dir:{directory}"
        config = json.loads((directory / CONFIG_FILE).read_bytes())["model_cfg"]
        check_architecture(name, config)
        if repo_id:
            _download_weights(repo_id, hub_options)
    with no_init_weights():  # every weight is about to be loaded, strictly
        model = open_clip.create_model(architecture, require_pretrained=True, **options)
    with translate_tokenizer_errors(name):
        if repo_id and config["text_cfg"].get("hf_tokenizer_name"):
            tokenizer = _load_hub_tokenizer(config["text_cfg"], repo_id, revision, token)
        else:
            tokenizer = open_clip.get_tokenizer(architecture)
    return model.eval().requires_grad_(False), tokenizer


def _download_weights(repo_id: str, hub_options: dict[str, Any]) -> str:
    try:
        return hf_hub_download(repo_id, HF_SAFE_WEIGHTS_NAME, **hub_options)
    except EntryNotFoundError:
        return hf_hub_download(repo_id, HF_WEIGHTS_NAME, **hub_options)


def _load_hub_tokenizer(text_config: dict[str, Any], repo_id: str, revision: str | None, token: str | None) -> Any:
    """`revision` belongs to `repo_id`, the repository of the weights, which need not be the tokenizer's."""
    tokenizer_repo_id = text_config["hf_tokenizer_name"]
    options = text_config.get("tokenizer_kwargs", {}) | {
        "context_length": text_config.get("context_length", open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH),
        "revision": revision if tokenizer_repo_id == repo_id else None,
        "token": token,
        "trust_remote_code": False,
    }
    return open_clip.tokenizer.HFTokenizer(tokenizer_repo_id, **options)


def _built_in_config(name: str, architecture: str, tag: str) -> dict[str, Any]:
    if architecture not in open_clip.list_models():
        close = difflib.get_close_matches(architecture, open_clip.list_models()) or ["ViT-B-32"]
        raise ElipError(f"Unknown backbone '{name}': open_clip has no '{architecture}'. Try {', '.join(close)}.")
    if not open_clip.get_pretrained_cfg(architecture, tag):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise ElipError(f"Unknown backbone '{name}': write {architecture}:TAG. Its tags are: {tags}.")
    return open_clip.get_model_config(architecture)


def check_architecture(name: str, config: dict[str, Any]) -> None:
    """Refuse, before any weights are fetched, what the adapter would not compute exactly."""
    vision, text = config.get("vision_cfg"), config.get("text_cfg")
    if not vision or not text or "multimodal_cfg" in config:
        raise unsupported(name, "it is not a plain image-text dual encoder")
    if isinstance(vision.get("layers"), list | tuple):
        raise unsupported(name, "its image tower is a ResNet")
    if trunk := vision.get("timm_model_name"):
        if "naflex" in trunk:
            raise unsupported(name, "NaFlex towers have no fixed resolution")
        if "rope" in trunk or trunk.startswith(("eva02", "vit_pe")):
            raise unsupported(name, f"its image tower ({trunk}) uses rotary positions")
        is_siglip = trunk.startswith("vit_") and "siglip" in trunk
        if not is_siglip or (vision.get("timm_pool"), vision.get("timm_proj")) != ("map", "none"):
            raise unsupported(name, f"its image tower ({trunk}) is not a SigLIP ViT")
    for tower, settings, known, defaults in (
        ("image", vision.get("timm_model_kwargs") or {}, _TIMM_SETTINGS, None),
        ("image", vision, _VISION_SETTINGS, open_clip.CLIPVisionCfg()),
        ("text", text, _TEXT_SETTINGS, open_clip.CLIPTextCfg()),
    ):
        for key, value in settings.items():
            if key not in known and value != getattr(defaults, key, None):
                raise unsupported(name, f"its {tower} tower sets {key}={value}")
    reading = (text.get("pool_type", "argmax"), text.get("no_causal_mask", False))
    if reading not in (("argmax", False), ("last", True)) or text.get("proj_type", "linear") != "linear":
        raise unsupported(name, "its text tower pools in neither CLIP's nor SigLIP's way")


def adapt(name: str, model: Any, tokenizer: Any) -> Backbone:
    visual = model.visual
    preprocessing = convert_open_clip_config(name, visual.preprocess_cfg)
    stem, blocks, head = (
        _timm_tower(visual.trunk, preprocessing) if hasattr(visual, "trunk") else _own_tower(visual, preprocessing)
    )
    text = getattr(model, "text", model)
    projection = text.text_projection
    projection = projection if isinstance(projection, nn.Linear) else Weights(projection.T)
    return Backbone(
        name=name,
        stem=stem,
        blocks=blocks,
        head=head,
        tokenize=clip_tokenize(tokenizer) if _cleans_only_case(tokenizer) else tokenizer,
        text=TextEncoder(
            embedding=text.token_embedding,
            positions=text.positional_embedding,
            blocks=map(_own_block, text.transformer.resblocks),
            norm=text.ln_final,
            projection=projection,
            # open_clip reads a causal tower at the highest token id, which is the end marker.
            end_token=None if text.attn_mask is None else int(tokenizer([""]).max()),
        ),
        embedding_size=len(projection.weight),
        logit_scale=model.logit_scale.exp().item(),
    )


def _cleans_only_case(tokenizer: Any) -> bool:
    """Whether this is CLIP's usual tokenizer, which does nothing to plain ASCII text but put it in lower case."""
    is_simple = type(tokenizer) is open_clip.SimpleTokenizer and tokenizer.reduction_fn is None
    return is_simple and tokenizer.clean_fn(" A_b,  C ") == "a_b, c"


def _activation(module: nn.Module) -> Activation:
    kind = "GELUTanh" if getattr(module, "approximate", None) == "tanh" else type(module).__name__
    if kind not in _ACTIVATIONS:
        raise ValueError(f"the activation {kind} is not supported")
    return _ACTIVATIONS[kind]


def _with_layer_scale(layer: Affine, scale: nn.Module) -> Affine:
    return scaled(layer, scale.get_parameter("gamma")) if hasattr(scale, "gamma") else layer


def _own_block(block: Any) -> Block:
    query, key, value = split(Weights(block.attn.in_proj_weight, block.attn.in_proj_bias), 3)
    contract = _with_layer_scale(block.mlp.c_proj, block.ls_2)
    return Block(
        norm=block.ln_1,
        query=query,
        key=key,
        value=value,
        output=_with_layer_scale(block.attn.out_proj, block.ls_1),
        feed_forward=FeedForward(block.ln_2, block.mlp.c_fc, contract, _activation(block.mlp.gelu)),
        num_heads=block.attn.num_heads,
    )


def _own_tower(visual: Any, preprocessing: Preprocessing) -> tuple[Stem, list[Block], Head]:
    stem = Stem(
        preprocessing=preprocessing,
        convolution=visual.conv1,
        positions=visual.positional_embedding,
        class_token=visual.class_embedding,
        norm=visual.ln_pre,
    )
    blocks = [_own_block(block) for block in visual.transformer.resblocks]
    return stem, blocks, ClassTokenHead(visual.ln_post, Weights(visual.proj.T))


def _timm_feed_forward(norm: nn.Module, mlp: Any) -> FeedForward:
    return FeedForward(norm, mlp.fc1, mlp.fc2, _activation(mlp.act))


def _timm_block(block: Any) -> Block:
    query, key, value = split(block.attn.qkv, 3)
    return Block(
        norm=block.norm1,
        query=query,
        key=key,
        value=value,
        output=block.attn.proj,
        feed_forward=_timm_feed_forward(block.norm2, block.mlp),
        num_heads=block.attn.num_heads,
    )


def _timm_tower(trunk: Any, preprocessing: Preprocessing) -> tuple[Stem, list[Block], Head]:
    pool = trunk.attn_pool
    key, value = split(pool.kv, 2)
    head = AttentionPoolHead(
        norm=trunk.norm,
        pool_query=pool.latent,
        query=pool.q,
        key=key,
        value=value,
        output=pool.proj,
        feed_forward=_timm_feed_forward(pool.norm, pool.mlp),
        num_heads=pool.num_heads,
    )
    stem = Stem(preprocessing=preprocessing, convolution=trunk.patch_embed.proj, positions=trunk.pos_embed)
    return stem, [_timm_block(block) for block in trunk.blocks], head
