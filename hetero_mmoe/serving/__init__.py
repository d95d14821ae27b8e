"""Scores with a trained model. docs/serving.md shows how."""

import os

from hetero_mmoe.data.prepare.newer_tables import TableFiles
from hetero_mmoe.serving.loading import opened
from hetero_mmoe.serving.server import OutOfOrderError, Server
from hetero_mmoe.serving.state import UserState
from hetero_mmoe.storage import files

__all__ = ["OutOfOrderError", "Server", "UserState", "load"]


def load(path: str | os.PathLike[str], tables: TableFiles | None = None) -> Server:
    """Opens a workdir or an export. An export imports Flax only if the installed JAX refuses its functions.

    `tables` are newer copies of side tables, such as {"stores": "today/stores.csv"}. An export needs those that
    describe users, since it does not hold them.
    """
    return Server(*opened(files.expanded(path), tables))
