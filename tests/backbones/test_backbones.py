import json
import shutil

import numpy as np
import open_clip
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from elip import ElipError
from elip.backbones import attention, first_stage_scores, from_open_clip, load_backbone
from elip.recipes import load_recipe
from tests.helpers import TEXTS, picture, random_pixels
from tests.plain import Plain
from tests.tiny_models import FAMILIES, OPEN_CLIP


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_equal_the_librarys(plain, family):
    library, pixels = plain(family), random_pixels(3)
    texts = [*TEXTS, "one red circle " * 30]
    assert_close(library.backbone.encode_images(pixels), library.images(pixels))
    assert_close(library.backbone.encode_text(texts), library.texts(texts))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["ViT-B-32:openai", "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"]
)
@pytest.mark.slow
def test_real_weights_equal_the_librarys_and_understand_colour(name):
    library = Plain(name)
    pixels = torch.tensor([[220, 20, 20], [20, 20, 220]], dtype=torch.uint8)[:, None, None].expand(-1, 224, 224, -1)
    pixels = torch.cat([pixels, torch.from_numpy(np.array(picture(0, (224, 224))))[None]])
    texts = ["A plain RED background.", "A plain BLUE background, and nothing else."]
    images, embedded = library.backbone.encode_images(pixels), library.backbone.encode_text(texts)
    assert_close(images, library.images(pixels), atol=1e-4, rtol=0)
    assert_close(embedded, library.texts(texts), atol=1e-4, rtol=0)
    assert first_stage_scores(embedded, images).argmax(1).tolist() == [0, 1]
    assert (library.backbone.spec.activation == "quick_gelu") == name.endswith("openai")
    assert F.cosine_similarity(library.backbone.bfloat16().encode_images(pixels), images, dim=-1).min() > 0.995


@pytest.mark.parametrize("family", FAMILIES)
def test_a_texts_embedding_ignores_its_batch_and_its_case(plain, family):
    backbone = plain(family).backbone
    together = backbone.encode_text(TEXTS)
    assert_close(torch.cat([backbone.encode_text([text.upper()]) for text in TEXTS]), together)
    assert (together[0] - together[1]).abs().max() > 1e-2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [(32, 32), (67, 40), (41, 90), (35, 32), (20, 25)])
def test_preprocessing_equals_the_librarys(tiny, plain, family, size):
    library, image = plain(family), picture(1, size)
    if family in OPEN_CLIP:
        expected = open_clip.transform.image_transform_v2(
            open_clip.transform.PreprocessCfg(**library.model.visual.preprocess_cfg), False
        )(image)
    else:
        expected = transformers.AutoImageProcessor.from_pretrained(tiny(family))(
            image, return_tensors="pt"
        ).pixel_values[0]
    ours = library.normalize(torch.tensor(library.backbone.spec.preprocessing.load(image))[None])[0]
    assert_close(ours, expected, atol=0.04, rtol=0)  # two levels of 255


def test_blip2_first_stage_is_the_best_query_output(plain):
    library, pixels = plain("blip2"), random_pixels(4)
    ours = first_stage_scores(library.backbone.encode_text(TEXTS), library.backbone.encode_images(pixels))
    assert_close(ours, library.blip2(pixels, TEXTS, match=False).logits_per_text)


def test_blip2_mapper_input_is_the_first_query_without_cross_attention(tiny):
    library = Plain(tiny("blip2"))
    ours = library.backbone.queries(TEXTS, library.backbone.encode_text(TEXTS))
    for layer in library.model.qformer.encoder.layer:
        layer.has_cross_attention = False
    output = library.blip2(random_pixels(3), TEXTS, match=True).text_model_output.last_hidden_state
    assert_close(ours.features, F.normalize(library.model.text_projection(output[:, 0]), dim=-1))
    assert (ours.features - ours.embeddings).abs().max() > 0.05


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RN50:openai", "ResNet"),
        ("EVA02-B-16:merged2b_s8b_b131k", "rotary positions"),
        ("convnext_base:laion400m_s13b_b51k", "not a SigLIP ViT"),
        ("coca_ViT-B-32:laion2b_s13b_b90k", "dual encoder"),
        ("ViT-L-14-CLIPA:datacomp1b", "pool_type=avg"),
        ("ViT-B-33:openai", "Try ViT-B-32"),
        ("ViT-B-32:opnai", "tags are: openai"),
        ("ViT-B-32", "ARCHITECTURE:TAG"),
        ("./no/such/folder", "Unknown backbone"),
    ],
)
def test_wrong_and_unsupported_names_are_refused_before_any_download(monkeypatch, name, message):
    monkeypatch.setattr(open_clip, "create_model", None)
    with pytest.raises(ElipError, match=message):
        load_backbone(name)


@pytest.mark.parametrize(
    ("config", "message"),
    [("Siglip2Config", "NaFlex"), ("ResNetConfig", "'resnet' model"), ("Blip2Config", "captioning BLIP-2")],
)
def test_unsupported_transformers_models_are_refused_from_their_config(tmp_path, config, message):
    getattr(transformers, config)().save_pretrained(tmp_path)
    with pytest.raises(ElipError, match=message):
        load_backbone(str(tmp_path))


@pytest.mark.parametrize("name", ["elip_c", "elip_s", "elip_s2"])
def test_the_papers_backbones_are_supported(name):
    architecture, tag = load_recipe(name).backbone.split(":")
    assert tag in open_clip.list_pretrained_tags_by_model(architecture)
    config = open_clip.get_model_config(architecture)
    from_open_clip.check_architecture(name, config)
    config["vision_cfg"]["timm_model_name"] = "naflexvit_base_patch16_siglip"
    with pytest.raises(ElipError, match="NaFlex"):
        from_open_clip.check_architecture(name, config)


def test_a_folder_without_weights_is_not_a_random_model(tiny, tmp_path):
    shutil.copy(f"{tiny('open_clip')}/open_clip_config.json", tmp_path)
    with pytest.raises(ElipError, match="Cannot load"):
        load_backbone(str(tmp_path))


def test_a_checkpoint_with_missing_layers_is_refused(tiny, tmp_path):
    shutil.copytree(tiny("clip"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ElipError, match="has no weights for"):
        load_backbone(str(tmp_path))


@given(batch=st.integers(1, 5), length=st.integers(1, 6), piece=st.integers(1, 200), mask=st.integers(0, 2))
def test_attention_in_any_pieces_equals_torchs(monkeypatch, batch, length, piece, mask):
    monkeypatch.setattr(attention, "LOGITS_PER_PIECE", piece)
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, batch, 2, length, 4, generator=generator)
    each_its_own = (torch.rand(batch, 1, 1, length, generator=generator) < 0.5) | (torch.arange(length) == 0)
    visible = (None, torch.ones(length, length, dtype=torch.bool).tril(), each_its_own)[mask]
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=visible, scale=1.0)
    assert_close(attention.attend(query, key, value, visible), expected)
