"""Batch prediction: a table of candidates in, a table of scores out."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from hetero_mmoe.activity import doing
from hetero_mmoe.data.prepare.newer_tables import TableFiles, check_table_files
from hetero_mmoe.data.prepare.scoring_log import open_scoring_log
from hetero_mmoe.data.store import Log
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring.parallel_forward import Programs
from hetero_mmoe.scoring.scorer import open_scorer
from hetero_mmoe.serving.results import build_schema
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.saved_model import Params, load_best_model
from hetero_mmoe.storage.table_writer import check_name, table_writer
from hetero_mmoe.storage.workdir import Workdir, open_workdir
from hetero_mmoe.tables.frames import locate, locate_all
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tasks import compute_scores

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
    """Writes a column of scores for each task, in the order of the input, and never holds them all in memory.

    `events` replace the model's own as the users' histories, and `tables` are newer copies of side tables. `notify`
    hears of doubtful input. The other settings say how the files are written, and replace those of the description.
    """
    notation = Notation(decimal, dates, encoding, separator, missing, exact_ids=exact_ids)
    output_path = files.expand_path(output)
    candidate_table = locate(candidates, "candidates")
    event_tables = locate_all(events, "events") or None  # here, no files mean the model's own events
    side_tables = check_table_files(tables)
    check_name(output_path)
    for table in (candidate_table, *(event_tables or ()), *side_tables.values()):
        if isinstance(table, str | os.PathLike):
            outputs.check_not_input(output_path, os.fspath(table))

    trained = open_workdir(files.expand_path(workdir))
    if trained.store.description.next_item:
        raise InputError(
            f"The model in {trained.path} has a `next_item` task, and scores no candidates. Use `recommend`."
        )
    params = load_best_model(trained.path)
    schema = build_schema(trained.tasks)
    outputs.check_table(output_path, schema.names, schema.names)

    notify = notify or (lambda notice: None)
    with open_scoring_log(
        trained.store, trained.fitted, candidate_table, event_tables, side_tables, notation, notify
    ) as log:
        with table_writer(output_path, schema) as write:
            for scores in score_log(trained, params, log):
                write(scores)
        return Scored(len(log), _count_rows_without_history(log))


def score_log(workdir: Workdir, params: Params, log: Log, programs: Programs | None = None) -> Iterator[pa.RecordBatch]:
    """Yields the scores of a log's rows, a part at a time. `programs` keeps what is compiled, for a later call."""
    if not len(log):
        return
    schema = build_schema(workdir.tasks)
    for output in open_scorer(workdir, log, programs=programs).iterate_outputs(params, slice(0, len(log))):
        yield pa.record_batch(list(compute_scores(workdir.tasks, output.logits).T), schema)


def _count_rows_without_history(log: Log) -> int:
    if not log.description.has_history:
        return 0
    return int((log.history_lengths(slice(None)) == 0).sum())
