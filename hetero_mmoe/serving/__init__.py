"""Scores with a trained model. docs/serving.md shows how."""

import os

from hetero_mmoe import files
from hetero_mmoe.inference import export
from hetero_mmoe.inference.server import OutOfOrderError, Server
from hetero_mmoe.inference.state import UserState

__all__ = ["OutOfOrderError", "Server", "UserState", "load"]


def load(path: str | os.PathLike[str]) -> Server:
    """Opens a workdir or an export. An export needs neither Flax nor the training code."""
    folder = files.expanded(path)
    if (folder / export.MANIFEST).exists():
        return Server(*export.open_export(folder))
    from hetero_mmoe.inference.live import open_live

    return Server(*open_live(folder))
