import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hetero_mmoe.batch import Field
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.data.batching.batches import split_time
from hetero_mmoe.model import EventWindow, match_flag
from hetero_mmoe.model.encoders.counting_attention import OUTCOME_WIDTH, CountingAttention, Queries
from hetero_mmoe.model.encoders.tiles import choose_tile_size, cut_tiles
from tests.batches import FIELDS, random_batch

SHARED = tuple(field for field in FIELDS if field.on_candidate and field.on_event)
CONFIG = ModelConfig(width=4, window=12)


def sum_events(layer, queries, events, change=0.0):
    variables = layer.init(jax.random.key(0), method=lambda layer: layer.query)
    relations = variables["params"]["relations"]
    variables["params"]["relations"] = np.random.default_rng(0).normal(0, change, relations.shape).astype("f4")
    bound = layer.bind(variables)
    return bound.sum_events(queries, events), np.asarray(bound.relation_weights)


def test_the_sums_follow_their_formula_for_every_kind_of_field():
    random = np.random.default_rng(0)
    cutoffs = np.array([0, 1, 9, 20])
    seconds = random.integers(1, 10**5, 20).cumsum()
    now = seconds[-1] + np.array([5, 50, 500, 5000])
    event_cells = random_batch([0], 20).timelines.fields
    cells = random_batch(cutoffs, 1, seed=1).impressions.fields
    tokens = random.normal(size=(20, 4 + OUTCOME_WIDTH)).astype("f4")
    vectors = random.normal(size=(4, 2, 4)).astype("f4")
    queries = jax.tree.map(lambda x: jnp.asarray(x)[None], Queries(vectors, cells, split_time(now * 10**6), cutoffs))
    events = jax.tree.map(jnp.asarray, EventWindow(tokens[None], split_time(seconds * 10**6)[None], event_cells))
    sums, weights = sum_events(CountingAttention(CONFIG, SHARED), queries, events, change=0.2)

    for row, cutoff in enumerate(cutoffs):
        flags = [match_flag(f.kind, events.cells[f.name], queries.cells[f.name][:, row])[0] for f in SHARED]
        for head, head_weights in enumerate(weights):
            is_content = head < 2
            expected = np.zeros(5 if is_content else 1 + OUTCOME_WIDTH)
            for n in range(max(cutoff - 12, 0), cutoff):
                relations = [*(flag[n] - 1 for flag in flags), np.log1p(now[row] - seconds[n]) - 11]
                logit = head_weights @ [*relations, np.log(cutoff - n) - 3]
                if is_content:
                    logit += vectors[row, head] @ tokens[n, :4]
                expected += np.exp(logit) * np.r_[1, tokens[n, :4] if is_content else tokens[n, 4:]]
            found = sums.tokens[0, row, head] if is_content else sums.outcomes[0, row, head - 2]
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * expected[0])


def test_at_the_start_heads_count_the_matches_and_all_events():
    stores = jnp.array([[3, 5, 3, 3, 7, 5]])
    events = EventWindow(jnp.zeros((1, 6, 4 + OUTCOME_WIDTH)), jnp.zeros((1, 6, 2), int), {"store": stores})
    queries = Queries(
        jnp.zeros((1, 3, 2, 4)), {"store": jnp.array([[3, 3, 9]])}, jnp.ones((1, 3, 2), int), jnp.array([[6, 3, 6]])
    )
    layer = CountingAttention(CONFIG, (Field("store", "index", 10, on_event=True),))
    sums, _ = sum_events(layer, queries, events)
    np.testing.assert_allclose(sums.outcomes[0, :, :2, 0], [[3, 6], [2, 3], [0, 6]], atol=1e-3)


@pytest.mark.parametrize("size", [1, 2, 5, 16])
@pytest.mark.parametrize("timeline", [[0] * 11, [4, 3, 2, 1, 0], [1, 4, 1, 1, 1, 0, 1, 1, 4, 2, 3], [3]])
def test_every_row_has_one_place_in_a_tile_of_its_timeline(timeline, size):
    timeline = jnp.array(timeline)
    rows = jnp.arange(len(timeline))
    tiles = cut_tiles(timeline, 5, size)
    np.testing.assert_array_equal(tiles.scatter(tiles.gather(rows)), rows)
    np.testing.assert_array_equal(tiles.timeline[tiles.place // size], timeline)


def test_tiles_are_as_large_as_the_sharing_allows():
    assert choose_tile_size(rows=32, timelines=1) == 32
    assert choose_tile_size(rows=32, timelines=32) == 1
    assert 1 < choose_tile_size(rows=128, timelines=4) < 32
