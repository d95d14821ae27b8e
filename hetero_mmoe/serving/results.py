"""A request's scores as the tables that `Server.score` and `Server.rank` return."""

import functools

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from hetero_mmoe.errors import check_choice
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import column_of
from hetero_mmoe.tasks import Task, list_conditions

CandidateScores = Float[np.ndarray, "candidates tasks"]
Bids = Float[np.ndarray, " candidates"]


def tabulate_scores(tasks: tuple[Task, ...], scores: CandidateScores) -> pa.Table:
    return pa.Table.from_arrays(list(map(wrap_in_arrow, scores.T)), schema=build_schema(tasks))


@functools.cache
def build_schema(tasks: tuple[Task, ...]) -> pa.Schema:
    return pa.schema([(task.column, pa.float64()) for task in tasks])


def tabulate_ranking(tasks: tuple[Task, ...], scores: CandidateScores, by: str, bids: Bids | None) -> pa.Table:
    """Returns the candidates from the highest value down.

    With bids, the value is the expected revenue. A task's score is conditional on the tasks that it is `given`, so
    their scores are factors too: bid x pCTR x pCTO.
    """
    task_names = [task.name for task in tasks]
    value = scores[:, task_names.index(by)]
    if bids is not None:
        probability_of_conditions = scores[:, list_conditions(tasks, by)].prod(axis=1)
        value = value * bids * probability_of_conditions
    order = np.argsort(-value, kind="stable")

    columns = {"row": order, "value": value[order]}
    for task, column in zip(tasks, scores[order].T, strict=True):
        is_name_taken = task.column in ("row", "value")
        columns[f"expected_{task.column}" if is_name_taken else task.column] = column
    return pa.Table.from_arrays(list(map(wrap_in_arrow, columns.values())), names=list(columns))


def wrap_in_arrow(numbers: np.ndarray) -> pa.Array:
    """`pa.array` takes several times as long to start."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def choose_ranking_task(tasks: tuple[Task, ...], by: str | None, has_bids: bool) -> str:
    """Returns the task to rank by. A bid is taken to be for the last step of the funnel, such as an order."""
    task_names = [task.name for task in tasks]
    if by is not None:
        return check_choice("`by`", by, task_names)
    if not has_bids:
        return task_names[0]
    binary_names = [task.name for task in tasks if task.is_binary]
    return (binary_names or task_names)[-1]


def read_bids(candidates: ObjectTable, column: str, notation: Notation) -> Bids:
    chunk = column_of(candidates, column, notation)
    bids = chunk.numbers(column)
    is_valid = np.isfinite(bids) & (bids >= 0)
    if not is_valid.all():
        raise chunk.refuse(column, int(is_valid.argmin()), "is not a bid. It must be finite and at least 0.")
    return bids
