"""Batch prediction: a table of candidates in, a table of probabilities out."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

from hetero_mmoe.activity import doing
from hetero_mmoe.data.known_ids import known_ids
from hetero_mmoe.data.prepare.newer_tables import TableFiles, newer_tables
from hetero_mmoe.data.prepare.scoring_log import build_for_scoring
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring.scorer import scorer
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.saved_model import best_model
from hetero_mmoe.storage.table_writer import check_name, table_writer
from hetero_mmoe.storage.workdir import open_workdir
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tasks import scores_of

__all__ = ["predict"]


class Scored(NamedTuple):
    rows: int
    without_history: int


@doing("Scoring")
def predict(
    workdir: str | os.PathLike[str],
    candidates: str | os.PathLike[str],
    output: str | os.PathLike[str],
    events: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    notify: Callable[[str], object] | None = None,
    *,
    tables: TableFiles | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    missing: Sequence[str] | None = None,
    exact_ids: Sequence[str] | None = None,
) -> Scored:
    """Writes a column of scores for each task, in the order of the input. `notify` hears of doubtful input.

    `tables` are newer copies of side tables. The other settings say how the files are written, and replace those
    of the description.
    """
    notation = Notation(decimal, dates, encoding, separator, missing, exact_ids=exact_ids)
    workdir = files.expanded(workdir)
    output = files.expanded(output)
    if isinstance(events, str | os.PathLike):
        events = [events]
    check_name(output)
    for table in (candidates, *events, *(tables or {}).values()):
        outputs.check_not_input(output, str(table))
    run = open_workdir(workdir)
    if run.store.description.next_item:
        raise InputError(f"The model in {workdir} has a `next_item` task, and scores no candidates. Use `recommend`.")
    params, description = best_model(workdir), run.store.description
    schema = pa.schema([(task.column, pa.float64()) for task in description.tasks])
    outputs.check_table(output, schema.names, schema.names)
    with files.scratch() as scratch:
        rows, *others = (str(files.expanded(table)) for table in (candidates, *events))
        known = known_ids(run.store)
        newer = newer_tables(run.store, tables or {}, notation, known)
        base = dataclasses.replace(run.store, sides=newer.sides, pools=newer.pools)
        log, notices, _ = build_for_scoring(base, known, rows, others, notation, scratch)
        if notify:
            for notice in newer.notices + notices:
                notify(notice)
        with table_writer(output, schema) as write:
            for part in scorer(run, log).outputs(params, slice(0, len(log))) if len(log) else ():
                write(pa.record_batch(list(scores_of(run.tasks, part.logits).T), schema))
        no_history = int((log.history_lengths(slice(None)) == 0).sum()) if description.history and len(log) else 0
    return Scored(len(log), no_history)
