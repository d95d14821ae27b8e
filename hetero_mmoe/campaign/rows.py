"""Each row's part: for training, validation or testing; its cluster; and whether down-sampling keeps it."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from hetero_mmoe.campaign.as_of import read_one_time
from hetero_mmoe.campaign.identities import Identities, has_repeated_labels
from hetero_mmoe.campaign.pipeline import Campaign, Split
from hetero_mmoe.campaign.records import Records
from hetero_mmoe.campaign.shares import LabelRange, find_range
from hetero_mmoe.clusters import NO_KEY, Clusters, Keys, deal_clusters, join_clusters
from hetero_mmoe.errors import InputError
from hetero_mmoe.hashing import scramble
from hetero_mmoe.tables import cells
from hetero_mmoe.tables.notation import Notation

Parts = Int[np.ndarray, " rows"]  # an index into PARTS, or LEFT_OUT
Flags = Bool[np.ndarray, " rows"]
PARTS = ("training", "validation", "test")
LEFT_OUT = -1
_FEWEST_OF_A_CLASS, _FOLDS, _FEWEST_TEST_GROUPS = 2, 6, 10


@dataclass(frozen=True)
class Rows:
    labels: Float[np.ndarray, " rows"]
    is_amount: bool
    is_positive: Bool[np.ndarray, " rows"]  # the label is 1, or the amount is high
    weights: Float[np.ndarray, " rows"]  # with a mean of 1
    weight_column: str | None
    part: Parts
    clusters: Clusters
    fitted: Bool[np.ndarray, " rows"]  # the training rows that down-sampling keeps
    kept_share: float  # of the training rows that are not positive
    lots: Float[np.ndarray, " rows"]  # random, from 0 to 1, and the same for one cluster
    notices: list[str]

    @property
    def folds(self) -> Int[np.ndarray, " rows"]:
        return (self.lots * 2**20).astype(int) % _FOLDS

    @property
    def refitted(self) -> Bool[np.ndarray, " rows"]:
        """The `fitted` rows, and the validation rows that the same down-sampling keeps."""
        return self.fitted | ((self.part == 1) & (self.is_positive | (self.lots * 2**30 % 1 < self.kept_share)))

    @property
    def label_range(self) -> LabelRange:
        return find_range(self.labels[self.fitted]) if self.is_amount else LabelRange(0, 1)

    def weigh(self, chosen: Flags) -> Float[np.ndarray, " chosen"]:
        """Returns weights by which the `chosen` rows stand for their whole parts, though a class was sampled."""
        strata = 2 * (self.part - LEFT_OUT) + self.is_positive
        totals = np.bincount(strata, self.weights)[strata[chosen]]
        chosen_totals = np.bincount(strata[chosen], self.weights[chosen])[strata[chosen]]
        weights = self.weights[chosen] * totals / chosen_totals
        return weights / weights.mean() if len(weights) else weights

    def sampled(self, chosen: Bool[np.ndarray, " rows"], most: int) -> Bool[np.ndarray, " rows"]:
        """Returns at most so many of the `chosen` rows, with as many of the rarer class as fit in half of them."""
        found = np.zeros_like(chosen)
        room = most
        if self.is_amount:  # a sample that favoured the high amounts would have another mean
            strata = [np.flatnonzero(chosen)]
        else:
            strata = [np.flatnonzero(chosen & ~self.is_positive), np.flatnonzero(chosen & self.is_positive)]
        for i, stratum in enumerate(sorted(strata, key=len)):
            taken = stratum[np.argsort(self.lots[stratum])[: room // (len(strata) - i)]]
            found[taken] = True
            room -= len(taken)
        return found


def split_rows(campaign: Campaign, records: Records, identities: Identities) -> Rows:
    split = campaign.split
    is_positive = records.is_positive
    if records.is_amount and campaign.downsample:
        raise InputError(f"{campaign.name}: {campaign.label!r} is an amount, so it has no class to `downsample`.")
    random = np.random.default_rng(campaign.selection.seed)
    salt = random.integers(2**63, dtype=np.uint64)
    notices = [*records.notices, *identities.notices]
    is_used = records.is_labelled & ~identities.is_oversampled

    part = np.full(len(is_positive), LEFT_OUT)
    if split.time:
        part[is_used] = _split_by_time(campaign, records, identities, is_used, random)
    else:
        keys = [records.groups] if split.group else [identities.people, identities.copies]
        shares = [1 - float(split.valid) - float(split.test), float(split.valid), float(split.test)]
        part[is_used] = deal_clusters(join_clusters(*keys)[is_used], is_positive[is_used], shares, random)

    keys = [identities.people, identities.copies]
    if split.group or (split.time and _do_labels_repeat(campaign, records, identities, is_used)):
        part = _confine_to_one_part(part, join_clusters(*keys), random, notices)
    _check_classes(campaign, records, part, notices)
    if split.group:
        keys += _groups_to_resample(split.group, records.groups, part, keys, notices)
    clusters = join_clusters(*(np.where(part == LEFT_OUT, np.uint64(NO_KEY), key) for key in keys))

    fitted = part == 0
    others = np.flatnonzero(fitted & ~is_positive)
    count = max(round(campaign.downsample * is_positive[fitted].sum()), 1) if campaign.downsample else len(others)
    fitted[random.permutation(others)[count:]] = False
    return Rows(
        labels=records.labels,
        is_amount=records.is_amount,
        is_positive=is_positive,
        weights=records.weights,
        weight_column=records.weight_column,
        part=part,
        clusters=clusters,
        fitted=fitted,
        kept_share=min(count / len(others), 1),
        lots=_draw_lots(records, clusters, salt),
        notices=notices,
    )


def _do_labels_repeat(campaign: Campaign, records: Records, identities: Identities, is_used: Flags) -> bool:
    if campaign.events:  # each row has a horizon of its own, however long a person stays away
        return False
    if identities.copies.any():
        return True
    return has_repeated_labels(identities.people, records.is_positive, is_used, records.time)


def _split_by_time(
    campaign: Campaign, records: Records, identities: Identities, is_used: Flags, random: np.random.Generator
) -> Parts:
    """Returns the parts of the used rows. Those of one time stay together, unless only the test rows have a start."""
    split = campaign.split
    notation = campaign.selection.notation
    time = records.time[is_used]
    if isinstance(split.valid, str):
        return np.searchsorted(_read_starts(split, notation), time, "right")
    if isinstance(split.test, str):
        people = join_clusters(identities.people)[is_used]
        is_earlier = time < _read_start(split, "test", notation)
        is_positive = records.is_positive[is_used]
        part = np.full(len(time), 2)
        shares = [1 - split.valid, split.valid]
        part[is_earlier] = deal_clusters(people[is_earlier], is_positive[is_earlier], shares, random)
        return part
    earlier = np.searchsorted(np.sort(time), time) / len(time)
    return np.searchsorted([1 - split.valid - split.test, 1 - split.test], earlier + 1e-12, "right")


def _read_start(split: Split, key: str, notation: Notation) -> int:
    try:
        return read_one_time(getattr(split, key), Notation(time_format=split.time_format).over(notation))
    except cells.BadCell as bad:
        raise InputError(f"`split.{key}`: {getattr(split, key)!r} {bad.problem}") from None


def _read_starts(split: Split, notation: Notation) -> list[int]:
    starts = [_read_start(split, key, notation) for key in ("valid", "test")]
    if starts[0] >= starts[1]:
        raise InputError("`split.valid` must be earlier than `split.test`.")
    return starts


def _confine_to_one_part(part: Parts, clusters: Clusters, random: np.random.Generator, notices: list[str]) -> Parts:
    """Gives each cluster one of the parts that it has rows in, and leaves out its rows in the others.

    Leaving out only the later rows would leave no test rows where everybody has a row in every month.
    """
    rows = np.flatnonzero(part != LEFT_OUT)
    sizes = np.bincount(part[rows], minlength=len(PARTS))
    # The first of some exponential clocks to ring is chosen in proportion to its rate.
    clocks = random.exponential(size=(clusters.max() + 1, len(PARTS)))[clusters[rows], part[rows]] / sizes[part[rows]]
    earliest = np.full(clusters.max() + 1, np.inf)
    np.minimum.at(earliest, clusters[rows], clocks)
    dropped = rows[clocks > earliest[clusters[rows]]]
    if len(dropped):
        notices.append(
            f"People with rows in more than one part of the split: {len(np.unique(clusters[dropped])):,}. A model "
            f"could recall their labels, so each counts in one part only. Rows left out: {len(dropped):,}."
        )
    confined = part.copy()
    confined[dropped] = LEFT_OUT
    return confined


def _groups_to_resample(name: str, groups: Keys, part: Parts, keys: list[Keys], notices: list[str]) -> list[Keys]:
    """Returns the groups, unless they are too few for an interval."""
    is_test = part == 2
    count = len(np.unique(join_clusters(*(key[is_test] for key in [groups, *keys]))))
    if count >= _FEWEST_TEST_GROUPS:
        return [groups]
    notices.append(
        f"The test rows are too few separate groups of {name!r} to resample: {count}. "
        "The intervals hold for new people of those groups, and do not cover how other groups may differ."
    )
    return []


def _check_classes(campaign: Campaign, records: Records, part: Parts, notices: list[str]) -> None:
    for i, name in enumerate(PARTS):
        positives = int(records.is_positive[part == i].sum())
        rows = int((part == i).sum())
        if min(positives, rows - positives) >= _FEWEST_OF_A_CLASS:
            continue
        counted = f"{campaign.name}: {positives:,} of the {rows:,} {name} rows"
        keys = "the target, `horizon` and `active`" if campaign.events else "`label`, `positive` and `split`"
        if records.is_amount:
            problem = (
                f"{counted} have a high {campaign.label!r}, and each part needs {_FEWEST_OF_A_CLASS} high amounts and "
                f"{_FEWEST_OF_A_CLASS} low ones. Check {keys}."
            )
        else:
            problem = f"{counted} are positive, and each part needs {_FEWEST_OF_A_CLASS} of both classes. Check {keys}."
        raise InputError(" ".join([problem, *notices]))


def _draw_lots(records: Records, clusters: Clusters, salt: np.uint64) -> Float[np.ndarray, " rows"]:
    """Returns a random number for each cluster, from the id or the number of its first row."""
    names = np.where(records.ids == NO_KEY, np.arange(len(clusters), dtype=np.uint64), records.ids)
    first_rows = np.unique(clusters, return_index=True)[1]
    return (scramble(names[first_rows][clusters] ^ salt) >> np.uint64(11)) / 2.0**53
