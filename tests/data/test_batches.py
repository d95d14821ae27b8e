import jax
import numpy as np
import pytest

from hetero_mmoe.config import resolve
from hetero_mmoe.cores import prefetched
from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.batches import Batcher, pad_rows
from hetero_mmoe.data.fitting import fit
from tests.batches import feed_of
from tests.logs import START, fingerprints, prepared, shown


def test_a_batch_holds_the_latest_events_oldest_first(tmp_path):
    store = prepared(tmp_path, {"shown": shown()}, history={"from_impressions": True})
    batch = Batcher(store, fit(store), resolve({"data.history_length": 3})).gather_batch(np.array([0, 2, 9]))
    expected = [fingerprints(None, None, None), fingerprints("i0", "i1", None), fingerprints("i6", "i7", "i8")]
    np.testing.assert_array_equal(batch.timelines.fields["item"], ids.halves(np.array(expected, np.uint64)))
    assert batch.impressions.cutoff.tolist() == [0, 2, 3]


def test_id_zero_and_a_missing_id_are_events_and_not_padding(tmp_path):
    store = prepared(tmp_path, {"shown": shown(item=[0, ""] * 10)}, history={"from_impressions": True})
    batch = Batcher(store, fit(store), resolve({})).gather_batch(np.array([2]))
    assert batch.impressions.cutoff.tolist() == [2]
    assert batch.timelines.fields["item"][0, :2].any(axis=-1).tolist() == [True, False]


@pytest.mark.parametrize("encoder", ["joint", "streaming"])
def test_rewriting_everything_after_the_cutoff_leaves_the_training_batches_identical(tmp_path, encoder):
    def rows(seed, count, first_second, scale):
        random = np.random.default_rng(seed)
        return {
            "user": random.integers(9 * scale, size=count).tolist(),
            "time": (START + first_second + random.integers(1000, size=count)).tolist(),
            "item": random.integers(30 * scale, size=count).tolist(),
            "price": (scale * random.random(count)).tolist(),
            "tags": ["|".join(map(str, random.integers(9 * scale, size=2 * scale))) for _ in range(count)],
            "photo": [f"{scale * random.random()} 1" for _ in range(count)],
            "click": random.integers(2, size=count).tolist(),
            "order": random.integers(2, size=count).tolist(),
            "weight": (scale * random.random(count)).tolist(),
        }

    def training(folder, future):
        files = {
            name: {column: future[column] + cells for column, cells in rows(seed, 100, 0, 1).items()}
            for seed, name in enumerate(["shown", "events"])
        }
        features = {"item": "id", "price": "number", "tags": "ids", "photo": "vector"}
        store = prepared(
            folder,
            files,
            features=features,
            weight="weight",
            history={"events": "events.csv", "from_impressions": True, "features": list(features)},
            tasks={"click": {"label": "click"}, "order": {"label": "order", "given": "click", "window": "60s"}},
            split={"valid": START + 1000, "test": START + 1500},
        )
        feed = feed_of(store, config := resolve({"train.batch_size": 32, "model.encoder": encoder}))
        return fit(store, config), [feed.load(step) for step in range(8)]

    one, other = training(tmp_path / "a", rows(5, 50, 1000, 1)), training(tmp_path / "b", rows(6, 900, 1000, 3))
    assert one[0] == other[0]
    assert one[1][0][0].batch.impressions.counts[..., 1:, :, :-1].any()
    jax.tree.map(np.testing.assert_array_equal, one[1], other[1])


@pytest.mark.parametrize("cells", [[1, 2, 3, 1e300, "", "-inf", 0, 7] * 3, [5] * 24, [""] * 24])
def test_numbers_are_scaled_in_order_into_the_unit_interval(tmp_path, cells):
    store = prepared(tmp_path, {"shown": shown(24, price=cells)}, features={"price": "number"})
    scaled = Batcher(store, fit(store), resolve({})).gather_batch(np.arange(24)).impressions.fields["price"]
    raw = store.impressions["f0"]
    known = ~np.isnan(raw)
    np.testing.assert_array_equal(np.isnan(scaled), ~known)
    assert ((scaled[known] >= 0) & (scaled[known] <= 1)).all()
    assert (np.diff(scaled[known][np.argsort(raw[known])]) >= 0).all()


def test_the_calendar_chooses_the_derived_fields(tmp_path):
    for calendar, names in ((None, ["@hour", "@weekday"]), (["hour"], ["@hour"]), ([], [])):
        fields = fit(prepared(tmp_path, {"shown": shown()}, calendar=calendar)).fields
        assert [field.name for field in fields] == ["item", *names]


def test_padding_rows_have_no_weight(tmp_path):
    store = prepared(tmp_path, {"shown": shown(w=[3] * 20)}, weight="w")
    targets = Batcher(store, fit(store), resolve({})).gather_targets(pad_rows(np.array([4]), (2, 1, 2)))
    assert targets.weight.ravel().tolist() == [3, 0, 0, 0]


def test_prefetching_keeps_the_order_and_passes_errors_on():
    assert list(prefetched(str, range(9))) == list("012345678")
    with pytest.raises(ZeroDivisionError):
        list(prefetched(lambda i: 1 / i, [2, 1, 0]))
