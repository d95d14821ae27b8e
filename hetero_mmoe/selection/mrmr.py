"""A selection from start to end: load, survey, down-sample, measure, pick."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hetero_mmoe.activity import doing
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.selection import greedy
from hetero_mmoe.selection.arms import NO_ARM, name_arms, number_arms
from hetero_mmoe.selection.blocks import ROW_BITS, TARGET, Block, Blocks, Reading
from hetero_mmoe.selection.cells import as_category
from hetero_mmoe.selection.class_codes import settle_task
from hetero_mmoe.selection.copies import find_copies
from hetero_mmoe.selection.digit_columns import convert_dates, settle_digit_columns
from hetero_mmoe.selection.inputs import OpenedTable, open_table, positions
from hetero_mmoe.selection.linear import Linear
from hetero_mmoe.selection.measures import Measures
from hetero_mmoe.selection.sampling import down_sampled
from hetero_mmoe.selection.settings import SelectionSettings
from hetero_mmoe.selection.survey import Extent, Survey, extent_of, survey
from hetero_mmoe.selection.uplift import RECORDS_THE_TREATMENT, Uplift
from hetero_mmoe.tables.totals import describe_totals

FORMAT_VERSION = 1
KEYS = ("format_version", "selected", "skipped", "notices", "rows")  # of a saved selection
NOISY = "It has many categories, and they differ in the target no more than chance would allow."
_SUSPICIOUS = 0.95  # the share of the target's variation that one column explains
_CHANCE = 0.01
_FEWEST_OF_TWO_CLASSES = 10


class Pick(NamedTuple):
    feature: Any
    relevance: float
    redundancy: float  # the mean, with the picks before it
    score: float


@dataclass(frozen=True)
class Selection:
    selected: list[Pick]  # in the order of picking
    skipped: dict[Any, str]  # why a column could not be picked
    relevance: dict[Any, float]  # of every column that could, the highest first
    notices: list[str]
    rows: int
    target: str = ""  # how it was read, as a sentence

    @property
    def features(self) -> list[Any]:
        return [pick.feature for pick in self.selected]

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "selected": [pick._asdict() for pick in self.selected],
            "skipped": [{"feature": name, "reason": reason} for name, reason in self.skipped.items()],
            "notices": self.notices,
            "rows": self.rows,
        }


class Loaded(NamedTuple):
    names: list[Any]
    blocks: Blocks
    extent: Extent
    kept: list[int]
    notices: list[str]
    left_out: Mapping[int, str] = MappingProxyType({})  # with the reasons
    date_formats: Mapping[int, str] = MappingProxyType({})  # of the dates that were written as numbers
    arms: tuple[str, ...] = ()  # in an experiment, the names of the blocks' arm numbers, with the control first


def select(table: Any, target: Any, k: int = 10, *, spark: Any = None, **settings: Any) -> Selection:
    """Picks `k` columns that predict `target` and do not repeat each other. The `settings` are the flags of `select`.

    `table` is a path, an array, or a pandas, Polars, Arrow or Spark table. `target` is a column's name, or its
    values. With `spark`, a session, executors read the path.
    """
    known = [field.name for field in dataclasses.fields(SelectionSettings)]
    if unknown := sorted(settings.keys() - set(known)):
        raise InputError(f"`select` has no setting {unknown[0]!r}. {suggest(unknown[0], known)}")
    checked = SelectionSettings(k, **settings)
    return select_from(open_table(table, target, checked, spark), checked)


def select_from(table: OpenedTable, settings: SelectionSettings) -> Selection:
    loaded = load(table, settings)
    if unlabelled := loaded.extent.reading.unlabelled:
        loaded.notices.append(f"{unlabelled:,} rows have no value for the target, and are left out.")
    if settings.treatment is not None:
        loaded = _with_arms(
            loaded, settings.control, "treatment" if table.treatment is None else str(table.names[table.treatment])
        )
    elif settings.task == "auto":
        task, notice = settle_task(loaded.blocks, loaded.extent)
        settings = dataclasses.replace(settings, task=task)
        loaded.notices.extend(filter(None, [notice]))
    selection = choose(loaded, settings)
    if (count := len(selection.selected)) < settings.k:
        selection.notices.append(f"k is {settings.k}, but only {count} columns are usable. All of them are selected.")
    return selection


def _with_arms(loaded: Loaded, control: Any, column: str) -> Loaded:
    """Returns the table with its arms as numbers, and without the rows that are in none."""
    reading = loaded.extent.reading
    spellings = Counter(dict(reading.spellings))
    arms = name_arms(spellings, control, column)
    written = pa.array(list(spellings), pa.string())
    blocks = loaded.blocks.map(functools.partial(_number_arms, as_category(written), number_arms(written, arms)))
    extent = extent_of(blocks)
    if unassigned := loaded.extent.rows - extent.rows:
        loaded.notices.append(f"{unassigned:,} rows have no value for the treatment, and are left out.")
    return loaded._replace(blocks=blocks, extent=extent, arms=arms)


def _number_arms(categories: np.ndarray, numbers: np.ndarray, block: Block) -> Block:
    arms = np.full(len(block.ids), NO_ARM, np.int8)
    for category, number in zip(categories, numbers, strict=True):
        arms[block.arms == category] = number
    block = block._replace(arms=arms)
    return block.rows(arms != NO_ARM) if NO_ARM in arms else block


def load(table: OpenedTable, settings: SelectionSettings) -> Loaded:
    """Returns the table's blocks. It is read again if a column proves to be numbers in one and text in another."""
    declared, kept, excluded = (
        positions(table.names, getattr(settings, name), f"`{name}`") for name in ("categorical", "keep", "exclude")
    )
    for at in positions(table.names, settings.numeric, "`numeric`"):
        if at in declared:
            raise InputError(f"{table.names[at]!r} is under both `numeric` and `categorical`. Choose one.")
    left_out = {*excluded, table.target, table.treatment}
    if table.treatment in kept:
        raise InputError(f"{table.names[table.treatment]!r} cannot be kept: the treatment is never a feature.")
    if both := [at for at in kept if at in left_out]:
        raise InputError(f"{table.names[both[0]]!r} cannot be kept: it is the target, or excluded.")
    if len(kept) > settings.k:
        raise InputError(f"`keep` has {len(kept)} columns, which count towards k={settings.k}. Raise k.")
    if not (features := [at for at in range(len(table.names)) if at not in left_out]):
        raise InputError("The table has no column besides the target and those excluded. Is its `separator` right?")
    names, number = [table.names[at] for at in features], {at: i for i, at in enumerate(features)}
    number |= {} if table.target is None else {table.target: TARGET}
    categorical = {number[at] for at in declared if at in number}

    extent = extent_of(blocks := table.load(features, categorical))
    reading = extent.reading
    mixed = {column: units for column, units in reading.units_by_column.items() if len(units) > 1}
    if (column := next((i for i in mixed if i == TARGET or features[i] in kept), None)) is not None:
        what = "The target" if column == TARGET else f"{names[column]!r} cannot be kept: it"
        raise InputError(f"{what} mixes {' and '.join(mixed[column])}. Write it in one unit.")
    notices = [f"{names[i]!r} is left out, because it mixes {' and '.join(mixed[i])}." for i in sorted(mixed)]
    digit_columns = settle_digit_columns(blocks, extent, names, settings.notation)
    notices += digit_columns.notices
    notices += _reading_notices(reading, names, mixed.keys() | digit_columns.codes)
    if reading.totals:
        notices.append(describe_totals(len(reading.totals), min(reading.totals) % (1 << ROW_BITS)))
    plain_categories = (reading.flags | reading.blanks) & reading.categories  # so they need no notice
    retyped = (reading.mixed | plain_categories | (digit_columns.codes & reading.numbers)) - mixed.keys()
    if retyped:
        blocks = table.load(features, categorical | retyped)
    if digit_columns.date_formats:
        blocks = blocks.map(functools.partial(convert_dates, digit_columns.date_formats))
    if retyped or digit_columns.date_formats:
        extent = extent_of(blocks)
    reasons = {number[at]: "It has no name, and is taken for a row index." for at in table.unnamed if at in features}
    reasons |= {column: f"It mixes units: {' and '.join(units)}." for column, units in mixed.items()}
    return Loaded(names, blocks, extent, [number[at] for at in kept], notices, reasons, digit_columns.date_formats)


def _reading_notices(reading: Reading, names: list[Any], left_out: Set[int]) -> Iterator[str]:
    for column, count, word in sorted(reading.strays):
        if column not in reading.mixed | left_out:
            name, kind = (
                "The target" if column == TARGET else repr(names[column]),
                "date" if column in reading.times else "number",
            )
            cells = f"{count:,} cells that are no {kind}, such as" if count > 1 else f"1 cell that is no {kind}:"
            yield f"{name} has {cells} {word[:40]!r}. Such a cell is read as a gap."
    words = dict(reading.words)
    for column in sorted((reading.doubtful | reading.mixed) - left_out):
        cause = words.get(column, "some cells say true or false" if column in reading.flags else "see its files")
        problem = f"is not all plain numbers or dates ({cause})"
        if column == TARGET:
            raise InputError(f"The target {problem}. Mend those cells, or declare it categorical.")
        remedy = "Mend those cells, list them under `missing`, or declare it categorical."
        yield f"{names[column]!r} {problem}, so it is read as categories. {remedy}"


@doing("Selecting")
def choose(loaded: Loaded, settings: SelectionSettings) -> Selection:
    names, kept = loaded.names, loaded.kept
    blocks, found = _surveyed(loaded, settings)
    measures = Measures(blocks, found, settings)
    noisy = [] if loaded.arms else noisy_columns(found, measures.linear)
    skipped = unusable(loaded, blocks, found, measures.linear, noisy)
    candidates = np.array([column for column in range(len(names)) if column not in skipped], int)
    uplift = None
    if loaded.arms and len(candidates):
        _check_outcome(found, settings)
        uplift = Uplift(blocks, found, measures.linear, loaded.arms, names, candidates)
        skipped |= {column: RECORDS_THE_TREATMENT for column in uplift.records if column not in kept}
        candidates = np.setdiff1d(candidates, list(skipped)).astype(int)
    relevance = np.zeros(len(names))
    steps: dict[greedy.Step, bool] = {}  # in an experiment, with whether each is beyond chance
    if len(candidates):
        relevance[candidates] = measures.relevance(candidates, uplift)
        if uplift and settings.has_effect_redundancy:
            steps = uplift.modifiers.pick(candidates, kept, settings.k)
        else:
            score = measures.redundancy(relevance), measures.combine, measures.floor
            picked = greedy.pick(relevance, *score, candidates, kept, settings.k)
            steps = {step: uplift is None or uplift.is_real(step.column) for step in picked}

    notices = [*loaded.notices, *(f"{names[i]!r} is kept. {found.empty[i]}" for i in kept if i in found.empty)]
    for column in candidates[measures.explained(candidates, relevance[candidates]) > _SUSPICIOUS]:
        notices.append(
            f"Warning: {names[column]!r} predicts the target almost perfectly, which suggests leakage. "
            "Exclude it unless it is known before the outcome."
        )
    for column in (step.column for step in steps if step.column in found.distinct and step.column not in kept):
        notices.append(f"{names[column]!r} is integers or times that hardly ever repeat. If it is an id, exclude it.")
    sizes = sorted(found.target.counts[:-2])
    if uplift:
        notices += uplift.describe({step.column: is_real for step, is_real in steps.items() if step.column not in kept})
    elif found.has_classes and len(sizes) == 3 and sizes[0] == 1 and sizes[1] > _FEWEST_OF_TWO_CLASSES:
        notices.append("Warning: one row has a third value for the target. Is it a slip?")
    elif len(sizes) > 2 and TARGET in loaded.extent.reading.categories:
        notices.append(f"The target has {len(sizes)} classes, and the smallest has {sizes[0]:,.0f} rows.")
    if 0 < measures.sampled_rows < found.extent.rows:
        notices.append(f"The measures that need rows in one place saw a sample of {measures.sampled_rows:,}.")
    ranked = candidates[np.argsort(-relevance[candidates], kind="stable")]
    return Selection(
        [Pick(names[column], float(relevance[column]), redundancy, score) for column, redundancy, score in steps],
        {names[column]: why for column, why in sorted(skipped.items())},
        dict(zip([names[column] for column in ranked.tolist()], relevance[ranked].tolist(), strict=True)),
        notices,
        found.extent.rows,
        _describe_target(found, loaded.arms),
    )


def _check_outcome(found: Survey, settings: SelectionSettings) -> None:
    classes = len(found.target.levels.marks)
    if classes > 2 and (TARGET in found.extent.reading.categories or settings.task == "classification"):
        raise InputError(f"The target has {classes} classes. With `treatment`, it must have two, or be an amount.")


def _describe_target(found: Survey, arms: Sequence[str]) -> str:
    classes = len(found.target.levels.marks)
    if not arms:
        return f"The target is read as {classes} classes." if found.has_classes else "The target is read as continuous."
    kind = "2 classes" if found.has_classes and classes == 2 else "an amount"
    treated = " and of ".join(map(repr, arms[1:]))
    effect = f"the effect of {treated}, against {arms[0]!r}"
    return f"The target is read as {kind}. Relevance is how much a column changes {effect}."


def noisy_columns(found: Survey, linear: Linear) -> list[int]:
    """Many categories give noise many ways to fit, and mutual information and forests reward that."""
    return [i for i, tally in found.tallies.items() if tally.is_pooled and not linear.is_significant(i, _CHANCE)]


def unusable(loaded: Loaded, blocks: Blocks, found: Survey, linear: Linear, noisy: Sequence[int]) -> dict[int, str]:
    """Returns why each column that cannot be picked cannot."""
    skipped = dict.fromkeys(noisy, NOISY) | found.ids | found.empty | dict(loaded.left_out)
    ordered = dict.fromkeys([*loaded.kept, *range(len(loaded.names))])
    usable = [i for i in ordered if i not in skipped or (i in loaded.kept and i not in found.empty)]
    for column, original in find_copies(blocks, found, linear.probes, usable).items():
        skipped[column] = f"It is a copy or a linear function of {loaded.names[original]!r}."
    return {column: why for column, why in skipped.items() if column not in loaded.kept}


def _surveyed(loaded: Loaded, settings: SelectionSettings) -> tuple[Blocks, Survey]:
    """Returns the blocks and their survey, of all rows: a sample would hide that ids are consecutive."""
    needs_bins = "mi" in settings.parts[:2] or bool(loaded.arms)
    samples = (settings.sample or np.inf) < loaded.extent.rows
    whole = survey(loaded.blocks, loaded.extent, settings.task, settings.bins, needs_bins and not samples)
    if not (samples and settings.sample):
        return loaded.blocks, whole
    blocks = down_sampled(loaded.blocks, whole.target, settings.sample, settings.balance, settings.seed)
    task = "classification" if whole.has_classes else "regression"
    part = survey(blocks, extent_of(blocks), task, settings.bins, needs_bins)
    return blocks, dataclasses.replace(part, ids=whole.ids, distinct=whole.distinct)
