import numpy as np
import pytest
from scipy.special import expit

from hetero_mmoe.clusters import NO_KEY, deal_clusters, design_effect, estimate_spread, find_copies, join_clusters
from hetero_mmoe.hashing import hash_rows


def copies_in(columns, labels):
    return find_copies(hash_rows(columns), labels, lambda rows: columns[:, rows])


def draw_columns(random, levels, rows):
    return np.stack([random.integers(count, size=rows) for count in levels])


def test_rows_are_linked_through_any_key_and_never_by_a_missing_one():
    people = np.array([1, 1, 2, 0, 0, 3], np.uint64)
    copies = np.array([0, 7, 7, 0, 0, 0], np.uint64)
    assert join_clusters(people, copies).tolist() == [0, 0, 0, 1, 2, 3]


@pytest.mark.parametrize("levels", [(60, 900, 70), (5, 5, 5, 5), (10, 5, 4), (4, 3, 2, 2)])
def test_oversampled_responders_are_copies_however_coarse_the_columns(levels):
    random = np.random.default_rng(0)
    columns = draw_columns(random, levels, 1000)
    labels = random.random(1000) < 0.1
    rows = np.r_[np.arange(1000), random.choice(np.flatnonzero(labels), 800)]
    assert (copies_in(columns[:, rows], labels[rows])[1000:] != NO_KEY).all()


@pytest.mark.parametrize("levels", [(3, 2), (4, 3, 2, 2), (300,), (300, 2), (10, 5, 4)])
def test_equal_rows_of_a_coarse_table_are_different_people(levels):
    random = np.random.default_rng(0)
    columns = draw_columns(random, levels, 6000)
    logits = sum(random.normal(size=count)[column] for count, column in zip(levels, columns, strict=True))
    assert (copies_in(columns, random.random(6000) < expit(logits - 1)) == NO_KEY).all()


def test_the_empty_rows_of_inactive_people_are_no_copies_but_a_few_much_copied_responders_are():
    columns = np.random.default_rng(0).normal(size=(3, 2000))
    columns[:, :600] = 0
    columns[:, 1500:] = columns[:, 1500:1505].repeat(100, axis=1)
    keys = copies_in(columns, np.arange(2000) >= 1500)
    assert (keys[:1500] == NO_KEY).all() and len(set(keys[1500:]) - {NO_KEY}) == 5


def test_parts_get_whole_clusters_and_their_share_of_each_class():
    random = np.random.default_rng(0)
    clusters = random.integers(1000, size=6000)
    labels = (random.random(1000) < 0.1)[clusters]
    part = deal_clusters(clusters, labels, [0.6, 0.2, 0.2], random)
    assert len(set(zip(clusters, part, strict=True))) == len(set(clusters))
    for rows in (labels, ~labels):
        assert np.bincount(part[rows]) / rows.sum() == pytest.approx([0.6, 0.2, 0.2], abs=0.015)


def test_the_spread_is_that_of_a_bootstrap_over_clusters():
    random = np.random.default_rng(0)
    values = random.normal(size=(300, 1)) + random.normal(size=(300, 12))
    clusters = np.arange(300).repeat(12)
    means = [values[random.integers(300, size=300)].mean() for _ in range(2000)]
    assert estimate_spread(values.ravel() / values.size, clusters).variance == pytest.approx(np.var(means), rel=0.1)
    assert design_effect(values.ravel(), clusters) == pytest.approx(6.5, rel=0.15)
