import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.feature_selection import f_classif
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection import inputs, local, select
from hetero_mmoe.selection.blocks import value_counts
from hetero_mmoe.selection.levels import Levels
from hetero_mmoe.selection.settings import METHODS, PARTS
from tests.selection import naive


def assert_same(found, expected):
    assert found.features == [pick[0] for pick in expected]
    np.testing.assert_allclose([pick[1:] for pick in found.selected], [pick[1:] for pick in expected], 1e-5, 1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", METHODS)
def test_every_method_agrees_with_a_naive_reference(method, seed, monkeypatch):
    monkeypatch.setattr(inputs, "_BLOCK_CELLS", 500 * 3**seed)
    x, y = naive.table(seed, columns=14, classes=2 + seed)
    assert_same(select(x, y, 5, method=method), naive.select(x, y, 5, method))


@pytest.mark.parametrize("method", ["FCQ", "MID"])
def test_a_continuous_target_and_more_columns_than_one_guess_covers(method):
    x, y = naive.table(5, rows=150, columns=40, classes=0)
    assert_same(select(x, y, 4, method=method), naive.select(x, y, 4, method))


@pytest.mark.parametrize("method", ["FCQ", "FCD"])
def test_columns_outside_the_shortlist_are_still_picked_when_they_win(method):
    random = np.random.default_rng(7)
    y, x = random.integers(2, size=400), random.normal(size=(400, 40))
    x[:, :4] += y[:, None] * np.array([[30, 25, 20, 0.5]])
    assert_same(select(x, y, 8, method=method), naive.select(x, y, 8, method))


def test_few_levels_on_many_rows():
    x, y = naive.table(6, rows=1500, columns=9)
    assert_same(select(x := np.clip(x.round(), -2, 2), y, 6, method="MIQ"), naive.select(x, y, 6, "MIQ"))


@pytest.mark.parametrize(
    ("file", "target", "method", "picks"),
    [
        ("peng_mrmr/test_colon_s3.csv.gz", "class", "MIQ", "v765 v1123 v1772 v286 v467 v377 v513 v1325 v1972 v1412"),
        ("peng_mrmr/test_colon_s3.csv.gz", "class", "MID", "v765 v1582 v1672 v513 v1671 v1325 v1381 v1972 v1423 v1412"),
        ("peng_mrmr/test_lung_s3.csv.gz", "class", "MID", "v23 v126 v244 v133 v243 v30 v151 v167 v19 v270"),
        ("madelon/madelon.parquet", "y", "FCQ", "x475 x481 x48 x170 x410 x285 x241 x323 x424 x496 x333 x296"),
    ],
)
def test_the_known_selections(public_data, file, target, method, picks):
    assert select(public_data / file, target, len(picks.split()), method=method).features == picks.split()


@pytest.mark.parametrize("method", ["FCQ", "MID", "RFRQ"])
def test_files_that_spill_to_disk_give_what_memory_gives(tmp_path, method, monkeypatch):
    monkeypatch.setattr(local, "MEMORY_BYTES", 1000)
    x, y = naive.table(1)
    frame = pd.DataFrame(x).rename(columns=str).assign(y=y)
    frame[:150].to_csv(tmp_path / "part-0.csv", index=False)
    frame[150:].to_parquet(tmp_path / "part-1.parquet", index=False)
    assert_same(select(tmp_path / "part-*", "y", 5, method=method), select(frame, "y", 5, method=method).selected)


@pytest.mark.parametrize("relevance", PARTS["relevance"])
def test_every_relevance_puts_signal_above_noise(relevance):
    random = np.random.default_rng(0)
    x, kind = random.normal(size=(300, 2)), random.choice(["a", "b", "c"], 300)
    y = 2 * x[:, 1] + 3 * (kind == "b") + random.normal(size=300) > 1
    found = select({"noise": x[:, 0], "signal": x[:, 1], "kind": kind}, y, 3, relevance=relevance, redundancy="none")
    assert found.features[-1] == "noise"


@pytest.mark.parametrize("combine", PARTS["combine"])
@pytest.mark.parametrize("redundancy", ["mi", "rdc", "hsic"])
def test_a_non_linear_redundancy_sees_a_parabola_and_pearson_does_not(redundancy, combine):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 600))
    x, options = np.c_[a, a**2, b], {"relevance": lambda x, y: np.array([1, 0.9, 0.8]), "combine": combine}
    assert select(x, a + b, 2, redundancy=redundancy, **options).features == [0, 2]
    assert select(x, a + b, 2, redundancy="pearson", floor=0.2, **options).features == [0, 1]


def test_random_features_approximate_the_exact_hsic():
    x, y = naive.table(2, rows=200)
    for pair in ([0, 1], [3, 4], [5, 6]):
        found = select(x[:, pair], y, 2, redundancy="hsic", combine="difference").selected[1].redundancy
        assert found == pytest.approx(naive.exact_hsic(*x[:, pair].T), abs=0.05)


def test_rdc_takes_two_independent_rare_flags_for_independent():
    x = np.random.default_rng(0).random((2000, 3)) < 0.05
    assert select(x[:, :2], x[:, 2], 2, method="FRQ").selected[1].redundancy < 0.1


def test_t_is_students_and_categories_get_anova_eta_and_cramers_v():
    x, y = naive.table(3, classes=0)
    kind, other = (np.searchsorted(edges, x[:, i]) for i, edges in ((0, [-1, 0, 2]), (4, [0, 1])))
    t = select(x[:, :1], y > 0, 1, relevance="t").selected[0].relevance
    assert t == pytest.approx(abs(stats.ttest_ind(x[y > 0, 0], x[y <= 0, 0]).statistic))
    first, second = select(np.c_[kind, other], y, 2, categorical=[0, 1], keep=[0]).selected
    assert first.relevance == pytest.approx(naive.f(y, kind))
    assert second.redundancy == pytest.approx(stats.contingency.association(pd.crosstab(kind, other).to_numpy()))
    eta = select(np.c_[kind, x[:, 4]], y, 2, categorical=[0]).selected[1].redundancy
    assert eta == pytest.approx(np.sqrt(np.var([x[kind == own, 4].mean() for own in kind]) / x[:, 4].var()))


def test_a_users_own_functions_and_models():
    x, y = naive.table(4)
    own = {"relevance": f_classif, "redundancy": lambda a, b: np.corrcoef(a, b)[0, 1], "combine": np.subtract}
    assert_same(select(x, y, 5, **own), naive.select(x, y, 5, "FCD"))
    bent = np.abs(x[:, 7]) > 1
    assert select(x, bent, 1, relevance=DecisionTreeClassifier(max_depth=2)).features == [7]
    assert select(x, x[:, 5] + x[:, 0].std() * np.sin(np.arange(400)), 1, relevance=Ridge()).features == [5]
    for wrong in ({"relevance": lambda x, y: [1]}, {"redundancy": lambda a, b: np.nan}, {"relevance": Ridge()}):
        with pytest.raises(InputError):
            select(x, y, 2, **wrong)


def test_the_floor_can_change_the_picks():
    a, b, c = np.linalg.qr(np.c_[np.ones(99), np.random.default_rng(0).normal(size=(99, 3))])[0].T[1:]
    x, y = np.c_[a, b + 0.05 * a, c], 3 * a + 2 * b + c
    assert [select(x, y, 2, floor=floor).features for floor in (0.001, 0.1)] == [[0, 2], [0, 1]]


@pytest.mark.parametrize("first", [[0, -0.0, 1, np.nan, np.inf], [np.nan]])
def test_values_that_the_first_rows_lack_are_counted(first):
    random = np.random.default_rng(0)
    values = np.r_[random.choice(first, 5000), random.integers(-2, 40, 300)].astype(np.float32)
    np.testing.assert_equal(value_counts(values), np.unique(values[np.isfinite(values)], return_counts=True))


def test_an_edge_between_two_32_bit_floats_keeps_them_apart():
    values = np.array([1, np.nextafter(np.float32(1), np.float32(2))], np.float32)
    assert Levels(np.array([float(values[1]) - 1e-12]), binned=True).codes(values).tolist() == [0, 1]
