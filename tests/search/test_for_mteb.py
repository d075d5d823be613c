"""The scores that MTEB gets. tests/test_ecosystem.py runs a whole MTEB task."""

from unittest.mock import Mock

import pytest

from elip import Reranker
from elip.search import for_mteb
from tests.helpers import TEXTS, picture


class FakeDataset(list):
    """Rows that can also be read by column, as in the package `datasets`."""

    @property
    def column_names(self):
        return list(self[0])

    def __getitem__(self, key):
        return [row[key] for row in self] if isinstance(key, str) else super().__getitem__(key)


@pytest.mark.parametrize("weight_scale", [1, -100], ids=["trained", "below the cosines"])
def test_mteb_gets_model_scores_above_first_stage_scores(monkeypatch, run, weight_scale):
    monkeypatch.setitem(vars(for_mteb), "ModelMeta", Mock())  # importing mteb takes 10 s
    model = Reranker.load(run)
    model.fusion = {name: weight_scale * weight for name, weight in model.fusion.items()}
    images, ids = list(map(picture, range(8))), list(map(str, range(8)))
    expected = dict(zip(ids, model.score(TEXTS[0], images)[0].tolist(), strict=True))
    cosines = dict(zip(ids, (model.encode_images(images) @ model.encode_text(TEXTS[0])[0]).tolist(), strict=True))
    first_stage_ids = sorted(ids, key=cosines.get, reverse=True)
    head_ids, tail_ids = first_stage_ids[:3], first_stage_ids[3:6]
    tolerance = 0.005 * abs(weight_scale)

    adapter = for_mteb.MtebSearch(model, top_k=3)
    adapter.index(FakeDataset({"id": name, "image": image} for name, image in zip(ids, images, strict=True)))
    queries = FakeDataset([{"id": "q", "text": TEXTS[0]}])
    assert adapter.search(queries, top_k=8, top_ranked={"q": ids})["q"] == pytest.approx(expected, abs=tolerance)

    scores = adapter.search(queries, top_k=6)["q"]
    assert sorted(scores, key=scores.get, reverse=True)[3:] == tail_ids
    assert [scores[name] for name in head_ids] == pytest.approx([expected[name] for name in head_ids], abs=tolerance)
    shifts = [scores[name] - cosines[name] for name in tail_ids]
    assert shifts == pytest.approx([shifts[0]] * 3, abs=1e-3)
