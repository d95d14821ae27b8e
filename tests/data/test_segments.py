"""How the streaming encoder's rows are grouped: segments for training, and lanes for scoring."""

import jax
import numpy as np
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.batch import Task
from hetero_mmoe.config import resolve
from hetero_mmoe.data.batching.batches import PADDING, Batcher
from hetero_mmoe.data.batching.requests import separate_rows
from hetero_mmoe.data.batching.segments import cut_segments
from hetero_mmoe.data.batching.stream_batches import ChunkShape, count_steps, plan_chunks
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.model import Ranker
from hetero_mmoe.training.losses import conditional_loss
from tests.batches import feed_of, random_parameters
from tests.logs import START, prepared, shown
from tests.runs import TINY

STREAMING = TINY | {"model.encoder": "streaming", "model.window": 4, "train.segment_rows": 12}


@pytest.fixture(scope="module")
def store(example):
    return datasets.load(str(example))


def test_an_epoch_uses_each_row_once_in_steps_of_about_one_size(store):
    feed, seen = feed_of(store, resolve(STREAMING)), []
    for step in range(feed.plan.steps_per_epoch):
        (group,) = feed.load(step)
        real = group.targets.weight > 0
        assert real.sum() == feed.plan.count_rows(step) == pytest.approx(101, abs=12 + 101 / feed.plan.steps_per_epoch)
        timelines = group.batch.impressions.timeline.reshape(-1, real.shape[-1])
        assert (
            max(
                np.bincount(t[at]).max(initial=0)
                for t, at in zip(timelines, real.reshape(timelines.shape), strict=True)
            )
            <= 12
        )
        seen += feed.gather(0, feed.plan.choose_groups(step)[0]).rows[real].tolist()
    assert sorted(seen) == list(range(store.rows("train").stop))


def test_a_segment_is_one_users_and_its_pass_is_bounded(tmp_path):
    events = {"user": ["u"] * 3000, "time": START + np.arange(3000), "item": ["i"] * 3000}
    ads = shown(100, time=START + 30 * np.arange(100), user=["u", "u", "v", ""] * 25)
    store = prepared(tmp_path, {"shown": ads, "events": events}, history={"events": "events.csv"})
    found, columns = cut_segments(store, separate_rows(store.rows("train")), max_rows=7, reach=100), store.impressions
    assert found.size.sum() == 80
    for first, size, begin, end in zip(*found, strict=True):
        assert len(set(columns["user"][first : first + size])) == 1 <= size <= 7
        assert begin == max(columns["start"][first], columns["end"][first] - 100)
        assert end == columns["end"][first : first + size].max() < begin + 100 + 64


def test_one_pass_gives_the_loss_of_scoring_each_impression_alone(store):
    config = resolve(STREAMING | {"data.history_length": -1, "model.experts": "mlp"})
    feed, fitted = feed_of(store, config), fit(store)
    rows, batch = jax.tree.map(lambda x: x[0, 0], feed.gather(0, feed.plan.choose_groups(0)[0])[:2])
    batcher, model = Batcher(store, fitted, config), Ranker(fitted.fields, (Task("a"), Task("b", "a")), config.model)
    params = random_parameters(model, batch)
    loss = jax.jit(
        lambda batch: conditional_loss(model.apply(params, batch).logits, batcher.gather_targets(rows), model.tasks)
    )
    assert len(batch.timelines.time) < (rows != PADDING).sum() / 4
    np.testing.assert_allclose(loss(batch), loss(batcher.gather_batch(rows)), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_streams_bring_each_row_its_whole_history_once(store, seed):
    random = np.random.default_rng(seed)
    rows = random.choice(len(store), random.integers(1, 900), replace=False)
    start, end = store.impressions["start"][rows], store.impressions["end"][rows]
    shape = ChunkShape(*random.integers(1, 9, 3).tolist())
    plan, found = plan_chunks(start, end, shape), []
    for stream in range(shape.streams):
        remembered = []
        for begin, stop, is_first, advance, histories in zip(*(x[:, stream] for x in plan), strict=True):
            remembered = [] if is_first else remembered
            assert len(set(store.events["user"][begin:stop])) <= 1
            for history in histories[histories != PADDING]:
                assert begin <= end[history] <= stop <= begin + shape.events
                assert [*remembered, *range(begin, end[history])] == list(range(start[history], end[history]))
                found.append(history)
            remembered = [*remembered, *range(begin, begin + advance)]
    assert sorted(found) == list(range(len(rows)))
    assert count_steps(start, end, shape) == len(plan.start)
