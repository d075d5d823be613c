import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance

from elip.data import duplicates
from elip.data.arrays import links
from elip.data.duplicates import join, near_duplicates
from elip.data.features import Features
from elip.data.relevance import Relevance
from elip.data.thumbnails import thumbnails
from tests.helpers import picture


def families(images):
    """The features all agree, as a backbone's nearly do for one kind of product."""
    small = thumbnails([np.asarray(image.resize((224, 224))) for image in images])
    features = Features(np.empty(0), np.ones((len(images), 1, 4), np.float16), small, np.empty(0), {})
    return join(len(images), *near_duplicates(features, np.arange(len(images)), np.random.default_rng(0))).tolist()


def shirt(colour, seed):
    image = Image.new("RGB", (240, 240), "white")
    outline = [(30, 40), (210, 40), (230, 90), (180, 100), (180, 220), (60, 220), (60, 100), (10, 90)]
    ImageDraw.Draw(image).polygon(outline, colour)
    pattern = np.random.default_rng(seed).integers(2, size=(5, 5), dtype=np.uint8) * 160
    image.paste("white", (90, 80), Image.fromarray(pattern).resize((60, 60), Image.Resampling.NEAREST))
    return image


def compressed(image, quality=50):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def test_shirts_of_one_cut_are_not_copies_but_their_copies_are():
    shirts = [shirt("black", seed) for seed in range(6)] + [shirt(colour, 0) for colour in ("navy", "darkred")]
    changes = compressed, lambda image: image.reduce(2), lambda image: ImageEnhance.Brightness(image).enhance(1.1)
    assert families([*shirts, *(change(image) for change in changes for image in shirts)]) == list(range(8)) * 4


def test_flat_pictures_have_nothing_in_common():
    assert families([Image.new("RGB", (9, 9), (level,) * 3) for level in (0, 101, 203, 255)]) == [0, 1, 2, 3]


@pytest.mark.parametrize("rows", [1, 7])
def test_the_copies_of_a_placeholder_are_searched_once(monkeypatch, rows):
    compare, pairs = duplicates._copies_between, []

    def counting(features, batch, others):
        pairs.append(len(batch) * len(others))
        return compare(features, batch, others)

    monkeypatch.setattr(duplicates, "_copies_between", counting)
    monkeypatch.setattr(duplicates, "ROWS_PER_BATCH", rows)
    monkeypatch.setattr(duplicates, "COLUMNS_PER_BATCH", 16)
    copies = [compressed(shirt("grey", 0), quality) for quality in range(50, 100)]
    assert families([*copies, picture(1), picture(2), picture(1)]) == [0] * 50 + [50, 51, 50]
    assert sum(pairs) <= rows * 53 + 9


@given(seed=st.integers(0, 999), density=st.floats(0, 0.4))
def test_joining_a_matrix_equals_joining_its_edges(seed, density):
    same = np.random.default_rng(seed).random((9, 14)) < density
    left, right = same.nonzero()
    assert (duplicates._join_dense(same) == join(23, left, 9 + right)).all()


@given(seed=st.integers(0, 999))
def test_negatives_are_the_images_whose_family_lacks_the_caption(seed):
    rng = np.random.default_rng(seed)
    pairs, family = links(rng.integers(12, size=20), rng.integers(10, size=20), (12, 10)), rng.integers(6, size=10)
    relevance, images = Relevance(pairs, family), rng.permutation(10)[:7]
    covered = pairs.toarray() @ (family[:, None] == family[images])
    assert (relevance.masks(np.arange(12), images)[1] == ~covered).all()
    assert relevance.label_counts(images)[1].max(initial=0) == covered.sum(1).max()


def test_a_family_s_own_captions_count_as_one():
    everyone = np.arange(1000)
    assert Relevance(links(everyone, everyone, (1000, 1000)), np.zeros(1000, int)).by_family.nnz == 1
