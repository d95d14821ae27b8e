import numpy as np

from hetero_mmoe.leaks.results import Suspect, doubt_result

RANDOM = np.random.default_rng(0)
PERSON = RANDOM.integers(300, size=4000)
LABELS = (RANDOM.random(300) < 0.3)[PERSON]
NOISE = RANDOM.normal(size=4000)


def doubt(auc, **columns):
    suspects = [
        Suspect(name, "Mend it.", x[:3000], x[3000:], x.dtype.kind == "i", is_item=name == "item")
        for name, x in columns.items()
    ]
    return doubt_result(auc, LABELS[:3000], LABELS[3000:], lambda: suspects)


def test_the_suspect_that_alone_comes_closest_is_named():
    assert "cause is person, which alone gives 1.000. Mend it." in doubt(0.999, noise=NOISE, person=PERSON)
    assert "cause is fee" in doubt(0.999, weak=LABELS + NOISE, fee=np.where(LABELS, NOISE, np.nan))
    assert "No input explains it" in doubt(0.999, constant=np.zeros(4000))
    assert "No input explains it" in doubt(0.999, weak=LABELS + NOISE)


def test_a_high_auc_is_doubted_only_if_one_suspect_reaches_it_alone():
    assert doubt(0.95, weak=LABELS + NOISE) is None
    assert "cause is strong" in doubt(0.95, strong=2.4 * LABELS + NOISE)


def test_suspects_are_not_even_listed_for_an_ordinary_auc():
    assert doubt_result(0.8, LABELS, LABELS, lambda: 1 / 0) is None


def test_an_items_popularity_raises_the_bar_but_hides_no_leak():
    popularity = 1.9 * LABELS + NOISE  # an AUC of about 0.91
    assert "cause is fee" in doubt(0.987, fee=popularity)
    assert doubt(0.987, item=popularity) is None
    assert "too good" in doubt(0.999, item=popularity)
    assert "cause is fee" in doubt(0.987, item=popularity, fee=3 * LABELS + NOISE)
    assert "cause is item" in doubt(0.987, item=PERSON)
    assert "No input explains it" in doubt(0.987, item=LABELS + NOISE)
