import pytest

from elip import Index, Reranker, evaluate, prepare
from elip.backbones import Backbone
from elip.data import feature_store
from elip.recipes import with_changes
from elip.storage.cache import cache_folder
from tests.helpers import append, picture, write_photos


@pytest.fixture
def encoded(monkeypatch):
    """The number of images in each pass of the backbone."""
    encode, sizes = Backbone.encode_images, []
    monkeypatch.setattr(
        Backbone, "encode_images", lambda self, pixels: sizes.append(len(pixels)) or encode(self, pixels)
    )
    return sizes


def test_what_one_command_embedded_the_others_reuse(elip, encoded, plain, recipe, tmp_path):
    table = write_photos(tmp_path / "photos", 12)
    prepare(table, tmp_path / "data", recipe)
    picture(99).save(table.parent / "new.png")
    append(table, "new.png\ta new photo")
    prepare(table, tmp_path / "data", recipe, overwrite=True)
    evaluate(table, tmp_path / "results", backbone=recipe.backbone, precision="fp32")
    model = Reranker(plain("open_clip").backbone, with_changes(recipe, {"scores": ["first_stage"]}))
    index = Index.build(table, tmp_path / "index", model)
    assert encoded == [12, 1]
    best = index.search("a photo")[0]
    assert best["score"] == pytest.approx(model.score("a photo", best["path"]).item(), abs=1e-3)


def test_a_large_output_is_not_copied_into_the_cache(monkeypatch, recipe, tmp_path):
    monkeypatch.setattr(feature_store, "MAX_COPIED", 20)
    assert prepare(write_photos(tmp_path / "photos", 12), tmp_path / "data", recipe).counts["train_images"]
    assert not list(cache_folder().glob("*.sqlite"))
