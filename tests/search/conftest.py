import pytest

from elip import Reranker
from elip.recipes import ModelSettings
from tests.helpers import picture


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/trip").mkdir(parents=True)
    paths = [tmp_path / f"photos/{'trip/' * (seed % 2)}{seed}.png" for seed in range(12)]
    for seed, path in enumerate(paths):
        picture(seed).save(path)
    return paths


@pytest.fixture(scope="session")
def trained_model(run):
    """A calibrated model that stores KV caches. Tests must not change it."""
    return Reranker.load(run, precision="fp32")


@pytest.fixture(scope="session")
def backbone_model(trained_model):
    return Reranker(trained_model.backbone, ModelSettings(scores=("first_stage",)), {"first_stage": 1.0})
