import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from elip import ElipError
from elip.backbones import load_backbone
from elip.model.kv_store import KVStore, Pixels
from elip.model.pairs import PromptedQueries, plan_chunks, score_pairs
from elip.model.pooling import PoolingTower
from elip.model.tower import PromptedTower
from tests.helpers import GPU, TEXTS, random_pixels
from tests.plain import Plain
from tests.tiny_models import DEPTH, DUAL_ENCODERS, FAMILIES

MODES = [(family, "full") for family in FAMILIES] + [(family, "readonly") for family in DUAL_ENCODERS]
POOLING = [(family, "pooling") for family in DUAL_ENCODERS]


def tower_for(backbone, attention, layer):
    return PoolingTower(backbone) if attention == "pooling" else PromptedTower(backbone, attention == "readonly", layer)


def random_prompts(backbone, count=2):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(len(TEXTS), count, backbone.stem.width, generator=generator).to(backbone.device).requires_grad_()


def our_scores(tower, pixels, prompts, pairs=None, chunk_size=None):
    backbone = tower.backbone
    queries = backbone.queries(TEXTS, backbone.encode_text(TEXTS))
    head = backbone.match_head
    targets = queries.embeddings if head is None else (head[1] - head[0]).to(backbone.device).expand(len(TEXTS), -1)
    if pairs is None:
        pairs = torch.cartesian_prod(torch.arange(len(TEXTS)), torch.arange(len(pixels)))
    return score_pairs(
        tower, tower.encode(pixels), PromptedQueries(prompts, targets, queries.tokens), *pairs.T, chunk_size
    )


def gradient(scores, prompts):
    """Of a loss in which every score interacts with every other."""
    return torch.autograd.grad(F.cross_entropy(5 * scores.flatten(), scores.new_tensor(0).long()), prompts)[0]


@pytest.mark.parametrize(("family", "attention"), MODES)
@pytest.mark.parametrize("layer", [0, DEPTH - 1])
def test_without_prompts_the_score_is_the_librarys(plain, family, attention, layer):
    library, pixels = plain(family), random_pixels(3)
    tower = tower_for(library.backbone, attention, layer)
    with torch.no_grad():
        ours = our_scores(tower, pixels, random_prompts(library.backbone, 0)).view(3, 3)
    if family == "blip2":
        logits = library.blip2(pixels, TEXTS, match=True).logits_per_image
        assert_close(ours.diagonal(), logits[:, 1] - logits[:, 0])
    else:
        assert_close(ours, library.texts(TEXTS) @ library.images(pixels)[:, 0].T)
    assert_close(tower.encode_and_embed(pixels)[1], library.images(pixels))


@pytest.mark.parametrize("family", DUAL_ENCODERS)
def test_at_the_pooling_layer_prompts_of_zero_give_the_librarys_score(plain, family):
    library, pixels = plain(family), random_pixels(3)
    ours = our_scores(tower := PoolingTower(library.backbone), pixels, 0 * random_prompts(library.backbone))
    assert_close(ours.view(3, 3), library.texts(TEXTS) @ library.images(pixels)[:, 0].T)
    assert_close(tower.encode_and_embed(pixels)[1], library.images(pixels))
    assert_equals_plain_loop(library, pixels, "pooling", None)


def assert_equals_plain_loop(library, pixels, attention, layer):
    prompts = random_prompts(library.backbone)
    ours = our_scores(tower_for(library.backbone, attention, layer), pixels, prompts).view(len(TEXTS), -1)
    expected = library.scores(pixels, TEXTS, prompts, attention, layer)
    assert_close(ours, expected)
    expected_gradient = gradient(expected, prompts)
    assert_close(gradient(ours, prompts), expected_gradient, rtol=0, atol=1e-3 * expected_gradient.abs().max())


@pytest.mark.parametrize(("family", "attention"), MODES)
@pytest.mark.parametrize("layer", [0, 1])
def test_scores_and_gradients_equal_a_plain_loop(plain, family, attention, layer):
    assert_equals_plain_loop(plain(family), random_pixels(2), attention, layer)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "attention", "layer"),
    [
        ("ViT-B-32:openai", "full", 0),
        ("ViT-B-32:openai", "readonly", 8),
        ("google/siglip2-base-patch16-224", "readonly", 8),
        ("google/siglip2-base-patch16-224", "pooling", None),
    ],
)
@pytest.mark.slow
def test_real_weights_equal_a_plain_loop(name, attention, layer):
    assert_equals_plain_loop(Plain(name), random_pixels(1, 224), attention, layer)


@pytest.mark.parametrize(("family", "attention"), MODES + POOLING)
def test_the_score_depends_on_the_prompts_and_on_the_image(plain, family, attention):
    backbone = plain(family).backbone
    tower, prompts = tower_for(backbone, attention, 1), random_prompts(backbone)
    scores = our_scores(tower, random_pixels(2), prompts).view(3, 2)
    assert (scores[:, 0] - scores[:, 1]).abs().min() > 1e-5
    assert (our_scores(tower, random_pixels(2), prompts.roll(1, 0)).view(3, 2) - scores).abs().min() > 1e-5


@pytest.mark.parametrize(
    ("family", "attention"), [("open_clip", "readonly"), ("open_clip", "full"), ("siglip", "readonly"), *POOLING[1:3]]
)
@given(
    pairs=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=2, max_size=14),
    chunk_size=st.integers(1, 9),
)
def test_any_pairs_in_any_chunks_equal_the_unchunked_grid(plain, family, attention, pairs, chunk_size):
    backbone, pairs, pixels = plain(family).backbone, torch.tensor(pairs), random_pixels(4)
    tower, prompts = tower_for(backbone, attention, 1), random_prompts(backbone)
    chunked = our_scores(tower, pixels, prompts, pairs, chunk_size)
    whole = our_scores(tower, pixels, prompts, chunk_size=100).view(3, 4)[pairs[:, 0], pairs[:, 1]]
    assert_close(chunked, whole)
    assert_close(gradient(chunked, prompts), gradient(whole, prompts))


@given(images=st.lists(st.integers(0, 8), max_size=80), chunk_size=st.integers(1, 30))
def test_chunks_hold_each_pair_once_within_their_limits(images, chunk_size):
    chunks = list(plan_chunks(images, chunk_size, 5))
    assert sorted(pair for chunk in chunks for pair in chunk.pairs) == list(range(len(images)))
    for pairs, own_images, counts in chunks:
        assert len(pairs) <= chunk_size
        assert max(counts) * len(counts) <= 5 * len(pairs)
        assert [images[pair] for pair in pairs] == [
            i for i, count in zip(own_images, counts, strict=True) for _ in range(count)
        ]


@pytest.mark.parametrize(("family", "attention"), MODES + POOLING)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_half_precision_is_close_to_fp32(tiny, plain, family, attention, precision, device):
    def measure(backbone):
        tower, prompts = tower_for(backbone, attention, 1), random_prompts(backbone)
        scores = our_scores(tower, random_pixels(3), prompts)
        with torch.no_grad():  # takes the packed kernels, where the processor has them
            assert_close(our_scores(tower, random_pixels(3), prompts), scores, atol=0.06, rtol=0)
        return scores.cpu(), torch.autograd.grad(scores.sum(), prompts)[0].flatten().cpu()

    scores, slope = measure(load_backbone(tiny(family), device, precision))
    exact_scores, exact_slope = measure(plain(family).backbone)
    assert_close(scores, exact_scores, atol=0.06, rtol=0)
    assert (slope - exact_slope).norm() < 0.1 * exact_slope.norm()


def test_impossible_modes_are_refused(plain):
    with pytest.raises(ElipError, match="--attention full"):
        PromptedTower(plain("blip2").backbone, True, 1)
    with pytest.raises(ElipError, match="blocks 0 to 2"):
        PromptedTower(plain("clip").backbone, False, DEPTH)


@pytest.mark.parametrize("room", [0, 2, 9])
def test_the_store_keeps_what_fits_and_returns_the_same_states(plain, room):
    tower, pixels = PromptedTower(plain("siglip").backbone, True, 1), random_pixels(5)
    expected = tower.encode(pixels)
    store = KVStore(tower, 5, (room + 0.5) * sum(part[0].nbytes for part in expected) / 1e9)
    for images in ([3, 1, 3], [0, 1, 2, 3, 4], [4, 3]):
        found = store.fetch(images, Pixels(sorted(set(images)), pixels[sorted(set(images))]))
        assert_close(found, expected.select(torch.tensor(images)))
    assert sum(image in store for image in range(5)) == min(room, 5)
