from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from elip import Reranker
from elip.backbones import NO_TOKEN, Queries, load_backbone
from elip.data.prepared import PreparedData
from elip.model.scores import Pairs, late_interaction
from elip.training.trainer import train
from tests.helpers import TEXTS, picture, random_pixels, scalars
from tests.tiny_models import FAMILIES

PIXELS = random_pixels(4)


def plain_score(library, score, text, pixels):
    """Word by word, on the values that the library's own pooling layer would compute."""
    backbone, entering = library.backbone, []
    with library.blocks[-1].register_forward_hook(lambda _, inputs, output: entering.extend([inputs[0], output])):
        library.images(pixels[None])
    if library.num_class_tokens:
        block = backbone.blocks[-1]
        values = block.key_value(block.norm(entering[0][0, 1:])).chunk(2, -1)[1]
    else:
        values = backbone.head.value(backbone.head.norm(entering[1][0]))
    markers = backbone.tokenize([""])[0].tolist()
    tokens = [token for token in backbone.tokenize([text])[0].tolist() if token not in markers]
    parts = score.to_parts(F.normalize(backbone.embed_single_tokens(tokens) - score.mean_token)).view(
        len(tokens), 3, -1
    )
    matches, importance = [], []
    for word in range(len(tokens)):
        token_query = sum(parts[word + step, 1 + step] for step in (-1, 0, 1) if 0 <= word + step < len(tokens))
        products = (values - score.mean_value) / score.value_spread @ F.normalize(token_query[:-1], dim=0)
        matches.append((45 * products).logsumexp(0) / 45)
        importance.append(20 * token_query[-1])
    return torch.stack(matches) @ torch.stack(importance).softmax(0)


def random_model(library, recipe):
    torch.manual_seed(0)
    model = Reranker(library.backbone, replace(recipe, scores=("prompts", "late_interaction")), {"late_interaction": 1})
    for parameter in model.scores.late_interaction.to_parts.parameters():
        parameter.data.normal_(std=0.05)
    model.scores.late_interaction.mean_token.normal_(std=0.1)
    model.scores.late_interaction.measure_values(model.tower.encode(PIXELS).last_values.flatten(2))
    return model


def scores_and_gradient(model, pairs, compute):
    scores = compute(pairs)
    total = scores @ torch.arange(1.0, len(pairs) + 1)
    return scores, torch.autograd.grad(total, model.scores.late_interaction.to_parts.weight)


def compare(library, recipe, pairs):
    model = random_model(library, recipe)
    score, cache = model.scores.late_interaction, model.tower.encode(PIXELS)
    token_queries = score.encode_queries(model.queries(TEXTS))
    fast = scores_and_gradient(model, pairs, lambda p: score(token_queries, cache, Pairs(*torch.tensor(p).T, "cpu")))
    slow = scores_and_gradient(
        model, pairs, lambda p: torch.stack([plain_score(library, score, TEXTS[t], PIXELS[i]) for t, i in p])
    )
    assert_close(fast, slow, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "blip2"])
def test_word_scores_and_gradients_equal_the_plain_loop(plain, recipe, family):
    compare(plain(family), recipe, [(text, image) for text in range(3) for image in range(4)])


@given(
    pairs=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=6),
    tile=st.integers(1, 3),
    kept=st.sampled_from([0, 1000, 10**6]),
)
def test_any_pairs_in_any_tiles_score_alike(monkeypatch, plain, recipe, pairs, tile, kept):
    monkeypatch.setattr(late_interaction, "QUERIES_PER_TILE", tile)
    monkeypatch.setattr(late_interaction, "MAX_PRODUCTS", kept)
    compare(plain("open_clip"), recipe, pairs)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "blip2"])
def test_a_words_vector_is_the_librarys_embedding_of_that_word_alone(plain, family):
    library, names = plain(family), ["red", "circle", "blue"]
    tokens = library.backbone.query_tokens(names).amax(1).tolist()
    assert_close(library.backbone.embed_single_tokens(tokens), library.texts(names), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "precision"),
    [("open_clip", "fp32"), ("siglip", "bf16"), pytest.param("ViT-B-32:openai", "auto", marks=pytest.mark.pretrained)],
)
def test_a_words_vector_does_not_depend_on_the_words_that_came_with_it(tiny, name, precision):
    backbone, tokens = load_backbone(name if ":" in name else tiny(name), "cpu", precision), list(range(4, 20))
    together = backbone.embed_single_tokens(tokens)
    backbone.known_tokens.clear()
    assert torch.equal(torch.cat([backbone.embed_single_tokens([token]) for token in tokens]), together)


def test_a_new_token_query_points_at_the_values_that_embed_as_its_word(plain, recipe):
    score = Reranker(plain("open_clip").backbone, recipe).scores.late_interaction
    generator, tokens = (
        torch.Generator().manual_seed(0),
        plain("open_clip").backbone.query_tokens(["red", "circle", "two"]),
    )
    values = torch.randn(4000, len(score.mean_value), generator=generator)
    readout = torch.linalg.qr(torch.randn(len(score.mean_value), len(score.mean_token), generator=generator))[0]
    score.initialize(values + 5, values @ readout + 1, tokens)
    vectors = plain("open_clip").texts(["red", "circle", "two"])
    expected = F.normalize((vectors - vectors.mean(0)) @ readout.T)
    token_queries = score.encode_queries(Queries(None, None, tokens))
    own = token_queries.parts[
        token_queries.places[:-1].max(1) * late_interaction.WINDOW + late_interaction.WINDOW // 2, :-1
    ]
    assert (own * expected).sum(1).min() > 0.95


def test_a_query_without_words_scores_zero(plain, recipe):
    model = random_model(plain("open_clip"), recipe)
    token_queries, pair = (
        model.scores.late_interaction.encode_queries(Queries(None, None, torch.tensor([[NO_TOKEN]]))),
        torch.tensor([0]),
    )
    assert model.scores.late_interaction(
        token_queries, model.tower.encode(PIXELS), Pairs(pair, pair, "cpu")
    ).tolist() == [0]


def test_a_score_does_not_depend_on_the_other_queries(plain, recipe):
    model, images = random_model(plain("siglip"), recipe), [picture(0), picture(1)]
    assert_close(model.score(TEXTS, images), torch.cat([model.score(text, images) for text in TEXTS]))


def test_full_attention_has_no_late_interaction(plain, recipe):
    model = Reranker(plain("open_clip").backbone, replace(recipe, attention="full"))
    assert model.settings.scores == ("first_stage", "prompts", "adapter", "hubness")


def test_the_token_queries_learn_from_every_caption_while_few_are_prompted(data, recipe, tmp_path):
    few = {"max_prompted_captions": 1, "max_steps": 60, "learning_rate": 0.01, "selection": "last"}
    train(data, tmp_path, replace(recipe, **few))
    losses = scalars(tmp_path)["train/loss_late_interaction"]
    assert sum(losses[-6:]) < 0.7 * sum(losses[:6])
    model, prepared = Reranker.load(tmp_path, precision="fp32"), PreparedData(data)
    model.fusion, images = {"late_interaction": 1}, prepared.passes[0][0]
    captions = prepared.relevance.all_captions(images)
    best = model.score(prepared.texts(captions), map(prepared.images.read, images)).argmax(1)
    assert prepared.relevance.masks(captions, images)[0][range(len(captions)), best].mean() > 2 / len(images)
