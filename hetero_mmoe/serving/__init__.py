"""Scores with a trained model. docs/serving.md shows how."""

import os

from hetero_mmoe import files
from hetero_mmoe.data.prepare.newer_tables import TableFiles
from hetero_mmoe.inference.loading import opened
from hetero_mmoe.inference.server import OutOfOrderError, Server
from hetero_mmoe.inference.state import UserState

__all__ = ["OutOfOrderError", "Server", "UserState", "load"]


def load(path: str | os.PathLike[str], tables: TableFiles | None = None) -> Server:
    """Opens a workdir or an export. An export needs neither Flax nor the training code.

    `tables` are newer copies of side tables, such as {"stores": "today/stores.csv"}.
    """
    return Server(*opened(files.expanded(path), tables))
