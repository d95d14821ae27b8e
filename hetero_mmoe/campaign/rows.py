"""Each row's label and part: for training, validation or testing, and whether down-sampling keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int, UInt64

from hetero_mmoe.campaign.as_of import named, snapshot_column
from hetero_mmoe.campaign.pipeline import Campaign, Split
from hetero_mmoe.data import ids
from hetero_mmoe.data.clock import Period
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import cells, times
from hetero_mmoe.tables.chunk import Chunk, one_time
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Reader

PARTS = ("training", "validation", "test")
_FEWEST_OF_A_CLASS, _FOLDS = 2, 6


@dataclass(frozen=True)
class Rows:
    labels: Float[np.ndarray, " rows"]
    part: Int[np.ndarray, " rows"]  # an index into PARTS, or -1 for a row with no label
    fitted: Bool[np.ndarray, " rows"]  # the training rows that down-sampling keeps
    kept_share: float  # of the training rows that did not respond
    lots: Float[np.ndarray, " rows"]  # random, from 0 to 1, and the same for one person or group
    as_of: Float[np.ndarray, " rows"]  # in days since 1970, or 0 where the dates must show it
    as_of_column: str | None
    file_ends: list[int]
    notices: list[str]

    @property
    def folds(self) -> Int[np.ndarray, " rows"]:
        return (self.lots * 2**20).astype(int) % _FOLDS

    @property
    def refitted(self) -> Bool[np.ndarray, " rows"]:
        """The `fitted` rows, and the validation rows that the same down-sampling keeps."""
        return self.fitted | ((self.part == 1) & ((self.labels == 1) | (self.lots * 2**30 % 1 < self.kept_share)))

    def sampled(self, chosen: Bool[np.ndarray, " rows"], most: int) -> Bool[np.ndarray, " rows"]:
        """Returns at most so many of the `chosen` rows, with as many of the rarer class as fit in half of them."""
        found, room = np.zeros_like(chosen), most
        for i, own in enumerate(sorted((np.flatnonzero(chosen & (self.labels == x)) for x in (0, 1)), key=len)):
            found[taken := own[np.argsort(self.lots[own])[: room // (2 - i)]]] = True
            room -= len(taken)
        return found


def read_rows(campaign: Campaign) -> Rows:
    split, parts, file_ends, reader, period = campaign.split, [], [], Reader(campaign.source), Period()
    given = _as_of(campaign, reader)
    wanted = [x for x in (campaign.label, split.time, split.group, campaign.id, given) if isinstance(x, str)]
    spellings: set[str] = set()
    for number in range(len(reader.parts)):
        for chunk in reader.read(wanted, only=number):
            labels = _labels(chunk, campaign)
            parts.append((labels, _people(chunk, campaign, labels), *_times(chunk, campaign, given, labels, period)))
            if campaign.positive:
                spellings.update(chunk.classes(campaign.label).unique().drop_null().to_pylist())
        file_ends.append(sum(len(part[0]) for part in parts))
    if not parts:
        raise InputError(f"{campaign.table} has no rows.")
    for value in campaign.positive:
        if _folded([value])[0] not in _folded(sorted(spellings)):
            advice = suggest(value, sorted(spellings))
            raise InputError(f"{campaign.name}: no row's label is the `positive` {value!r}. {advice}")
    labels, people, time, as_of = map(np.concatenate, zip(*parts, strict=True))
    known, random, notices = ~np.isnan(labels), np.random.default_rng(campaign.selection.seed), []
    if not known.all():
        notices.append(f"{(~known).sum():,} rows have no {campaign.label!r}, and are left out.")
    people = np.where(people == ids.MISSING, np.arange(len(people), dtype=np.uint64), people)
    are_grouped = bool(split.group) or len(np.unique(people[known])) < known.sum()
    if are_grouped and not (split.time or split.group):
        notices.append(
            f"Some {campaign.id!r} have several rows. Each one's rows stay together when the rows are split."
        )
    lots = (ids.scramble(people ^ random.integers(2**63, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53
    part, order = np.full(len(labels), -1), time if split.time else lots if are_grouped else None
    part[known] = _parts(campaign, labels[known], None if order is None else order[known], random)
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
    if given == split.time and not campaign.as_of and time[known].min() < times.EARLIEST:  # they only give an order
        given, as_of = None, np.zeros(len(labels))
    column = given if isinstance(given, str) else None
    return Rows(labels, part, fitted, min(count / len(others), 1), lots, as_of, column, file_ends, notices)


def _as_of(campaign: Campaign, reader: Reader) -> str | float | None:
    """Returns the column with each row's as-of time, or the time of all."""
    if campaign.as_of or campaign.split.time:
        return named(campaign.as_of, reader) if campaign.as_of else campaign.split.time
    return snapshot_column(reader)


def _labels(chunk: Chunk, campaign: Campaign) -> Float[np.ndarray, " rows"]:
    if not campaign.positive:
        return chunk.labels(campaign.label, (), campaign.at_least)
    classes = cells.folded_categories(chunk.classes(campaign.label))
    return cells.as_number(pc.if_else(classes.is_null(), None, pc.is_in(classes, _folded(campaign.positive))))


def _folded(values: Sequence[str]) -> pa.Array:
    return cells.folded_categories(cells.as_id(pa.array(values, pa.string())))


def _people(chunk: Chunk, campaign: Campaign, labels: np.ndarray) -> UInt64[np.ndarray, " rows"]:
    """Returns the fingerprints of the groups, or else of the ids."""
    group = campaign.split.group
    found = person_keys(chunk, name) if (name := group or campaign.id) else np.zeros(len(chunk), np.uint64)
    if group and len(empty := np.flatnonzero((found == ids.MISSING) & ~np.isnan(labels))):
        raise chunk.refuse(group, empty[0], "is no group. Every labelled row needs one.")
    return found


def person_keys(chunk: Chunk, name: str) -> UInt64[np.ndarray, " rows"]:
    """Returns the ids' fingerprints. Letter case counts in an id, but not in an e-mail address.

    A spreadsheet's row of totals is nobody.
    """
    written = chunk.ids(name, is_user=True)
    written = pc.if_else(pc.match_substring_regex(written, r"(?i)^(grand |sub)?totals?:?$"), None, written)
    return ids.fingerprint(pc.if_else(pc.match_substring(written, "@"), pc.utf8_lower(written), written))


def _times(
    chunk: Chunk, campaign: Campaign, as_of: str | float | None, labels: np.ndarray, period: Period
) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Returns the times of the split, and the as-of days. A row with no label needs neither."""
    split, known, time = campaign.split, ~np.isnan(labels), np.zeros(len(chunk), np.int64)
    if split.time:
        found = chunk.times(split.time, known, split.time_format)
        period.add(chunk, split.time, found._replace(span=found.span * known))
        time = found.earliest
    if not isinstance(as_of, str):
        return time, np.full(len(chunk), as_of or 0.0)
    return time, (time if as_of == split.time else chunk.times(as_of, known).earliest) / times.DAY


def _parts(
    campaign: Campaign, labels: np.ndarray, order: np.ndarray | None, random: np.random.Generator
) -> Int[np.ndarray, " rows"]:
    """Returns each row's split. Rows that tie in `order` stay together. Without one, the split is stratified."""
    split = campaign.split
    if isinstance(split.valid, str) or isinstance(split.test, str):
        return np.searchsorted(_starts(split, campaign.selection.notation), np.asarray(order), "right")
    if order is not None:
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
