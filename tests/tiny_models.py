"""Small random models of every family, saved as their libraries save real ones."""

import json
import zlib

import open_clip
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from elip.cli import scenes

SIZE = 32
DEPTH = 3
OPEN_CLIP = ("open_clip", "open_clip_siglip")
DUAL_ENCODERS = (*OPEN_CLIP, "clip", "siglip")
FAMILIES = (*DUAL_ENCODERS, "blip2")
PAPER_RECIPES = dict(zip(FAMILIES, ("elip_c", "elip_s", "elip_c", "elip_s2", "elip_b"), strict=True))
WORDS = sorted({word for scene in scenes.all_scenes() for text in scenes.captions(scene) for word in text.split()})


def build(family, folder, portable=False):
    """A `portable` model's weights do not depend on the random numbers that its library drew to initialise it."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(FAMILIES.index(family))
    (_open_clip if family in OPEN_CLIP else _transformers)(family, folder, portable)
    return str(folder)


def build_language_model(folder):
    """It answers yes to everything."""
    tokenizer = _tokenizer(["yes"])
    size = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": len(tokenizer), "bos_token_id": 2, "eos_token_id": 3}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size))
    model.transformer.ln_f.bias.data.fill_(10)
    model.lm_head.weight.data[-1] = 1
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def _randomize(model, portable):
    """Libraries start with zero biases, unit norms and near-blind towers, which would hide mistakes."""
    for name, parameter in model.named_parameters():
        if "logit" in name:
            continue
        if portable:
            torch.manual_seed(zlib.crc32(name.encode()))
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "gamma"))
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 and name.endswith("weight") else 0.2
        parameter.data.normal_(float(is_gain), spread)


def _open_clip(family, folder, portable):
    text = {"context_length": 16, "width": 24, "heads": 2, "layers": 2}
    if family == "open_clip":
        vision = {
            "image_size": SIZE,
            "patch_size": 8,
            "width": 48,
            "head_width": 16,
            "layers": DEPTH,
            "ls_init_value": 0.5,
        }
        config = {"embed_dim": 20, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
        preprocess = {}
    else:
        # 32 is no multiple of 7, as 384 is none of SO400M's 14.
        trunk = {"img_size": SIZE, "patch_size": 7, "embed_dim": 32, "depth": DEPTH, "num_heads": 2}
        vision = {"image_size": SIZE, "timm_model_name": "vit_base_patch16_siglip_224", "timm_model_kwargs": trunk}
        vision |= {"timm_pool": "map", "timm_proj": "none"}
        text |= {"no_causal_mask": True, "pool_type": "last", "proj_bias": True, "act_kwargs": {"approximate": "tanh"}}
        config = {"embed_dim": 32, "custom_text": True, "init_logit_bias": -10, "vision_cfg": vision, "text_cfg": text}
        preprocess = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    model = open_clip.create_model(f"local-dir:{folder}")
    _randomize(model, portable)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")


def _tokenizer(words=WORDS):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "<s>", "</s>", *words])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 2), ("</s>", 3)])
    # Cased and padded on the left, as SigLIP 2's is unless told otherwise.
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, padding_side="left", **special)


def _transformers(family, folder, portable):
    tokenizer = _tokenizer()
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    vision = tower | {"num_hidden_layers": DEPTH, "image_size": SIZE, "patch_size": 8}
    text = tower | {"num_hidden_layers": 2, "vocab_size": len(tokenizer), "pad_token_id": 0}
    dual_text = text | {"max_position_embeddings": 16, "bos_token_id": 2, "eos_token_id": 3}
    square = {"height": SIZE, "width": SIZE}
    if family == "clip":
        model = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=dual_text, vision_config=vision, projection_dim=20)
        )
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": SIZE}, crop_size=square)
    elif family == "siglip":
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=dual_text, vision_config=vision))
        model.logit_scale.data.fill_(4.75)  # above 100, as the real one is
        processor = transformers.SiglipImageProcessor(size=square, resample=2)
    else:
        qformer = text | {"encoder_hidden_size": 32, "use_qformer_text_input": True}
        config = transformers.Blip2Config(
            vision_config=vision, qformer_config=qformer, num_query_tokens=4, image_text_hidden_size=12
        )
        model = transformers.Blip2ForImageTextRetrieval(config)
        processor = transformers.BlipImageProcessor(size=square)
    _randomize(model, portable)
    if family == "blip2":
        for layer in model.vision_model.encoder.layers:
            layer.self_attn.qkv.bias.data[32:64] = 0  # EVA has no key bias
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
