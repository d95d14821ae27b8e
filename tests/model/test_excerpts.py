import functools

import jax
import numpy as np
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.config import resolve
from hetero_mmoe.data.batching.batches import PADDING, Batcher
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.model import Ranker, TimelineEncoder
from hetero_mmoe.training.feed import RowFeed, SegmentFeed
from tests.batches import feed_of, random_parameters, registered
from tests.runs import TINY


@pytest.fixture(scope="module")
def store(example):
    return datasets.load(str(example))


class Latest(TimelineEncoder):
    """Embeds two events of each row's choice, field by field."""

    def __call__(self, candidates, timelines, embed):
        position = (candidates.cutoff[:, None] - 1) * np.array([[0, 1]])
        vectors = embed.by_field(candidates.timeline[:, None], position)["store_id"]
        return vectors * (candidates.cutoff > 0)[:, None, None], None


@pytest.mark.parametrize(
    "changes", [{"encoder": "joint"}, {"encoder": "latest"}, {"encoder": "none", "window_aggregates": True}], ids=str
)
def test_rows_that_share_embeddings_get_the_scores_and_gradients_of_rows_alone(store, changes):
    with registered(Latest):
        config = resolve(TINY | {"train.segment_rows": 6, "model.experts": "mlp", "model": changes})
    feed = feed_of(store, config)
    rows, shared, _ = jax.tree.map(lambda x: x[0, 0], feed.gather(-1, feed.plan.choose_groups(0)[-1]))
    assert len(shared.timelines.time) < len(rows)
    assert shared.impressions.positions.any(axis=0).all()  # some rows have more events than they may read

    fitted = fit(store, config)
    model = Ranker(fitted.fields, fitted.tasks(store.description), config.model)
    alone = Batcher(store, fitted, config, store.rows("train")).gather_batch(rows)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def differentiate(params, batch):
        logits = model.apply(params, batch).logits * (rows != PADDING)[:, None]
        return logits.mean(), logits

    params = random_parameters(model, alone)
    found, expected = (differentiate(params, batch) for batch in (shared, alone))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


def test_segments_of_one_row_are_plain_rows(store):
    settings = TINY | {"model.encoder": "joint"}
    assert type(feed_of(store, resolve(settings | {"train.segment_rows": 1}))) is RowFeed
    assert type(feed_of(store, resolve(settings | {"train.segment_rows": 2}))) is SegmentFeed
    assert type(feed_of(store, resolve(settings | {"model.shared_window": False}))) is RowFeed  # as in stored runs
