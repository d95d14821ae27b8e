"""Builds, ahead of their requests, the states of all users of a workdir's log."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from rich.progress import track

from hetero_mmoe.data.prepare.newer_tables import TableFiles
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import open_database
from hetero_mmoe.service.histories import Histories
from hetero_mmoe.serving.loading import is_export, opened
from hetero_mmoe.serving.predictor import Predictor

_USERS_AT_A_TIME = 128


def rebuild(
    workdir: Path, states: str, tables: TableFiles, notify: Callable[[str], object], is_same_log: bool = False
) -> int:
    """Returns the number of users. A service may go on using the database meanwhile."""
    if is_export(workdir):
        raise InputError(f"{workdir} is an export, which has no log. Name the workdir that it was made from.")
    predictor = Predictor(*opened(workdir, tables, notify))
    if not (predictor.description.history and (log := predictor.featuriser.log) is not None):
        raise InputError(f"The model in {workdir} was trained without `history`, so its users have no states.")
    users = (owners := log.events["user"])[1:][owners[1:] != owners[:-1]]
    with contextlib.closing(open_database(states)) as database:
        histories = Histories(predictor, database)
        for notice in histories.join_database(is_same_log=is_same_log):
            notify(notice)
        for start in track(range(0, len(users), _USERS_AT_A_TIME), "Building states", transient=True):
            histories.rebuild(users[start : start + _USERS_AT_A_TIME].tolist())
        histories.mark_rebuilt()
    return len(users)
