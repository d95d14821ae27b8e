"""The kinds of input on which selection tools have been reported to fail."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hetero_mmoe import limits
from hetero_mmoe.errors import InputError
from hetero_mmoe.selection import inputs, select
from hetero_mmoe.selection.blocks import value_counts
from hetero_mmoe.selection.levels import quantile_bins
from tests.selection import naive

each_kind = pytest.mark.parametrize("method", ["FCQ", "MID", "RFRQ"])
X, Y = naive.table(0, rows=600, columns=6)
FRAME = pd.DataFrame(X, columns=list("abcdef"))
RANDOM = np.random.default_rng(1).random((4, 600))


@each_kind
def test_constant_empty_and_copied_columns_are_skipped_with_the_reason(method):
    extra = {"same": 0.1, "empty": np.nan, "copy": FRAME.a, "line": 3 - 2e6 * FRAME.b, "lists": [[1]] * 600}
    found = select(FRAME.assign(**extra), Y, 20, method=method)
    assert sorted(found.features) == list("abcdef")
    for name, word in zip(extra, ["constant", "missing", "of 'a'", "of 'b'", "lists"], strict=True):
        assert word in found.skipped[name]
    assert "only 6 columns are usable" in found.notices[0]


@each_kind
def test_a_perfect_predictor_comes_first_with_a_warning(method):
    found = select(FRAME.assign(leak=0.1 * Y + 0.3), Y, 3, method=method)
    assert found.features[0] == "leak"
    assert "leakage" in found.notices[0]
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["selected"][0]["feature"] == "leak"


@each_kind
def test_a_huge_offset_or_range_changes_no_pick(method):
    plain, huge = FRAME.assign(f=1.0 * (FRAME.f > 0)), (FRAME + 1e9).assign(f=1e9 * (FRAME.f > 0))
    assert select(huge, Y, 6, method=method).features == select(plain, Y, 6, method=method).features


def test_a_shared_outlier_makes_no_copies():
    frame = FRAME.assign(twice=2 * FRAME.c)
    frame.iloc[:6] = [999_999_999] * 6 + [1_999_999_998]
    assert list(select(frame, Y, 2, method="MID").skipped) == ["twice"]


def test_a_leak_that_is_no_straight_line_is_noticed_by_mutual_information():
    assert "leakage" in select(FRAME.assign(refund=np.where(Y, RANDOM[0], np.nan)), Y, 1, method="MID").notices[0]


@each_kind
def test_a_weak_flag_beats_a_hundred_random_categories(method):
    random, y = np.random.default_rng(0), np.arange(2000) % 2
    table = {"junk": [f"j{i}" for i in random.integers(100, size=2000)], "flag": random.random(2000) < 0.45 + 0.1 * y}
    assert select(table, y, 1, method=method).features == ["flag"]


def test_ids_with_steps_or_a_repeat_are_skipped_and_sparse_ones_get_a_notice():
    ids = {"steps": 3 * np.arange(600), "repeat": np.r_[0, np.arange(599)], "sparse": np.sort(RANDOM[0] * 1e9).round()}
    found = select(ids, np.sort(Y), 1)
    assert (list(found.skipped), "If it is an id" in found.notices[0]) == (["steps", "repeat"], True)


def test_pandas_intervals_are_categories():
    cut = pd.cut(FRAME.a, 4)
    coded = select({"a": cut.cat.codes}, Y, 1, categorical="a")
    assert select({"a": cut}, Y, 1).relevance == pytest.approx(coded.relevance)


def test_a_word_in_most_cells_of_a_number_gets_a_notice():
    assert "'?'" in select({"a": np.where(RANDOM[0] < 0.7, "?", FRAME.a.astype(str))}, Y, 1).notices[0]


def test_bins_follow_values_not_their_range_and_a_common_value_gets_its_own():
    assert quantile_bins(value_counts(np.array([0, 1e9])), 10).size == 3
    codes = quantile_bins(value_counts(days := np.r_[np.arange(40), [999] * 960]), 10).codes(days)
    assert not set(codes[:40]) & set(codes[40:])


@each_kind
def test_gaps_give_finite_scores_and_noise_with_gaps_does_not_win(method):
    three_cells = np.full(600, np.nan)
    three_cells[[*np.flatnonzero(Y)[:2], Y.argmin()]] = 5, 5, -5
    gaps = {"noise": np.where(RANDOM[0] < 0.9, np.nan, RANDOM[1]), "three": three_cells}
    found = select(FRAME.mask(RANDOM[2][:, None].repeat(6, 1) < 0.05, np.inf).assign(**gaps), Y, 8, method=method)
    assert np.isfinite([pick[1:] for pick in found.selected]).all()
    assert not set(list(found.relevance)[:4]) & set(gaps)


def test_a_column_of_one_value_or_a_gap_is_a_flag():
    assert select(FRAME.assign(flag=np.where((Y == 1) & (RANDOM[0] < 0.8), 1, np.nan)), Y, 1).features == ["flag"]


@each_kind
@pytest.mark.parametrize("sample", [None, 100])
def test_a_row_id_does_not_win_but_a_distinct_float_can(method, sample):
    order = np.argsort(Y)
    ids = {"number": np.arange(600) + 10**6, "text": [f"u{i}" for i in range(600)], "score": np.sort(Y) + RANDOM[0]}
    found = select(FRAME.iloc[order].assign(**ids), Y[order], 2, method=method, sample=sample)
    assert found.features[0] == "score"
    assert all("an id" in found.skipped[name] for name in ("number", "text"))


@each_kind
@pytest.mark.parametrize("levels", [30, 400])
def test_a_real_category_wins_and_a_random_one_of_many_levels_does_not(method, levels):
    real = np.where(RANDOM[0] < 0.2 + 0.6 * Y, "m", np.where(RANDOM[1] < 0.5, "a", "z"))
    frame = pd.DataFrame({"random": (RANDOM[2] * levels).astype(int), "weak": FRAME.a, "real": real})
    found = select(frame, Y, 1, method=method, categorical=["random"])
    assert found.features == ["real"]
    assert found.relevance.get("random", 0) < found.relevance["real"] / 3


@pytest.mark.parametrize(
    "target", [np.array(["no", "yes"])[Y], Y == 1, 2 * Y - 1, Y + 0.5, pd.Categorical(Y), Y[:, None]]
)
def test_any_spelling_of_a_target_gives_the_same(target):
    np.testing.assert_allclose(select(X, target, 4).selected, select(X, Y, 4).selected)


def test_rows_without_a_target_are_left_out_with_a_notice():
    found = select(X, np.r_[Y[:500], [np.nan] * 100], 4)
    assert (found.features, found.rows) == (select(X[:500], Y[:500], 4).features, 500)
    assert found.notices == ["100 rows have no value for the target, and are left out."]


@pytest.mark.parametrize("method", ["FCQ", "MID"])
def test_tied_scores_go_to_the_earlier_column_in_any_blocks(method, monkeypatch):
    # Each column is the same values in another order within each class.
    y, random = np.arange(600) % 2, np.random.default_rng(0)
    x = np.stack([random.permuted((X[:, 0] + y).reshape(-1, 2), axis=0).ravel() for _ in range(5)], axis=1)
    for cells in (100, 999, 10**6):
        monkeypatch.setattr(inputs, "_BLOCK_CELLS", cells)
        assert select(x, y, 5, method=method, redundancy="none").features == [0, 1, 2, 3, 4]


def test_odd_names_come_back_unchanged():
    names = ["a.b", " c d", 'e"`', 7, "7", "y"]
    assert select(pd.DataFrame(X, columns=names), Y, 6).features == [names[i] for i in select(X, Y, 6).features]


def test_kept_columns_come_first_and_excluded_ones_never():
    best = select(FRAME, Y, 1).features[0]
    found = select(FRAME.assign(row=np.arange(600), after_1=Y), Y, 4, keep=["row"], exclude=["after_*", best.upper()])
    assert found.features[0] == "row"
    assert not {best, "after_1"} & set(found.relevance)


def test_down_sampling_is_seeded_exact_and_stratified():
    seen, rare = [], (RANDOM[0] < 0.1).astype(int)

    def spy(x, y):
        seen.append((x[:, 0].tolist(), np.bincount(y).tolist()))
        return np.ones(x.shape[1])

    for options in ({}, {}, {"seed": 1}, {"balance": True}, {"max_rows": 100}):
        select(X, rare, 1, relevance=spy, sample=300, **options)
    assert seen[0] == seen[1] != seen[2]
    assert seen[0][1] == pytest.approx(np.bincount(rare) / 2, abs=0.5)
    assert (seen[3][1], sum(seen[4][1])) == ([300 - rare.sum(), rare.sum()], 100)


def test_text_that_turns_up_late_makes_the_whole_column_categories(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    frame = pd.DataFrame({"a": FRAME.a, "code": [*((3 * Y + 7 * (RANDOM[0] < 0.5)) % 9)[:-1], "x"], "y": Y})
    frame.to_csv(tmp_path / "t.csv", index=False)
    found, declared = select(tmp_path / "t.csv", "y", 2), select(frame, "y", 2, categorical="code")
    assert found.relevance == pytest.approx(declared.relevance)
    assert "row 600: 'x'" in found.notices[0]


@pytest.mark.parametrize("cell", ["0{}/04/24", "1.2.{}"])
def test_formatted_numbers_and_dates_are_not_taken_for_categories_in_silence(cell):
    (notice,) = select({"x": [cell.format(1 + i % 7) for i in range(600)]}, Y, 1).notices
    assert f"not all plain numbers or dates (X, row 1: {cell.format(1)!r})" in notice


def test_dates_are_numbers_whether_typed_or_text():
    days = np.datetime64("2024-01-01") + (200 * RANDOM[0] + 50 * Y).astype(int)
    expected = naive.f(days.astype(float), Y)
    for column in (pa.array(days), days.astype(str)):
        assert select({"day": column}, Y, 1).selected[0].relevance == pytest.approx(expected)


@pytest.mark.parametrize(
    ("table", "target", "settings", "message"),
    [
        (X, np.ones(600), {}, "one class only"),
        (X, Y[:5], {}, "600 rows, and y has 5"),
        (FRAME, None, {}, "y is None"),
        (X[:3], [0, 1, 0], {"relevance": "mi_knn"}, "too few rows"),
        (X[:0], Y[:0], {}, "no rows"),
        (X, [*Y[1:], "x"], {}, "target is not all plain numbers"),
        (X, "u" + np.arange(600).astype(str).astype(object), {}, "600 classes"),
        (FRAME, pd.Series(Y)[::-1], {}, "different pandas indexes"),
        (FRAME, "g", {}, "no column"),
        (FRAME[["a", "a"]], Y, {}, "2 columns called 'a'"),
        ({"price": ["1,200", "3,400"]}, [0, 1], {}, "decimals or thousands"),
        (FRAME, Y, {"keep": ["a"], "exclude": ["a"]}, "cannot be kept"),
        (FRAME, Y, {"keep": ["a", "b"], "k": 1}, "Raise k"),
        (FRAME, Y, {"k": 0}, "whole number"),
        (FRAME, Y, {"method": "FQC"}, "Did you mean"),
        (FRAME, Y, {"metod": "MID"}, "Did you mean 'method'"),
    ],
)
def test_a_mistake_gets_a_clear_error(table, target, settings, message):
    with pytest.raises(InputError, match=message):
        select(table, target, **settings)


def test_a_row_of_totals_is_noticed():
    (notice,) = select({"x": [*RANDOM[0], 1.5]}, [*Y, Y.sum()], 1).notices
    assert "row of totals" in notice


def test_spellings_of_yes_are_one_class():
    words = np.where(Y, np.resize(["Yes", "yes", "TRUE"], len(Y)), np.resize(["no", "NO"], len(Y)))
    for y in (words, pd.Series(words, dtype="category")):
        assert select({"x": RANDOM[0]}, y, 1).relevance == pytest.approx(select({"x": RANDOM[0]}, Y, 1).relevance)


@pytest.mark.parametrize("block_bytes", [1000, 1 << 20])
@pytest.mark.parametrize(("early", "late"), [(("0", "1"), ("no", "yes")), ("NY", "ny"), (("False", "True"), "01")])
def test_a_target_may_change_its_spelling_late(tmp_path, monkeypatch, block_bytes, early, late):
    monkeypatch.setattr(limits, "ROW_BYTES", block_bytes)
    words = [(early if row < 500 else late)[label] for row, label in enumerate(Y.astype(int))]
    pd.DataFrame({"x": RANDOM[0], "y": words}).to_csv(tmp_path / "t.csv", index=False)
    found = select(tmp_path / "t.csv", "y", 1)
    assert found.relevance == pytest.approx(select({"x": RANDOM[0]}, Y, 1).relevance)
    assert not found.notices


def test_a_third_word_that_turns_up_late_makes_a_flag_categories(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    flag, y = np.where(RANDOM[0] + Y > 0.8, "true", "false"), np.where(Y, "yes", "no")
    frame = pd.DataFrame({"flag": [*flag[:560], *["unset"] * 40], "y": [*y[:550], *["maybe"] * 50]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    found = select(tmp_path / "t.csv", "y", 1)
    assert found.relevance == pytest.approx(select(frame, "y", 1, categorical=["flag", "y"]).relevance)
    assert found.notices == ["The target has 3 classes, and the smallest has 50 rows."]


def test_amounts_in_one_file_and_flags_in_another_are_not_merged_in_silence(tmp_path):
    pd.DataFrame({"x": np.arange(300) % 9, "y": Y[:300]}).to_csv(tmp_path / "1.csv", index=False)
    pd.DataFrame({"x": RANDOM[0][300:] > 0.5, "y": Y[300:]}).to_csv(tmp_path / "2.csv", index=False)
    (notice,) = select(tmp_path / "*.csv", "y", 1).notices
    assert "some cells say true or false" in notice
    with pytest.raises(InputError, match="The target is not all plain numbers"):
        select(tmp_path / "*.csv", "x", 1)


def test_stray_words_in_a_flag_and_in_the_target_are_told():
    table = pd.DataFrame({"flag": ["-", "unknown", *"0110" * 25], "y": ["-", "-", *["yes", "no"] * 50]})
    notices = " ".join(select(table, "y", 1).notices)
    assert "'flag' has 2 cells that are no number" in notices
    assert "The target has 3 classes, and the smallest has 2 rows." in notices
