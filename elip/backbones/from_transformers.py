"""transformers' CLIP, SigLIP, fixed-resolution SigLIP 2 and BLIP-2."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor, nn

from elip.backbones.activations import Activation
from elip.backbones.base import Backbone, unsupported
from elip.backbones.blip2 import MAX_WORDS, Blip2Backbone
from elip.backbones.encoders import Stem, TextEncoder
from elip.backbones.heads import AttentionPoolHead, ClassTokenHead
from elip.backbones.images import Preprocessing
from elip.backbones.layers import Affine, Block, FeedForward, Weights, split
from elip.backbones.preprocessing_configs import convert_image_processor
from elip.backbones.tokenizer_checks import make_tokenizer_error, translate_tokenizer_errors
from elip.errors import ElipError
from elip.storage.hub import without_loading_bar

_MODEL_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel", "blip-2": "Blip2ForImageTextRetrieval"}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_LEGACY_EOS_TOKEN_ID = 2
"""Older CLIP configs have this value, whatever their tokenizer's is."""


def adapt(name: str, model: Any, tokenizer: Any, processor: Any) -> Backbone:
    family = {"clip": _clip, "siglip": _siglip, "blip-2": _blip2}[model.config.model_type]
    preprocessing = convert_image_processor(name, processor, model.config.vision_config.image_size)
    return family(name, model, tokenizer, preprocessing)


def get_repo_id(name: str) -> str:
    return name


def load_library_model(name: str, revision: str | None = None, token: str | None = None) -> tuple[Any, Any, Any]:
    """transformers' own fp32 model, tokenizer and image processor."""
    options: dict[str, Any] = {"revision": revision or "main", "token": token, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    check_architecture(name, config)
    model_class = getattr(transformers, _MODEL_CLASSES[config.model_type])
    with without_loading_bar():
        model, report = model_class.from_pretrained(name, dtype="float32", output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ElipError(f"The backbone '{name}' has no weights for {missing[0]}. Use a whole checkpoint.")
    with translate_tokenizer_errors(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
    return model.eval().requires_grad_(False), tokenizer, processor


def check_architecture(name: str, config: Any) -> None:
    """Refuse, before any weights are fetched, what the adapter would not compute exactly."""
    if config.model_type == "siglip2":
        raise unsupported(name, "NaFlex towers have no fixed resolution")
    if config.model_type not in _MODEL_CLASSES:
        raise unsupported(name, f"it is a '{config.model_type}' model")
    is_blip2 = config.model_type == "blip-2"
    if is_blip2 and not config.qformer_config.use_qformer_text_input:
        raise unsupported(name, "it is a captioning BLIP-2, without the match head of the blip2-itm models")
    for tower in [config.vision_config] if is_blip2 else [config.vision_config, config.text_config]:
        if tower.hidden_act not in _ACTIVATIONS:
            raise unsupported(name, f"it uses the activation '{tower.hidden_act}'")


def _tokenize_to(tokenizer: Any, length: int) -> Callable[[list[str]], Tensor]:
    # All these models were trained on lower-case text padded on the right, but not every tokenizer
    # knows. SigLIP reads the padding, so the length must not depend on the batch.
    def tokenize(texts: list[str]) -> Tensor:
        options = {"padding": "max_length", "padding_side": "right", "truncation": True, "max_length": length}
        return tokenizer([text.lower() for text in texts], return_tensors="pt", **options).input_ids

    return tokenize


def _feed_forward(norm: nn.Module, mlp: Any) -> FeedForward:
    return FeedForward(norm, mlp.fc1, mlp.fc2, _ACTIVATIONS[mlp.config.hidden_act])


def _block(layer: Any) -> Block:
    attention = layer.self_attn
    if hasattr(attention, "qkv"):
        query, key, value, output = *split(attention.qkv, 3), attention.projection
    else:
        query, key, value, output = attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj
    return Block(
        norm=layer.layer_norm1,
        query=query,
        key=key,
        value=value,
        output=output,
        feed_forward=_feed_forward(layer.layer_norm2, layer.mlp),
        num_heads=attention.num_heads,
    )


def _dual_encoder(
    name: str, model: Any, tokenizer: Any, projection: Affine, end_token: int | None, **image_parts: Any
) -> Backbone:
    text = model.text_model
    positions = text.embeddings.position_embedding.weight
    return Backbone(
        name=name,
        blocks=map(_block, model.vision_model.encoder.layers),
        tokenize=_tokenize_to(tokenizer, len(positions)),
        text=TextEncoder(
            embedding=text.embeddings.token_embedding,
            positions=positions,
            blocks=map(_block, text.encoder.layers),
            norm=text.final_layer_norm,
            projection=projection,
            end_token=end_token,
        ),
        embedding_size=len(projection.weight),
        logit_scale=model.logit_scale.exp().item(),
        **image_parts,
    )


def _clip(name: str, model: Any, tokenizer: Any, preprocessing: Preprocessing) -> Backbone:
    expected_id = model.config.text_config.eos_token_id
    if tokenizer.eos_token_id is None or expected_id not in (tokenizer.eos_token_id, _LEGACY_EOS_TOKEN_ID):
        reason = f"its eos_token_id is {tokenizer.eos_token_id}, and the model's is {expected_id}"
        raise make_tokenizer_error(name, reason)
    vision = model.vision_model
    stem = Stem(
        preprocessing=preprocessing,
        convolution=vision.embeddings.patch_embedding,
        positions=vision.embeddings.position_embedding.weight,
        class_token=vision.embeddings.class_embedding,
        norm=vision.pre_layrnorm,
    )
    head = ClassTokenHead(vision.post_layernorm, model.visual_projection)
    return _dual_encoder(name, model, tokenizer, model.text_projection, tokenizer.eos_token_id, stem=stem, head=head)


def _siglip(name: str, model: Any, tokenizer: Any, preprocessing: Preprocessing) -> Backbone:
    vision, pool = model.vision_model, model.vision_model.head
    stem = Stem(
        preprocessing=preprocessing,
        convolution=vision.embeddings.patch_embedding,
        positions=vision.embeddings.position_embedding.weight,
    )
    query, key, value = split(Weights(pool.attention.in_proj_weight, pool.attention.in_proj_bias), 3)
    head = AttentionPoolHead(
        norm=vision.post_layernorm,
        pool_query=pool.probe,
        query=query,
        key=key,
        value=value,
        output=pool.attention.out_proj,
        feed_forward=_feed_forward(pool.layernorm, pool.mlp),
        num_heads=pool.attention.num_heads,
    )
    return _dual_encoder(name, model, tokenizer, model.text_model.head, None, stem=stem, head=head)


def _blip2(name: str, model: Any, tokenizer: Any, preprocessing: Preprocessing) -> Backbone:
    vision = model.vision_model
    stem = Stem(
        preprocessing=preprocessing,
        convolution=vision.embeddings.patch_embedding,
        positions=vision.embeddings.position_embedding,
        class_token=vision.embeddings.class_embedding,
    )
    return Blip2Backbone(
        name=name,
        stem=stem,
        blocks=map(_block, vision.encoder.layers),
        model=model,
        tokenize=_tokenize_to(tokenizer, MAX_WORDS),
        pad_token=tokenizer.pad_token_id,
    )
