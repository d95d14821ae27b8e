"""Why a ranker gave some rows their scores, as Arrow tables."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from jaxtyping import Float, UInt64

from hetero_mmoe import plugins
from hetero_mmoe.batch import Field
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.fitted import find_column
from hetero_mmoe.data.ids import MISSING, IdTexts
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring.attention_weights import compute_attention_weights
from hetero_mmoe.scoring.effects import list_inputs, measure_effects
from hetero_mmoe.scoring.parallel_forward import Programs
from hetero_mmoe.scoring.scorer import build_ranker
from hetero_mmoe.serving.results import build_schema
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tables.times import SECOND
from hetero_mmoe.tasks import compute_scores


@dataclass(frozen=True)
class Explanation:
    """What `Model.explain` returns. Each table but `events` has a row for each candidate, in their order.

    Attributes:
        scores: As `predict` gives them.
        effects: By task, a column for each field, and `@history`. An effect is the row's logit, less the mean logit
            when that one input takes the values of training rows. Above 0, the row's own value raised its score.
        gates: By task, a column for each expert. None if the mixture gives no gates.
        events: A row for each event that a candidate attended to, the heaviest first. It has the candidate's `@row`
            from 0, the `@weight` as a mean of the heads, how many events `@back` it lies, its `@age_s` in seconds
            unless it is from a list, and its ids and numbers. None if the model reads no events, or its encoder gives
            no weights.
    """

    scores: pa.Table
    effects: dict[str, pa.Table]
    gates: dict[str, pa.Table] | None
    events: pa.Table | None


class IdNames:
    """The text of events' ids: of those that a store has, and of those that are met while new tables are read."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.added = IdTexts()

    def look_up(self, fingerprints: UInt64[np.ndarray, " ids"]) -> pa.Array:
        distinct, position = np.unique(fingerprints, return_inverse=True)
        stored = self._store.names(np.append(distinct, np.uint64(MISSING)))  # it cannot look for no id at all
        texts = [self.added.get(fingerprint, stored.get(fingerprint)) for fingerprint in distinct.tolist()]
        return pa.array(texts, pa.string()).take(position)


def explain_log(workdir: Workdir, params: Params, log: Log, names: IdNames, programs: Programs) -> Explanation:
    if not len(log):
        raise InputError("There are no rows to explain.")
    measured = measure_effects(workdir, params, log, programs)
    gates = None
    if measured.gates is not None:
        gates = _tabulate_by_task(workdir, measured.gates, workdir.config.model.expert_names)
    return Explanation(
        scores=pa.table(list(compute_scores(workdir.tasks, measured.logits).T), schema=build_schema(workdir.tasks)),
        effects=_tabulate_by_task(workdir, measured.effects.swapaxes(1, 2), list_inputs(workdir)),
        gates=gates,
        events=_tabulate_events(workdir, params, plugins.add_columns(workdir, log), names),
    )


def _tabulate_by_task(
    workdir: Workdir, values: Float[np.ndarray, "rows tasks columns"], columns: list[str]
) -> dict[str, pa.Table]:
    return {task.name: pa.table(list(values[:, i].T), names=columns) for i, task in enumerate(workdir.tasks)}


def _tabulate_events(workdir: Workdir, params: Params, log: Log, names: IdNames) -> pa.Table | None:
    batcher = Batcher(log, workdir.fitted, workdir.config)
    attention = compute_attention_weights(build_ranker(workdir), params, batcher, log, np.arange(len(log)))
    if attention is None:
        return None
    order = np.lexsort((-attention.weight, attention.row))
    rows = attention.row[order]
    events = attention.event[order]
    columns = {
        "@row": rows,
        "@weight": attention.weight[order],
        "@back": log.impressions["end"][rows] - events,
    }
    if not log.description.lists:  # which have no times
        columns["@age_s"] = (log.impressions["time"][rows] - log.events["time"][events]) / SECOND
    for field in workdir.fitted.fields:
        if field.on_event and field.kind in ("id", "ids", "number"):
            columns[field.name] = _decode_cells(log, field, log.events[find_column(log, field)][events], names)
    return pa.table(columns)


def _decode_cells(log: Log, field: Field, stored: np.ndarray, names: IdNames) -> pa.Array:
    if field.kind == "number":
        return pa.array(stored, from_pandas=True)  # so that NaN becomes null
    if field.kind == "id":
        return names.look_up(stored)
    pool = log.pools[find_column(log, field)]
    padded = pool.take(stored, int(pool.lengths(stored).max(initial=1)))
    is_present = padded != MISSING
    offsets = np.r_[0, is_present.sum(axis=1).cumsum()]
    return pa.LargeListArray.from_arrays(offsets, names.look_up(padded[is_present]))
