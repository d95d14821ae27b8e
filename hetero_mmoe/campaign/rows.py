"""Each row's label and part: for training, validation or testing, and whether down-sampling keeps it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from hetero_mmoe.campaign.pipeline import Campaign, Split
from hetero_mmoe.data import ids
from hetero_mmoe.data.clock import Period
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import cells
from hetero_mmoe.tables.chunk import Chunk, one_time
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader

PARTS = ("training", "validation", "test")
_FEWEST_OF_A_CLASS = 2


@dataclass(frozen=True)
class Rows:
    labels: Float[np.ndarray, " rows"]
    part: Int[np.ndarray, " rows"]  # an index into PARTS, or -1 for a row with no label
    fitted: Bool[np.ndarray, " rows"]  # the training rows that down-sampling keeps
    kept_share: float  # of the training rows that did not respond
    file_ends: list[int]
    notices: list[str]

    def training_labels(self) -> list[Float[np.ndarray, " rows_of_a_file"]]:
        """NaN for all rows but the `fitted`."""
        return np.split(np.where(self.fitted, self.labels, np.nan), self.file_ends[:-1])


def read_rows(campaign: Campaign) -> Rows:
    split, parts, file_ends = campaign.split, [], []
    wanted = [name for name in (campaign.label, split.time, split.group, campaign.id) if name]
    spellings: set[str] = set()
    reader, period = Reader(campaign.source), Period()
    for number in range(len(reader.parts)):
        for chunk in reader.read(wanted, only=number):
            parts.append(_keys(chunk, campaign, period))
            if campaign.positive:
                spellings.update(chunk.classes(campaign.label).unique().drop_null().to_pylist())
        file_ends.append(sum(len(labels) for labels, _ in parts))
    if not parts:
        raise InputError(f"{campaign.table} has no rows.")
    absent, alike = cells.unmet(pa.array(spellings, pa.string()), campaign.positive)
    if absent:
        value = absent[0]
        raise InputError(
            f"{campaign.name}: no row's label is the `positive` {value!r}. {suggest(value, sorted(spellings))}"
        )
    labels, keys = map(np.concatenate, zip(*parts, strict=True))
    known, random, notices = ~np.isnan(labels), np.random.default_rng(campaign.selection.seed), []
    for value in alike:
        notices.append(f"Warning: the label {value!r} is negative, because `positive` has it only in another case.")
    if not known.all():
        notices.append(f"{(~known).sum():,} rows have no {campaign.label!r}, and are left out.")
    if not (split.time or split.group) and len(named := keys[known & (keys != ids.MISSING)]) > len(np.unique(named)):
        notices.append(
            f"Warning: {campaign.id!r} repeats, so one person can be in both training and test rows, which flatters "
            f"the model. Set `split: {{group: {campaign.id}}}`."
        )
    part = np.full(len(labels), -1)
    part[known] = _parts(campaign, labels[known], keys[known], random)
    for i, name in enumerate(PARTS):
        responders, rows = int(labels[part == i].sum()), int((part == i).sum())
        if min(responders, rows - responders) < _FEWEST_OF_A_CLASS:
            raise InputError(
                f"{campaign.name}: {responders:,} of the {rows:,} {name} rows respond, and each part needs "
                f"{_FEWEST_OF_A_CLASS} of both classes. Check `label`, `positive` and `split`."
            )

    fitted, others = part == 0, np.flatnonzero((part == 0) & (labels == 0))
    count = max(round(campaign.downsample * labels[fitted].sum()), 1) if campaign.downsample else len(others)
    fitted[random.permutation(others)[count:]] = False
    return Rows(labels, part, fitted, min(count / len(others), 1), file_ends, notices)


def _keys(chunk: Chunk, campaign: Campaign, period: Period) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and the times, the groups or else the ids."""
    split, labels = campaign.split, chunk.labels(campaign.label, campaign.positive, campaign.at_least)
    if split.time:
        times = chunk.times(split.time, ~np.isnan(labels), split.time_format)  # a row with no label needs no time
        period.add(chunk, split.time, times._replace(span=times.span * ~np.isnan(labels)))
        return labels, times.earliest
    name = split.group or campaign.id
    keys = ids.fingerprint(chunk.ids(name, is_user=True)) if name else np.zeros(len(chunk), np.uint64)
    if split.group and len(empty := np.flatnonzero((keys == ids.MISSING) & ~np.isnan(labels))):
        raise chunk.refuse(split.group, empty[0], "is no group. Every labelled row needs one.")
    return labels, keys


def _parts(
    campaign: Campaign, labels: np.ndarray, keys: np.ndarray, random: np.random.Generator
) -> Int[np.ndarray, " rows"]:
    """Returns each row's split. Rows of one time or group stay together, and a random split is stratified."""
    split = campaign.split
    if isinstance(split.valid, str) or isinstance(split.test, str):
        return np.searchsorted(_starts(split, campaign.selection.notation), keys, "right")
    if split.time or split.group:
        order = keys if split.time else ids.scramble(keys ^ random.integers(2**63, dtype=np.uint64))
        earlier = np.searchsorted(np.sort(order), order) / len(order)
    else:
        earlier = np.zeros(len(labels))
        for own in (labels == 0, labels == 1):
            earlier[own] = random.permutation(own.sum()) / max(own.sum(), 1)
    return np.searchsorted([1 - split.valid - split.test, 1 - split.test], earlier + 1e-12, "right")


def _starts(split: Split, notation: Notation) -> list[int]:
    starts = []
    for key in ("valid", "test"):
        try:
            starts.append(one_time(getattr(split, key), Notation(time_format=split.time_format).over(notation)))
        except cells.BadCell as bad:
            raise InputError(f"`split.{key}`: {getattr(split, key)!r} {bad.problem}") from None
    if starts[0] >= starts[1]:
        raise InputError("`split.valid` must be earlier than `split.test`.")
    return starts
