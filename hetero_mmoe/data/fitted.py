"""All that is learned from the data before training. Only training rows, and the events they see, count."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32, UInt64

from hetero_mmoe.activity import doing
from hetero_mmoe.batch import FEW_IDS, Field
from hetero_mmoe.config import Config
from hetero_mmoe.data.arrays import Pool
from hetero_mmoe.data.catalogue import item_columns
from hetero_mmoe.data.description import CALENDAR, Description
from hetero_mmoe.data.exact_values import telling_values
from hetero_mmoe.data.heavy_users import capped_rows, is_within_cap
from hetero_mmoe.data.id_tables import Usage, with_tables
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.data.tally import Tally, merged, tally
from hetero_mmoe.data.training_only import levels_of
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tasks import Task

DERIVED = {"@hour": "hour", "@weekday": "weekday", "@engagement": "engagement"}
NEXT_ITEM_SCORES = ("@next_item_log_probability", "@next_item_lift")
DERIVED |= {name: name[1:] for name in NEXT_ITEM_SCORES}
NUMBER_BINS = 16  # in the lifelong counts
_SAMPLE_ITEMS = 1 << 22
_SAMPLE_ROWS = 1 << 19
_SAMPLE_USERS = 2000
_CAPACITIES = 64, 4096
_FAR_OUT = 1000  # of a vector, in typical distances from the centre
_CHUNK = 1 << 16
_COUNTED_OUTCOMES = 8
_QUANTILES = np.linspace(0, 1, 33)


@dataclass(frozen=True)
class Fitted:
    fields: tuple[Field, ...]
    knots: dict[str, list[float]]  # number: values that map to equally spaced points of [0, 1]
    centres: dict[str, list[float]]  # vector: the mean
    scales: dict[str, float]  # vector: the root mean square around it
    widths: dict[str, int]  # ids: the most in one cell
    vocabularies: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # sorted fingerprints
    has_counts: bool = False
    capacities: dict[str, int] = dataclasses.field(default_factory=dict)  # how many values a user state counts
    means: dict[str, float] = dataclasses.field(default_factory=dict)  # of the tasks that are numbers
    training_only: dict[str, dict[str, list]] = dataclasses.field(default_factory=dict)  # see `levels_of`
    pretraining: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `pretraining_of`
    warm_start: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `WarmStart.fitted`
    keeps_tokens_read: bool = False  # whether a next-item model's memory has every token that it reads in training

    def tasks(self, description: Description) -> tuple[Task, ...]:
        """The description's tasks as the model takes them."""
        return tuple(task.with_mean(self.means.get(task.name, 1)) for task in description.tasks)

    @property
    def counted(self) -> list[Field]:
        """The fields that lifelong counts may be of."""
        return [field for field in self.fields if not field.is_added]

    @property
    def shared(self) -> list[Field]:
        """Those that both events and candidates have."""
        return [field for field in self.counted if field.on_event and field.on_candidate]

    @property
    def read_fields(self) -> list[Field]:
        """The fields that come from the log: the model's own, and those of a model that was trained before it."""
        fields = [field for field in self.fields if field.name not in NEXT_ITEM_SCORES]
        if self.pretraining:
            fields += Fitted.from_json(self.pretraining["fitted"]).fields
        return fields

    @property
    def reads_next_item_scores(self) -> bool:
        return NEXT_ITEM_SCORES[0] in self.knots

    def scale(self, field: Field, values: np.ndarray) -> Float32[np.ndarray, "..."]:
        if field.kind == "vector":
            centre, scale = np.array(self.centres[field.name], np.float32), np.float32(self.scales[field.name])
            with np.errstate(over="ignore"):  # the experts take powers of their input, so it must be bounded
                return np.clip((values - centre) / scale, -_FAR_OUT, _FAR_OUT)
        return _scaled(values, self.knots[field.name])

    def numbered(self, field: Field, ids: UInt64[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
        """Returns the ids with their vocabulary rows as low halves. The high halves still tell unknown ids apart."""
        if (known := self._vocabularies.get(field.name)) is None:
            return ids
        at = np.searchsorted(known, ids, side="right") - 1
        return (ids >> 32 << 32) | np.where(known[at] == ids, at, 0).astype(np.uint64)

    @functools.cached_property
    def _vocabularies(self) -> dict[str, UInt64[np.ndarray, " rows"]]:
        return {name: np.array([0, *known], np.uint64) for name, known in self.vocabularies.items()}

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Fitted":
        fields = tuple(
            Field(**field | {key: tuple(field.get(key, ())) for key in ("common", "levels")})
            for field in content["fields"]
        )
        return dataclasses.replace(cls(**content), fields=fields)


def slot(log: Log, field: Field) -> str:
    return DERIVED.get(field.name) or log.description.slot(field.name)


@doing("Fitting the fields to the training rows")
def fit(store: Store, config: Config | None = None) -> Fitted:
    training, config = store.rows("train"), config or Config()
    seen, fields = _events_seen(store, training), []
    knots, centres, scales, widths, tallies, usage = {}, {}, {}, {}, {}, {}
    rows = _counted_rows(store)
    rates = store.impressions["labels"][rows].mean(axis=0)
    rarer_share = float(np.minimum(rates, 1 - rates).max())
    for field in included(store, config.data.exclude):
        name, column = field.name, slot(store, field)
        parts = _training_cells(store, field, rows, seen)
        if field.kind == "number":
            knots[name] = _knots(_sample(parts, _SAMPLE_ITEMS))
        elif field.kind == "vector":
            centres[name], scales[name] = _centre_and_scale(store.pools[column], parts)
            field = dataclasses.replace(field, size=len(centres[name]))
        elif field.kind != "index":
            if pool := store.pools.get(column):
                widths[name] = _width(pool, parts)
            each = id_tallies(store, field, min(widths.get(name, 1), config.data.max_ids), parts)
            tallies[name] = merged(each)
            rows_per_id = each[0].mean_count()
            usage[name] = Usage(rows_per_id, rows_per_id * rarer_share, tallies[name].mean_count())
            field = dataclasses.replace(field, size=len(tallies[name].ids) + 1)
        fields.append(field)

    fields = with_tables(_with_levels(store, fields, knots, config.model.exact_values), usage, config)
    listed = [field for field in fields if field.is_large and config.model.embedding.vocabulary]
    vocabularies = {field.name: tallies[field.name].most_common(field.buckets - 1) for field in listed}
    has_counts = config.model.aggregates and store.description.history is not None and not store.description.next_item
    fitted = Fitted((), knots, centres, scales, widths, vocabularies, has_counts)
    extras = [name for name in store.description.training_only if name not in config.data.exclude]
    levels = {
        name: levels_of(_sample([store.impressions[store.description.slot(name)][training]], _SAMPLE_ROWS))
        for name in extras
    }
    summary = store.manifest["summary"]["splits"]["train"]["tasks"]
    means = {task.name: summary[task.name]["rate"] or 1.0 for task in store.description.tasks if not task.is_binary}
    fitted = dataclasses.replace(fitted, means=means, training_only=levels)
    for i, field in enumerate(fields):
        if (has_counts or config.model.window_aggregates) and field.kind == "id" and not field.on_candidate:
            common = np.array(tallies[field.name].most_common(_COUNTED_OUTCOMES), np.uint64)
            fields[i] = dataclasses.replace(field, common=tuple(fitted.numbered(field, common).tolist()))
    fitted = dataclasses.replace(fitted, fields=tuple(fields))
    if store.description.next_item:
        (item,) = (field for field in fields if field.name == store.description.item)
        capacities = {item.name: _capacity(store, item, seen, config)}
        return dataclasses.replace(fitted, capacities=capacities, keeps_tokens_read=True)
    if not has_counts or not config.model.keeps_state:
        return fitted
    return dataclasses.replace(fitted, capacities={f.name: _capacity(store, f, seen, config) for f in fitted.shared})


def _counted_rows(store: Store) -> slice | np.ndarray:
    """Returns the training rows with heavy users capped. Where there are none, a slice saves copying the columns."""
    rows = capped_rows(store, "train")
    return store.rows("train") if len(rows) == store.rows("train").stop else rows


def _training_cells(store: Store, field: Field, rows: slice | np.ndarray, seen: np.ndarray) -> list[np.ndarray]:
    """Returns a field's cells in those `rows`, and in the events that are `seen`."""
    parts = [store.impressions[slot(store, field)][rows]] if field.on_candidate else []
    return parts + ([store.events[slot(store, field)][seen]] if field.on_event and field.kind != "index" else [])


def id_tallies(store: Store, field: Field, width: int, parts: list[np.ndarray] | None = None) -> list[Tally]:
    """Returns how often the training rows have each id, and then their events. Of a cell, `width` ids count."""
    parts = parts or _training_cells(store, field, _counted_rows(store), _events_seen(store, store.rows("train")))
    pool = store.pools.get(slot(store, field))
    return [tally(pool.take(x, width) if pool else x for x in _chunks([part])) for part in parts]


def _with_levels(store: Store, fields: list[Field], knots: dict[str, list[float]], most: int) -> list[Field]:
    def sample(column: str) -> np.ndarray:
        return _sample([store.impressions[column][store.rows("train")]], _SAMPLE_ROWS)

    def levels(field: Field) -> tuple[float, ...]:
        return telling_values(_scaled(sample(slot(store, field)), knots[field.name]), sample("labels"), owners, most)

    large = [slot(store, field) for field in fields if field.kind == "id" and field.is_large and field.on_candidate]
    has_many_users = store.manifest["summary"]["splits"]["train"]["users"] > FEW_IDS
    owners = [sample(column) for column in ["user"] * has_many_users + large]
    return [
        dataclasses.replace(field, levels=levels(field))
        if most and field.kind == "number" and field.on_candidate
        else field
        for field in fields
    ]


def _capacity(store: Store, field: Field, seen: np.ndarray, config: Config) -> int:
    """Twice as many values as 99% of users have met by their last training row, so that a life can go on."""
    if field.kind in ("index", "number"):
        return field.size if field.kind == "index" else NUMBER_BINS
    if config.model.counted_values:
        return config.model.counted_values
    start, end = (store.impressions[name][store.rows("train")] for name in ("start", "end"))
    last_rows = np.flatnonzero(np.r_[start[1:] != start[:-1], True])
    column, met = slot(store, field), []
    for row in _sample([last_rows], _SAMPLE_USERS):
        cells = np.unique(store.events[column][start[row] : end[row]][seen[start[row] : end[row]]])
        if field.kind == "ids":
            cells = np.unique(store.pools[column].take(cells, config.data.max_ids))
        met.append(len(cells))
    return int(np.clip(2 * np.quantile(met, 0.99, method="higher"), *_CAPACITIES))


def included(store: Store, excluded: tuple[str, ...]) -> list[Field]:
    known = store.description.kinds
    if (name := next((name for name in excluded if name not in known), None)) is not None:
        raise InputError(f"Config key data.exclude lists {name!r}, which is no feature. {suggest(name, known)}")
    fields = [field for field in fields_of(store) if field.name not in (*excluded, *store.description.left_out)]
    if store.description.next_item and store.description.item in excluded:
        raise InputError(f"Config key data.exclude lists {store.description.item!r}, which is the item to predict.")
    if not any(field.on_candidate for field in fields):
        raise InputError("Config key data.exclude leaves the candidate no feature.")
    return fields


def fields_of(store: Store) -> Iterator[Field]:
    """Yields the model's inputs, with the sizes that only data can tell left at 1.

    The candidates of a `next_item` task are items, which have only what side tables say of an item by itself.
    """
    description, history, next_item = store.description, store.description.history, store.description.next_item
    kinds: dict[str, Any] = {name: x for name, x in description.kinds.items() if name not in description.training_only}
    of_items = item_columns(store, store.catalogue[:1], 0) if next_item else {}
    for name, kind in kinds.items():
        on_candidate = description.slot(name) in of_items if next_item else name in description.features
        yield Field(name, kind, 1, on_candidate, history is not None and (name in history.features or not on_candidate))
    for part in description.calendar:
        yield Field(f"@{part}", "index", CALENDAR[part], on_candidate=not next_item, on_event=history is not None)
    if history and (history.engagement or history.from_impressions or not next_item):
        yield Field("@engagement", "id", on_candidate=False, on_event=True)


def _events_seen(log: Log, rows: slice) -> np.ndarray:
    """A mask of the events that are in the history of one of `rows`, with heavy users capped."""
    depth = np.zeros(len(log.events.get("user", ())) + 1, np.int32)
    np.add.at(depth, log.impressions["start"][rows], 1)
    np.add.at(depth, log.impressions["end"][rows], -1)
    seen = np.cumsum(depth, out=depth)[:-1] > 0
    if log.events:
        seen[seen] = is_within_cap(log.events["user"][seen])
    return seen


def _chunks(parts: list[np.ndarray]) -> Iterator[np.ndarray]:
    return (part[start : start + _CHUNK] for part in parts for start in range(0, len(part), _CHUNK))


def _sample(parts: list[np.ndarray], most: int) -> np.ndarray:
    """Evenly spaced rows of the first part: the candidates, for a field that they have."""
    return parts[0][:: len(parts[0]) // most + 1]


def _width(pool: Pool, parts: list[np.ndarray]) -> int:
    lengths = (pool.offsets[cells + 1] - pool.offsets[cells] for cells in _chunks(parts))
    return max((int(chunk.max(initial=1)) for chunk in lengths), default=1)


def _centre_and_scale(pool: Pool, parts: list[np.ndarray]) -> tuple[list[float], float]:
    size = max(pool.longest, 1)
    cells = _sample(parts, _SAMPLE_ITEMS // size)
    vectors = pool.take(cells[cells > 0], size).astype(float) if cells.any() else np.zeros((1, size))
    if (distances := np.abs(vectors - np.median(vectors, axis=0)[None]).max(axis=1)).any():
        vectors = vectors[distances <= _FAR_OUT * np.median(distances[distances > 0])]  # or one would shrink the rest
    return vectors.mean(axis=0).tolist(), float(np.sqrt(vectors.var(axis=0).mean())) or 1.0


def _knots(values: np.ndarray) -> list[float]:
    """Quantiles of the rows tame a heavy tail. Those of the distinct values resolve a column of mostly zeros."""
    values = values[np.isfinite(values)]
    if not len(values):
        return [0.0, 1.0]
    knots = np.union1d(*(np.quantile(x, _QUANTILES, method="nearest") for x in (values, np.unique(values))))
    return knots.tolist() if len(knots) > 1 else [float(knots[0]), float(knots[0] + abs(knots[0]) + 1)]


def _scaled(values: np.ndarray, knots: list[float]) -> Float32[np.ndarray, "..."]:
    return np.interp(values, knots, np.linspace(0, 1, len(knots))).astype(np.float32)
