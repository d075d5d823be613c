"""A step of many groups: its size, its loss, its share on each process, and what it asks of the device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

from elip import Reranker, prepare, train
from elip.data.prepared import PreparedData
from elip.losses import LOSSES
from elip.model.kv_store import KVStore
from elip.model.scores import Objective
from elip.model.tiles import plan_tiles
from elip.recipes import TrainSettings, load_recipe
from elip.runtime import processes
from elip.training.dataloader import PrefetchingDataLoader
from elip.training.sampler import BatchSampler, sized_to
from elip.training.step import ScoreOptimizer
from tests.helpers import write_photos
from tests.pretend_gpu import pretend_gpu


@pytest.mark.parametrize(
    ("images", "groups", "epochs", "rate"),
    [(300, 1, 3, 1e-3), (5400, 1, 3, 1e-3), (30_000, 1, 2, 1e-3), (100_000, 4, 1, 1.41e-3), (12_000_000, 16, 1, 2e-3)],
)
def test_the_defaults_follow_the_size_of_the_data(images, groups, epochs, rate):
    sized = sized_to(TrainSettings(), images, 32)
    assert (sized.groups_per_step, sized.epochs, sized.learning_rate) == (groups, epochs, pytest.approx(rate, 0.01))
    paper = load_recipe("elip_c")
    assert sized_to(paper, images, 40) == paper


@given(groups=st.integers(1, 5), count=st.integers(1, 20), step=st.integers(0, 9), cache_gb=st.sampled_from([0, 1]))
def test_the_processes_shares_add_up_to_one_processs_batch(data, groups, count, step, cache_gb):
    prepared, objectives = PreparedData(data), {"few": Objective(None, 2, 5), "all": Objective(None)}
    settings = TrainSettings(groups_per_step=groups, max_steps=10, negative_choice="sampled", cache_gb=cache_gb)
    sampler = BatchSampler(prepared, prepared.features, 100, objectives, settings)

    def pairs(batch, name):
        own = batch.pairs[name]
        members = batch.captions[own.captions[own.query_of_pair]], batch.images[own.image_of_pair]
        assert (own.rows[own.query_of_pair] == own.cells // own.labels.shape[1]).all()
        return list(zip(own.cells, own.labels.flat[own.cells], *members, strict=True))

    whole = sampler.batch(*next(sampler.steps(step)))
    shares = [sampler.batch(*next(sampler.steps(step)), process, count) for process in range(count)]
    assert np.ptp([len(share.images) for share in shares]) <= 1
    for name in objectives:
        assert sorted(pair for share in shares for pair in pairs(share, name)) == pairs(whole, name)
        assert all(prepared.relevance.pairs[text, image] == (label > 0) for _, label, text, image in pairs(whole, name))
    if count == groups:
        assert sum(len(share.captions) for share in shares) == len(whole.captions)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_loss_of_several_groups_is_that_of_their_block_diagonal_matrix(data, plain, recipe, loss):
    prepared = PreparedData(data)
    prepared.passes = [[group[:size] for group, size in zip(prepared.passes[0], (5, 8, 3), strict=False)]]
    settings = replace(recipe, scores=("prompts",), loss=loss, groups_per_step=3, num_negatives=2, learning_rate=0)
    model = Reranker(plain("open_clip").backbone, settings, {"prompts": 1})
    objectives, store, team = model.scores.objectives(settings), KVStore(model.tower, 0, 0), processes.join()
    sampler = BatchSampler(prepared, prepared.features, 100, objectives, settings)
    step, groups = next(sampler.steps())
    inputs = PrefetchingDataLoader(prepared, sampler, store, model.scores, team).load_step(step, groups)
    found = ScoreOptimizer(model.scores, objectives, store, settings, 1, team).step(0, inputs).loss

    batch, own = inputs.batch, inputs.batch.pairs["prompts"]
    scores = model.score(prepared.texts(batch.captions[own.captions]), map(prepared.images.read, batch.images))
    blocks = np.split(own.labels, np.flatnonzero(np.diff(own.first_columns)) + 1)
    labels = torch.tensor(block_diag(*(block[:, : len(group)] for block, group in zip(blocks, groups, strict=True))))
    assert found == pytest.approx(objectives["prompts"].loss(scores, labels > 0, labels < 0).item(), rel=2e-3)


@given(
    pairs=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=60),
    shape=st.tuples(st.integers(1, 10), st.integers(1, 10)),
    budget=st.integers(0, 100),
)
def test_tiles_cover_each_pair_once(pairs, shape, budget):
    queries, images = np.array(pairs, np.int64).reshape(-1, 2).T
    covered = []
    for tiles in plan_tiles(queries, images, np.arange(10), shape, lambda tokens, width: tokens * width <= budget):
        tile, row, column = np.unravel_index(tiles.cells, (*tiles.queries.shape, tiles.images.shape[1]))
        assert tiles.queries.shape[1] <= shape[0] and tiles.images.shape[1] <= shape[1]
        assert (tiles.queries[tile, row] == queries[tiles.pairs]).all()
        assert (tiles.images[tile, column] == images[tiles.pairs]).all()
        covered += tiles.pairs.tolist()
    assert sorted(covered) == list(range(len(pairs)))


@pytest.mark.slow
def test_a_step_waits_once_and_its_operations_do_not_grow_with_its_groups(recipe, tmp_path):
    photos = write_photos(tmp_path / "photos", 400, caption=lambda n: f"{n % 10} {n // 10 % 10} {n // 100}")
    prepare(photos, tmp_path / "data", recipe, validation_share=0)

    def cost(groups, steps):
        with pretend_gpu() as card:
            train(tmp_path / "data", tmp_path / f"{groups}-{steps}", recipe, groups_per_step=groups, max_steps=steps)
        return np.array([card.operations, card.waits])

    one, eight = ((cost(groups, 6) - cost(groups, 2)) / 4 for groups in (1, 8))
    assert one[1] == eight[1] == 1
    assert eight[0] <= 1.5 * one[0]
