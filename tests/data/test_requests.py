"""A loss that reads requests gets each whole, in one micro-batch."""

import collections

import jax
import numpy as np
import pytest

from hetero_mmoe.config import resolve
from hetero_mmoe.data.batching.batches import PADDING, Batcher
from hetero_mmoe.data.batching.plain import iterate_split
from hetero_mmoe.data.batching.requests import group_requests
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from hetero_mmoe.training.feed import RequestFeed, SegmentFeed
from tests.batches import feed_of
from tests.logs import START, prepared, shown

LISTWISE = {"train.loss": "listwise", "train.batch_size": 64, "train.micro_batch_tokens": 64, "data.history_length": 8}
ROWS = 900


def log_of_requests(folder, shared=False):
    """A user's requests are interleaved in time. Some rows have none, and one request is huge."""
    random = np.random.default_rng(0)
    users = np.where(np.arange(ROWS) < 150, 0, random.integers(6, size=ROWS))
    pages = np.arange(ROWS) // 40 + random.integers(2, size=ROWS)
    requests = [f"{page}" if shared else f"{user} {page}" for user, page in zip(users, pages, strict=True)]
    requests = ["huge"] * 150 + ["" if row % 17 == 0 else name for row, name in enumerate(requests[150:])]
    clicks = random.integers(2, size=ROWS).tolist()
    log = shown(ROWS, user=[f"u{user}" for user in users], page=requests, click=clicks)
    return prepared(folder, {"shown": log}, request="page", history={"from_impressions": True})


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return log_of_requests(tmp_path_factory.mktemp("requests"))


def expected_requests(store, max_rows):
    by_key = collections.defaultdict(list)
    for row, key in enumerate(store.impressions["request"][store.rows("train")].tolist()):
        by_key[key or f"row {row}"].append(row)
    part_counts = {key: -(-len(rows) // max_rows) for key, rows in by_key.items()}
    return sorted(by_key[key][part::count] for key, count in part_counts.items() for part in range(count))


def requests_of_an_epoch(feed, store):
    found = []
    for step in range(feed.steps_per_epoch):
        count = 0
        for length_class, (units, examples) in enumerate(
            zip(feed.plan.choose_groups(step), feed.load(step), strict=True)
        ):
            all_rows = feed.gather(length_class, units).rows
            for micro_batch in np.ndindex(all_rows.shape[:2]):
                rows, (batch, targets, *_) = jax.tree.map(lambda x, at=micro_batch: x[at], (all_rows, examples))
                is_real = rows != PADDING
                count += is_real.sum()
                assert (targets.weight > 0).tolist() == is_real.tolist()
                assert (batch.impressions.cutoff >= store.history_lengths(rows).clip(max=8))[is_real].all()
                assert (batch.impressions.cutoff <= batch.timelines.time.shape[1]).all()
                found += [rows[targets.request == first].tolist() for first in set(targets.request[is_real])]
        assert 0 < count == feed.count_rows(step)
    return sorted(found)


@pytest.mark.parametrize(
    ("encoder", "rows", "kind"), [("joint", 1, RequestFeed), ("joint", 8, SegmentFeed), ("streaming", 32, SegmentFeed)]
)
def test_an_epoch_brings_each_request_once_and_whole(store, encoder, rows, kind):
    feed = feed_of(store, resolve(LISTWISE | {"model.encoder": encoder, "train.segment_rows": rows}))
    assert isinstance(feed, kind)
    assert requests_of_an_epoch(feed, store) == expected_requests(store, max_rows=64)


def test_requests_of_several_users_stay_whole_under_the_streaming_encoder(tmp_path):
    store = log_of_requests(tmp_path, shared=True)
    feed = feed_of(store, resolve(LISTWISE | {"model.encoder": "streaming"}))
    assert requests_of_an_epoch(feed, store) == expected_requests(store, max_rows=64)


def test_another_loss_gets_no_requests(store):
    assert feed_of(store, resolve({})).load(0)[0].targets.request is None


def test_without_a_column_a_request_is_one_users_instant(tmp_path):
    log = shown(40, user=["u", "u", "v", ""] * 10, time=[START + 60 * (row // 4) for row in range(40)])
    store = prepared(tmp_path, {"shown": log})
    requests = group_requests(store, slice(0, 40), max_rows=9)
    assert collections.Counter(np.bincount(requests.is_first.cumsum())[1:].tolist()) == {2: 10, 1: 20}


@pytest.mark.parametrize("keys", [{}, {"user": None, "time": None}])
def test_a_log_whose_rows_are_all_alone_is_refused(tmp_path, keys):
    store = prepared(tmp_path, {"shown": shown(100)}, **keys)
    with pytest.raises(InputError, match="no two training rows share one"):
        feed_of(store, resolve({"train.loss": "listwise"}))


@pytest.mark.parametrize(("split", "seed", "whole"), [("train", 0, False), ("train", 1, True), ("valid", None, False)])
def test_plain_batches_have_each_row_once(store, split, seed, whole):
    config = resolve({"data.history_length": 8, "model.encoder": "joint"})
    rng = None if seed is None else np.random.default_rng(seed)
    batches = list(iterate_split(Batcher(store, fit(store, config), config), store, split, 50, rng, whole))
    assert {batch.timelines.time.shape for batch, _ in (batches if whole else batches[:-1])} == {(50, 8, 2)}
    high, low = np.concatenate([batch.impressions.time[targets.weight > 0] for batch, targets in batches]).T
    times, expected = ((high.astype(np.int64) << 30) + low).tolist(), store.impressions["time"][store.rows(split)]
    assert sorted(times) == sorted(expected)
    assert (times == sorted(expected)) == (seed is None)
    if whole:
        sizes = [n for _, t in batches for n in collections.Counter(t.request[t.weight > 0]).values()]
        assert sorted(sizes) == sorted(map(len, expected_requests(store, max_rows=50)))
