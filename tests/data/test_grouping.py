import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elip.data import cells, grouping
from elip.data.arrays import links
from elip.data.duplicates import join, near_duplicates
from elip.data.features import Features
from elip.data.grouping import make_groups, measure_hardness
from elip.data.relevance import Relevance
from elip.data.thumbnails import THUMBNAIL_BYTES


def clustered(count, clusters, caption_of=None):
    """Image n lies in cluster n % clusters, and each caption near its first image."""
    rng = np.random.default_rng(0)
    caption_of = np.arange(count) if caption_of is None else np.unique(caption_of, return_inverse=True)[1]
    images = rng.normal(size=(clusters, 32))[np.arange(count) % clusters] + 0.3 * rng.normal(size=(count, 32))
    texts = (images + 0.3 * rng.normal(size=images.shape))[np.unique(caption_of, return_index=True)[1]]
    images, texts = ((x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float16) for x in (images, texts))
    features = Features(
        texts, images[:, None], rng.integers(256, size=(count, THUMBNAIL_BYTES), dtype=np.uint8), None, {}
    )
    return features, Relevance(links(caption_of, np.arange(count), (len(texts), count)), np.arange(count))


def group(features, relevance, kind="hard", size=8, cap=2, seed=0):
    images = np.arange(len(features.images))
    return make_groups(
        features, relevance, images, grouping=kind, size=size, max_per_caption=cap, rng=np.random.default_rng(seed)
    )


@pytest.fixture
def small_cells(monkeypatch):
    def enable():
        for module in (cells, grouping):
            monkeypatch.setattr(module, "EXACT_LIMIT", 300)
        monkeypatch.setattr(cells, "CELL_SIZE", 200)

    return enable


def test_hard_groups_are_the_clusters_and_file_groups_are_the_order():
    data = clustered(48, 6)
    assert sorted(members.tolist() for members in group(*data)) == [list(range(first, 48, 6)) for first in range(6)]
    assert np.concatenate(group(*data, "file")).tolist() == list(range(48))


@given(
    captions=st.lists(st.integers(0, 6), min_size=2, max_size=50).filter(lambda captions: len(set(captions)) > 1),
    size=st.integers(2, 9),
    kind=st.sampled_from(["hard", "random", "file"]),
)
def test_every_image_is_in_one_group_and_the_seed_fixes_which(captions, size, kind):
    data = clustered(len(captions), 3, captions)
    groups = group(*data, kind, size, cap=max(1, size // 4))
    assert sorted(np.concatenate(groups)) == list(range(len(captions)))
    assert list(map(list, groups)) == list(map(list, group(*data, kind, size, cap=max(1, size // 4))))
    assert max(map(len, groups)) <= grouping.MAX_GROWTH * size
    if kind == "hard" and np.bincount(captions).max() <= len(captions) / 2:
        assert all(len({captions[image] for image in members}) > 1 for members in groups)


@pytest.mark.parametrize("in_cells", [False, True])
def test_a_catalogue_of_repeated_titles_keeps_its_negatives(small_cells, in_cells):
    if in_cells:
        small_cells()
    numbers = np.arange(1000)
    titles = np.where(numbers < 800, numbers % 10, numbers)  # 80% share ten titles, each a tight cluster
    data = clustered(1000, 10, titles)
    groups = group(*data, size=16, cap=4)
    assert np.mean([np.bincount(titles[members]).max() <= 4 for members in groups]) > 0.8
    hardness = measure_hardness(*data, groups, np.random.default_rng(0))
    assert hardness.without_negatives_percent == 0
    assert hardness.usable_negatives > 12


def test_cells_keep_most_of_the_exact_methods_hardness(small_cells):
    data = clustered(2000, 40)

    def hardness(kind):
        groups = group(*data, kind)
        assert sorted(np.concatenate(groups)) == list(range(2000))
        return measure_hardness(*data, groups, np.random.default_rng(0)).hardest_negative

    random, exact = hardness("random"), hardness("hard")
    small_cells()
    assert hardness("hard") - random > 0.9 * (exact - random) > 0.2


@pytest.mark.parametrize("in_cells", [False, True])
def test_near_duplicates_need_both_the_look_and_the_features(small_cells, in_cells):
    if in_cells:
        small_cells()
    features, _ = clustered(1200, 40)
    features.images[1100:1150], features.thumbnails[1100:1150] = (
        features.images[:50],
        features.thumbnails[:50] * 0.9 + 12,
    )
    features.images[1150:1175] = features.images[50:75]
    features.thumbnails[1175:] = features.thumbnails[76:101]
    expected = np.arange(1200)
    expected[1100:1150] = range(50)
    assert (join(1200, *near_duplicates(features, np.arange(1200), np.random.default_rng(0))) == expected).all()


@given(
    pairs=st.sets(st.tuples(st.integers(0, 5), st.integers(0, 7)), min_size=1),
    families=st.lists(st.integers(0, 7), min_size=8, max_size=8),
)
def test_masks_equal_their_plain_definition(pairs, families):
    relevance = Relevance(links(*np.array(list(pairs)).T, (6, 8)), np.array(families))
    captions, images = np.array([0, 2, 3, 5]), np.array([6, 1, 4, 0])
    positive, negative = relevance.masks(captions, images)
    assert positive.tolist() == [[(c, i) in pairs for i in images] for c in captions]
    assert negative.tolist() == [
        [all(families[i] != families[own] for d, own in pairs if d == c) for i in images] for c in captions
    ]
