"""Scores one user's requests with a trained model. docs/serving.md shows how.

server.py            `Server`: raw candidates and events in, scores out. Start reading here
runtime.py           `Runtime`: one network as compiled functions of arrays
state.py             `UserState`: all that a model needs of a user's events
user_counter.py      a state's lifelong counts, whose loops count_loops.py compiles
featuriser.py        raw rows as the arrays that a network takes, which cells.py pads
results.py           scores as the tables that `score` and `rank` return
loading.py           opens a workdir, by live.py and model_functions.py, or an export, by export/
recommender/         what a next-item model adds to all of these
predict.py           scores a whole table of many users
"""

import os

from hetero_mmoe.data.prepare.newer_tables import TableFiles
from hetero_mmoe.serving.loading import open_server
from hetero_mmoe.serving.recommender.item_sets import ItemSet
from hetero_mmoe.serving.server import OutOfOrderError, Server
from hetero_mmoe.serving.state import UserState
from hetero_mmoe.storage import files

__all__ = ["ItemSet", "OutOfOrderError", "Server", "UserState", "load"]


def load(path: str | os.PathLike[str], tables: TableFiles | None = None) -> Server:
    """Opens a workdir or an export. An export imports Flax only if the installed JAX refuses its functions.

    `tables` are newer copies of side tables, such as {"stores": "today/stores.csv"}. An export needs those that
    describe users, since it does not hold them.
    """
    return open_server(files.expand_path(path), tables)
