"""Files built to the layout that the authors' code saves. The released files themselves are not tested."""

import re
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from elip import Reranker
from elip.backbones import first_stage_scores
from tests.helpers import TEXTS, picture
from tests.plain import Plain

PREFIXES = {"open_clip": "visual.transformer.", "open_clip_siglip": "visual.trunk.", "blip2": ""}
OPTIMIZER = {"state": {}, "param_groups": [{"lr": 0.5 * (1 + np.cos(1.0)) * 1e-3}]}  # as open_clip's trainer saves it
TO_LAVIS = {
    "vision_model.embeddings.class_embedding": "visual_encoder.cls_token",
    "vision_model.embeddings.position_embedding": "visual_encoder.pos_embed",
    "vision_model.embeddings.patch_embedding": "visual_encoder.patch_embed.proj",
    "vision_model.encoder.layers": "visual_encoder.blocks",
    "vision_model.post_layernorm": "ln_vision",
    "layer_norm": "norm",
    "self_attn.projection": "attn.proj",
    "self_attn": "attn",
    "^embeddings": "Qformer.bert.embeddings",
    "qformer.layernorm": "Qformer.bert.embeddings.LayerNorm",
    "qformer": "Qformer.bert",
    "attention.attention": "attention.self",
    "_projection": "_proj",
}


def authors_mapper(backbone):
    layers = (nn.Linear(backbone.embedding_size, 24), nn.Linear(24, 24), nn.Linear(24, 10 * backbone.stem.width))
    return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2]).requires_grad_(False)


def authors_weights(library, family, mapper):
    weights = dict(library.model.state_dict())
    if family == "blip2":
        for old, new in TO_LAVIS.items():
            weights = {re.sub(old, new, key): value for key, value in weights.items()}
        for key in [key for key in weights if key.endswith("qkv.bias")]:
            block = key.removesuffix("qkv.bias")
            weights[f"{block}q_bias"], _, weights[f"{block}v_bias"] = weights.pop(key).chunk(3)
        weights |= {"temp": torch.tensor(0.02), "Qformer.cls.predictions.bias": torch.zeros(9)}
        weights["visual_encoder.pos_embed"] = torch.zeros(1, 5, 32)  # at another resolution
    return weights | {f"{PREFIXES[family]}vpt_generator.{key}": value for key, value in mapper.state_dict().items()}


@pytest.mark.parametrize(
    ("family", "title"), [("open_clip", "ELIP-C"), ("open_clip_siglip", "ELIP-S"), ("blip2", "ELIP-B")]
)
def test_an_imported_model_scores_as_the_authors_would(elip, tiny, tmp_path, family, title):
    library = Plain(tiny(family))
    mapper = authors_mapper(library.backbone)
    if family == "blip2":
        library.model.itm_head.weight.normal_()  # the authors train it
        content = {"model": authors_weights(library, family, mapper), "config": {"run": {"seed": 42}}, "scaler": None}
    else:
        content = {
            "state_dict": {f"module.{key}": value for key, value in authors_weights(library, family, mapper).items()}
        }
    torch.save(content | {"epoch": 1, "optimizer": OPTIMIZER}, tmp_path / "released.pt")
    assert f"an {title} model" in elip(
        "import", tmp_path / "released.pt", "--out", tmp_path / "model", "--backbone", tiny(family)
    )

    images = [picture(0), picture(1)]
    pixels = torch.stack([torch.tensor(library.backbone.spec.preprocessing.load(image)) for image in images])
    prompts = mapper(library.backbone.queries(TEXTS, library.texts(TEXTS)).features).view(3, 10, -1)
    first_stage = 0
    if family == "blip2":  # the authors rank by the first stage plus the raw match logit
        first_stage = first_stage_scores(library.texts(TEXTS), library.images(pixels))
        library.model.itm_head.weight[0] = library.model.itm_head.bias[0] = 0
    expected = first_stage + library.scores(pixels, TEXTS, prompts, "full", 0)
    assert_close(Reranker.load(tmp_path / "model", precision="fp32").score(TEXTS, images), expected, atol=1e-4, rtol=0)


MAPPER = "visual.transformer.vpt_generator"


class NotATensor:
    pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{MAPPER}_deep0.0.weight": torch.zeros(1)}, "one mapper per block"),
        ({"visual.transformer.prompt_proj.weight": torch.zeros(1)}, "a projection after the mapper"),
        ({f"{MAPPER}.6.weight": torch.zeros(1)}, "not the paper's three layers"),
        ({f"{MAPPER}.0.weight": torch.zeros(24, 1024)}, "doubled input width"),
        ({f"{MAPPER}.2.bias": torch.zeros(7)}, "2.bias has the shape (7,)"),
        ({"visual.late_fusion.weight": torch.zeros(1)}, "visual.late_fusion.weight is unknown"),
        ({"visual.proj": torch.zeros(48, 20)}, "visual.proj has other values"),
        ({"visual.proj": torch.zeros(48, 21)}, "visual.proj has the shape (48, 21)"),
        ({"visual.proj": None}, "visual.proj is missing"),
        ({"visual.proj": NotATensor()}, "could run code"),
        ({"visual.proj": np.zeros(2)}, "could run code"),
        ({"visual.proj": np.dtype(object)}, "could run code"),
        ({f"{MAPPER}.0.weight": torch.zeros(24, 512)}, "ELIP-C was trained on a tower with gelu"),
    ],
)
def test_anything_but_the_released_layout_is_refused_by_name(elip, tiny, plain, tmp_path, changes, message):
    library = plain("open_clip")
    weights = authors_weights(library, "open_clip", authors_mapper(library.backbone)) | changes
    torch.save({key: value for key, value in weights.items() if value is not None}, tmp_path / "file.pt")
    assert message in elip(
        "import", tmp_path / "file.pt", "--out", tmp_path / "model", "--backbone", tiny("open_clip"), fails=True
    )
    assert not (tmp_path / "model").exists()


def test_elip_s2_is_told_from_elip_s_and_needs_its_activation(elip, tiny, plain, tmp_path):
    library = plain("open_clip_siglip")
    weights = authors_weights(library, "open_clip_siglip", authors_mapper(library.backbone))
    torch.save(weights | {"visual.trunk.vpt_generator.0.weight": torch.zeros(24, 1536)}, tmp_path / "file.pt")
    printed = elip(
        "import", tmp_path / "file.pt", "--out", tmp_path / "model", "--backbone", tiny("open_clip_siglip"), fails=True
    )
    assert "ELIP-S-2 was trained on a tower with gelu_tanh" in printed


def test_a_learning_rate_saved_by_numpy_1_is_read_and_nothing_stays_allowed(elip, tiny, plain, tmp_path):
    library, allowed = plain("open_clip"), set(torch.serialization.get_safe_globals())
    weights = authors_weights(library, "open_clip", authors_mapper(library.backbone))
    torch.save({"state_dict": weights, "optimizer": OPTIMIZER}, tmp_path / "new.pt")
    with zipfile.ZipFile(tmp_path / "new.pt") as new, zipfile.ZipFile(tmp_path / "old.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))
    assert b"numpy.core.multiarray\nscalar" in (tmp_path / "old.pt").read_bytes()
    elip("import", tmp_path / "old.pt", "--out", tmp_path / "model", "--backbone", tiny("open_clip"))
    assert_close(Reranker.load(tmp_path / "model").scores.prompts.mapper[0].bias.cpu(), weights[f"{MAPPER}.0.bias"])
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_cut_download_and_a_plain_clip_are_named(elip, plain, tmp_path):
    torch.save(plain("open_clip").model.state_dict(), path := tmp_path / "file.pt")
    assert "no prompt mapper" in elip("import", path, "--out", tmp_path / "model", fails=True)
    path.write_bytes(path.read_bytes()[:5000])
    assert "Download it again" in elip("import", path, "--out", tmp_path / "model", fails=True)
