"""Classes are trained in several phrasings, and validated in others."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from elip import Reranker, prepare, train
from elip.backbones import load_backbone
from elip.data.options import TRAINING_TEMPLATES, SourceOptions
from elip.data.prepared import PreparedData
from elip.text import caption_key
from elip.training.validation_queries import (
    TARGET_PHRASING_COUNT,
    VALIDATION_TEMPLATES,
    build_validation_queries,
    find_classes,
    rephrase_classes,
)
from tests.helpers import picture, write_photos

CLASS_NAMES = ("boot", "rain coat", "hat")


@pytest.fixture(scope="module")
def class_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes")
    for seed in range(45):
        (directory / CLASS_NAMES[seed % 3]).mkdir(exist_ok=True)
        picture(seed).save(directory / CLASS_NAMES[seed % 3] / f"{seed}.png")
    return directory


def prepare_queries(sources, output_directory, recipe, options=None):
    prepare(sources, output_directory, replace(recipe, validation_share=0.4), options)
    data = PreparedData(output_directory)
    backbone = load_backbone(recipe.backbone, precision="fp32")
    queries = build_validation_queries(data, data.features, backbone)
    assert_close(queries.embeddings, backbone.encode_text(queries.texts), atol=1e-3, rtol=0)
    return data, queries


@pytest.mark.parametrize("templates", [None, ("ein Foto von {}", "{} (Produkt)")])
def test_classes_are_validated_on_unseen_phrasings(class_directory, recipe, tmp_path, templates):
    data, queries = prepare_queries(class_directory, tmp_path, recipe, SourceOptions(templates=templates))
    training_captions = {template.format(name) for template in templates or TRAINING_TEMPLATES for name in CLASS_NAMES}
    assert set(data.captions.to_pylist()) == training_captions
    assert templates or training_captions > set(CLASS_NAMES)
    assert not training_captions & set(queries.texts)
    class_by_query = {template.format(name): name for template in VALIDATION_TEMPLATES for name in CLASS_NAMES}
    assert sorted(queries.texts) == sorted(class_by_query)
    paths = data.sources.take(data.validation_images).to_pylist()
    expected = [[f"/{class_by_query[text]}/" in path for path in paths] for text in queries.texts]
    assert queries.relevance.toarray().tolist() == expected


def test_captions_beside_classes_stay_validation_queries(class_directory, recipe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("captioned")
    table = directory / "captions.tsv"
    for seed in range(100, 110):
        picture(seed).save(directory / f"{seed}.png")
    table.write_text("image\tcaption\n" + "".join(f"{seed}.png\ta photo of a {seed}.\n" for seed in range(100, 110)))
    data, queries = prepare_queries([class_directory, table], directory / "data", recipe)
    paths = data.sources.take(data.validation_images).to_pylist()
    expected = {f"a photo of a {path[-7:-4]}." for path in paths if path.startswith(f"{directory}/")}
    assert expected
    assert {text for text in queries.texts if text.startswith("a photo")} == expected


def test_class_model_applies_in_full_to_bare_names_and_other_phrasings(class_directory, recipe, tmp_path):
    prepare(class_directory, tmp_path / "data", recipe)
    train(tmp_path / "data", tmp_path / "run", recipe, max_steps=1)
    model = Reranker.load(tmp_path / "run")
    distances = model.distances(model.queries([*CLASS_NAMES, *(f"some {name}" for name in CLASS_NAMES)]))
    assert distances[:3].max() < 1
    assert distances[3:].median() <= model.tuned.gates["adapter"].onset


def test_repeated_captions_do_not_make_a_new_query_look_distant(recipe, tmp_path):
    table = write_photos(tmp_path / "images", 45, caption=lambda number: f"a photo of a {CLASS_NAMES[number % 3]}.")
    prepare(table, tmp_path / "data", recipe)
    train(tmp_path / "data", tmp_path / "run", recipe, max_steps=1)
    model = Reranker.load(tmp_path / "run")
    assert model.distances(model.queries([f"a photo of a {name}" for name in CLASS_NAMES])).max() < 1.5


@given(
    st.lists(st.text("ab .(*", min_size=1, max_size=5).map(caption_key).filter(bool), min_size=1, unique=True),
    st.sampled_from([TRAINING_TEMPLATES, ("[{}] or {}?", "Nice {}")]),
)
def test_find_classes_inverts_the_templates(class_names, templates):
    captions = [caption_key(template.replace("{}", name)) for name in class_names for template in templates]
    rows_by_caption = {caption: row for row, caption in enumerate(["a photo of a stranger.", *captions])}
    assert find_classes(rows_by_caption, templates).keys() == set(class_names)


@pytest.mark.parametrize(("class_count", "expected_count"), [(10, 50), (200, TARGET_PHRASING_COUNT), (1000, 1000)])
def test_rephrasing_covers_every_class_and_skips_training_templates(class_count, expected_count):
    class_names = np.arange(class_count).astype(str).tolist()
    phrasings = rephrase_classes(class_names, ["Some {}"])
    assert len(phrasings) == expected_count
    assert set(phrasings.values()) == set(class_names)
    assert not any(text.startswith("some") for text in phrasings)
