import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hetero_mmoe.batch import TIME_SHIFT, Field
from hetero_mmoe.config import EmbeddingConfig
from hetero_mmoe.model import MultiHashEmbed
from hetero_mmoe.model.dropout import dropout
from hetero_mmoe.model.embedding import hash_buckets
from hetero_mmoe.model.field_embed import FieldEmbed
from hetero_mmoe.model.relation import Recency, match_flag, seconds_between
from tests.batches import random_parameters

IDS = np.random.default_rng(0).integers(2**32, size=(5, 2), dtype=np.uint32)


def bucket(low, high, j, buckets):
    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    return mix(mix((low + 0x9E3779B9 * (j + 1)) % 2**32) ^ high) % buckets


@pytest.mark.parametrize("combiner", ["sum", "concat", "weighted"])
def test_combiners(combiner):
    layer = MultiHashEmbed(buckets=11, width=6, hashes=3, combiner=combiner)
    variables = random_parameters(layer, IDS)
    for (low, high), found in zip(IDS.tolist(), layer.apply(variables, IDS), strict=True):
        rows = [variables["params"]["table"][bucket(low, high, j, 11)] for j in range(3)]
        if combiner == "weighted":
            rows = [(1 + sum(other[6 + j] for other in rows)) * row[:6] for j, row in enumerate(rows)]
        np.testing.assert_allclose(found, np.concatenate(rows) if combiner == "concat" else sum(rows), atol=1e-6)


@pytest.mark.parametrize("half", [0, 1])
def test_the_hashes_are_uniform_and_independent_in_each_half(half):
    ids = np.zeros((20_000, 2), np.uint32)
    ids[:, half] = np.arange(20_000) * 16
    first, second = np.asarray(hash_buckets(ids, 16, 2)).T
    counts = np.bincount(first * 16 + second, minlength=256)
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 350  # chi-squared, of 255 degrees


def test_dropout_keeps_the_mean_and_goes_by_each_rows_seed():
    found = np.asarray(dropout(jnp.ones((3, 100, 100)), 0.25, jnp.array([1, 2, 1], jnp.uint32)))
    assert found.mean() == pytest.approx(1, abs=0.02)
    assert (found[0] == found[2]).all()
    assert ((found[0] == 0) & (found[1] == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


def embedded(field, cells):
    layer = FieldEmbed(field, 4, EmbeddingConfig())
    return np.asarray(layer.apply(random_parameters(layer, cells), cells))


def test_ids_are_averaged_and_an_empty_cell_is_the_missing_id():
    a, b, none = IDS[0], IDS[1], np.zeros(2, np.uint32)
    pooled = embedded(Field("x", "ids"), np.array([[a, b, none], [none, none, none]]))
    single = embedded(Field("x", "id"), np.array([a, b, none]))
    np.testing.assert_allclose(pooled, [single[:2].mean(axis=0), single[2]], atol=1e-6)


def test_a_number_is_piecewise_linear_and_a_missing_one_is_its_own_value():
    low, middle, high, missing = embedded(Field("x", "number"), np.float32([0, 1 / 32, 1 / 16, np.nan]))
    np.testing.assert_allclose(middle, (low + high) / 2, atol=1e-6)
    assert np.isfinite(missing).all()
    assert not np.allclose(missing, low)


def test_recency_follows_its_formula():
    position, age = jnp.array([[0, 5, 900]]), jnp.array([[0.0, 60.0, 1e7]])
    variables = random_parameters(Recency(4), position, age)
    found, p = Recency(4).apply(variables, position, age), variables["params"]
    for i, (back, seconds) in enumerate(zip(position[0].tolist(), age[0].tolist(), strict=True)):
        ramps = [np.clip(np.log2(1 + x) / 2 - k, 0, 1) - 0.5 for x, n in ((back, 8), (seconds, 14)) for k in range(n)]
        np.testing.assert_allclose(
            found[0, i], p["positions"][min(back, 64)] + ramps @ p["project"]["kernel"], atol=1e-5
        )


def test_gaps_between_epoch_times_keep_their_milliseconds():
    now = (1_700_000_000 * 10**6 >> TIME_SHIFT << TIME_SHIFT) + 5  # just past a carry
    gaps = np.array([1_000, 1_000_000, 10**14])
    halves = [
        jnp.asarray(np.stack(np.divmod(t, 1 << TIME_SHIFT), axis=-1)) for t in (now - gaps[None], np.array([now]))
    ]
    np.testing.assert_allclose(seconds_between(halves[0], halves[1][:, None])[0], gaps / 1e6, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "events", "candidate", "flags"),
    [
        ("id", [[1, 2], [1, 3], [0, 0]], [1, 2], [1, 0, 0]),
        ("id", [[0, 0]], [0, 0], [0]),
        ("ids", [[[1, 1], [0, 0]], [[2, 2], [1, 1]], [[0, 0], [0, 0]]], [[1, 1], [2, 2]], [0.5, 1, 0]),
        ("ids", [[[0, 0]]], [[0, 0]], [0]),
        ("index", [3, 4], 3, [1, 0]),
        ("number", [0.5, 0.75, np.nan], 0.5, [1, np.exp(-2), 0]),
        ("vector", [[2.0, 0], [0, 1], [0, 0], [np.nan, np.nan]], [1.0, 0], [1, 0, 0, 0]),
    ],
)
def test_match_flags(kind, events, candidate, flags):
    dtype = jnp.uint32 if kind in ("id", "ids") else None
    found = match_flag(kind, jnp.array([events], dtype), jnp.array([candidate], dtype))
    np.testing.assert_allclose(found[0], flags, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 3)])
def test_each_plain_integer_is_one_id_and_the_same_as_its_pair(dtype, shape):
    layer = MultiHashEmbed(buckets=1009, width=4)
    variables = random_parameters(layer, IDS)
    ids = np.arange(-1, np.prod(shape) - 1).reshape(shape)
    expected = layer.apply(variables, ids.astype("<i8")[..., None].view("<u4"))
    assert expected.shape == (*shape, 4)
    np.testing.assert_array_equal(layer.apply(variables, ids.astype(dtype)), expected)
    np.testing.assert_allclose(jax.jit(layer.apply)(variables, ids.astype(dtype)), expected, atol=1e-6)


def test_long_ids_keep_their_high_half_and_what_could_be_misread_is_refused():
    layer = MultiHashEmbed(buckets=1009, width=4)
    variables = random_parameters(layer, IDS)
    np.testing.assert_array_equal(layer.apply(variables, IDS.view("<u8")[:, 0]), layer.apply(variables, IDS))
    with pytest.raises(ValueError, match="astype"):
        layer.apply(variables, np.zeros((4, 3), np.uint32))
    with pytest.raises(TypeError, match=r"f(loat)?32"):
        layer.apply(variables, np.zeros((4, 2), np.float32))
