"""A cheap test of whether a next-item model would help a ranker, before a quarter of the run is spent on it.

Two stand-ins take seconds, and do what that model does best. A low-rank factorisation of who met which item stands in
for lasting taste, and counts of transitions for what comes next. A ridge regression on the ranker's counts stands in
for the ranker. It is weaker than the ranker, so the test errs towards training the model.
"""

import dataclasses

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int64
from sklearn.linear_model import Ridge
from sklearn.utils.extmath import randomized_svd

from hetero_mmoe.activity import doing
from hetero_mmoe.config import Config
from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.fitted import DERIVED, ITEM_COUNTS, Fitted, find_column
from hetero_mmoe.data.heavy_users import find_capped_rows
from hetero_mmoe.data.item_counts.column import add_item_counts
from hetero_mmoe.data.ranges import expand_ranges
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.model.counts import count_features
from hetero_mmoe.next_item.past_items import count_past_items
from hetero_mmoe.next_item.transitions import STRENGTHS, count_transitions
from hetero_mmoe.scoring.task_metrics import find_counted_rows

_MOST_ROWS = 2**14  # of each split
_RANK = 32
_LATEST_EVENTS = 256  # of a history, for its taste
_EVENTS_FOR_TRANSITIONS = 2
_ROWS_FOR_TRANSITIONS = 2**18
_FEWEST_ROWS = 1000  # of a task in either split, or the test says nothing
_L2 = 300.0
_LEAST_GAIN = 0.002  # as a share of a task's squared error


@doing("Testing whether a next-item model would help")
def could_pay(store: Store, events: Store, fitted: Fitted, config: Config) -> bool:
    """Returns false if the stand-ins save next to nothing on the validation rows of every task, beyond doubt.

    `events` is the store that the next-item model would learn from.
    """
    random = np.random.default_rng(0)
    samples = [np.sort(random.permutation(find_capped_rows(store, split))[:_MOST_ROWS]) for split in ("train", "valid")]
    rows = np.concatenate(samples)
    is_training = np.arange(len(rows)) < len(samples[0])
    columns = {name: cells[rows] for name, cells in store.impressions.items()}
    sample = Log(store.description, columns, store.events, store.pools)
    plain = _gather_plain_inputs(store, sample, fitted, config)
    extended = np.column_stack([plain, _score_taste(sample, events), _score_transitions(sample, events)])

    is_counted = find_counted_rows(sample, slice(None))
    for number, task in enumerate(store.description.tasks):
        if not config.train.task_weights.get(task.name, 1):
            continue
        outcomes = np.log1p(np.abs(sample.outcomes(slice(None))[:, number].astype(float)))
        training = is_counted[:, number] & is_training
        validation = is_counted[:, number] & ~is_training
        if min(training.sum(), validation.sum()) < _FEWEST_ROWS:
            return True
        errors = _compute_squared_errors(plain, outcomes, training, validation)
        saved = errors - _compute_squared_errors(extended, outcomes, training, validation)
        standard_error = saved.std() / len(saved) ** 0.5
        if saved.mean() + standard_error >= _LEAST_GAIN * errors.mean():
            return True
    return False


def _compute_squared_errors(
    inputs: Float[np.ndarray, "rows inputs"],
    outcomes: Float[np.ndarray, " rows"],
    training: Bool[np.ndarray, " rows"],
    validation: Bool[np.ndarray, " rows"],
) -> Float[np.ndarray, " validation_rows"]:
    inputs = inputs / (inputs[training].std(axis=0)[None] + 0.01)
    model = Ridge(_L2).fit(inputs[training], outcomes[training])
    return (model.predict(inputs[validation]) - outcomes[validation]) ** 2


def _gather_plain_inputs(store: Store, sample: Log, fitted: Fitted, config: Config) -> Float[np.ndarray, "rows inputs"]:
    """Returns the user's counts and the item's, as far as the ranker has them, and its numbers and small ids."""
    columns = [np.zeros(len(sample))]
    if fitted.has_counts:
        without_eviction = dataclasses.replace(fitted, capacities={})  # which is quicker
        counts = LogCounts(sample, without_eviction, config.data.max_ids)[np.arange(len(sample))]
        columns.append(np.reshape(count_features(counts), (len(sample), -1)))
    if fitted.item_counts:
        columns.append(add_item_counts(fitted, store, sample).impressions[DERIVED[ITEM_COUNTS]])
    for field in fitted.fields:
        if field.on_candidate and field.kind in ("number", "id") and not field.is_large:
            cells = sample.impressions[find_column(sample, field)]
            if field.kind == "number":
                columns.append(np.nan_to_num(fitted.scale(field, cells), nan=0.5))
            else:
                values, sizes = np.unique(cells, return_counts=True)
                columns.append(cells[:, None] == values[np.argsort(-sizes)[:16]][None])
    return np.column_stack(columns).astype(np.float32)


def _score_taste(sample: Log, events: Store) -> Float[np.ndarray, "rows 1"]:
    """Returns the cosine of each candidate with the user's latest items, other than itself."""
    slot = item_slot(events.description)
    items = events.training_items
    _, user = np.unique(events.impressions["user"], return_inverse=True)
    item = np.searchsorted(items, events.impressions[slot][events.rows("train")])
    met = scipy.sparse.csr_array((np.ones(len(item), np.float32), (user[: len(item)], item))).sign()
    met = met * (met.sum(axis=1)[:, None] + 1) ** -0.5 * (met.sum(axis=0)[None] + 5) ** -0.5
    _, _, factors = randomized_svd(met.tocsr(), min(_RANK, *met.shape), n_iter=3, random_state=0)
    vectors = np.pad(factors[1:].T, ((0, 1), (0, 0)))  # the first factor is popularity, and the last row for new items
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9

    row, latest = _list_latest_events(sample, _LATEST_EVENTS)
    candidates = ids.positions(items, sample.impressions[slot])
    earlier = ids.positions(items, sample.events[slot])[latest] % len(vectors)
    is_other = earlier != candidates[row]
    history = scipy.sparse.csr_array((is_other.astype(np.float32), (row, earlier)), (len(sample), len(vectors)))
    tastes = history @ vectors
    cosines = (tastes * vectors[candidates]).sum(axis=1) / (np.linalg.norm(tastes, axis=1) + 1e-9)
    return cosines[:, None]


def _score_transitions(sample: Log, events: Store) -> Float[np.ndarray, "rows strengths"]:
    slot = item_slot(events.description)
    transitions = count_transitions(events, np.arange(min(events.rows("train").stop, _ROWS_FOR_TRANSITIONS)))
    row, latest = _list_latest_events(sample, _EVENTS_FOR_TRANSITIONS)
    past = count_past_items(row, sample.events[slot][latest], sample.events["time"][latest], latest, latest > 0)
    row, neighbour, strengths = transitions.find_neighbours(past)
    is_candidate = transitions.items[neighbour] == sample.impressions[slot][row]
    scores = np.zeros((len(sample), STRENGTHS))
    scores[row[is_candidate]] = strengths[is_candidate]
    return scores


def _list_latest_events(log: Log, most: int) -> tuple[Int64[np.ndarray, " pairs"], Int64[np.ndarray, " pairs"]]:
    """Returns each row with the latest events of its history."""
    end = log.impressions["end"]
    return expand_ranges(np.maximum(log.impressions["start"], end - most), end)
