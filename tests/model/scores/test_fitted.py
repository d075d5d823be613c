from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from elip import Reranker
from elip.backbones import first_stage_scores
from elip.data.arrays import one_hot
from elip.data.features import Features
from elip.data.relevance import Relevance
from elip.recipes import TrainSettings
from elip.training.fitting import TrainingSplit
from elip.training.mixing import candidate_fusions


def first(count, texts, images=None, **settings):
    """The first `count` images as a training split, where image n has caption n."""
    everyone = np.arange(len(texts))
    data = SimpleNamespace(passes=[[everyone[:count]]], relevance=Relevance(one_hot(everyone), everyone), texts=None)
    return TrainingSplit(data, Features(texts.numpy(), images, None, None, {}), None, TrainSettings(**settings))


def test_the_adapter_undoes_a_shift_of_the_domain_on_unseen_images(plain):
    images = torch.nn.functional.normalize(torch.randn(1200, 20, generator=torch.Generator().manual_seed(0)))
    texts, stored = torch.nn.functional.normalize(images + 0.4), images[:, None].numpy().copy()
    stored[1000:] = np.nan  # the fit must never read these
    adapter = Reranker(plain("open_clip").backbone, TrainSettings()).scores.adapter

    def found():
        scores = first_stage_scores(adapter.adapt_texts(texts[1000:]), adapter.encode_images(images[1000:, None]))
        return (scores.argmax(1) == torch.arange(200)).float().mean()

    assert found() < 0.6
    adapter.fit(first(1000, texts, stored, learning_rate=0.05))
    assert found() > 0.9


def test_an_image_near_many_captions_is_penalised_and_no_lone_caption_is_stored(plain):
    generator, axes = torch.Generator().manual_seed(0), torch.eye(20)
    crowd = axes[[0] * 50 + [1] * 9] + 0.05 * torch.randn(59, 20, generator=generator)
    texts = torch.nn.functional.normalize(torch.cat([crowd, axes[2:3]]))
    hubness = Reranker(plain("open_clip").backbone, TrainSettings()).scores.hubness
    hubness.fit(first(60, texts))
    assert hubness.encode_images(axes[:3, None]).argsort().tolist() == [0, 1, 2]
    assert (hubness.centres @ texts.T).max() < 0.9999
    hubness.fit(first(5, texts))
    assert not hubness.encode_images(axes[:3, None]).any()


@given(scale=st.sampled_from([0.01, 1, 100]), seed=st.integers(0, 99))
def test_the_mix_weighs_each_part_by_what_it_knows_whatever_its_unit(scale, seed):
    noise = torch.randn(4, 600, 8, generator=torch.Generator().manual_seed(seed))
    positive = (torch.arange(8) == 0).expand(600, -1)
    scores = {"first": positive + noise[0], "as good": scale * (positive + noise[1]), "noise": noise[3]}
    alone, *_, fitted = candidate_fusions(scores | {"wrong": noise[2] - 1.0 * positive, "flat": 0 * noise[3]}, positive)
    assert alone == {"first": 1}
    assert 0.7 < scale * fitted["as good"] / fitted["first"] < 1.4
    assert fitted.get("noise", 0) < 0.25 * fitted["first"]
    assert fitted.keys() <= scores.keys()
