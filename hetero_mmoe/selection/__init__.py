"""mRMR feature selection, on one machine or on Spark. Nothing here imports JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hetero_mmoe.selection.mrmr import Selection, select
    from hetero_mmoe.selection.transformer import MRMR

__all__ = ["MRMR", "Selection", "select"]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use: `--help` needs none, and scikit-learn is slow to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'transformer' if name == 'MRMR' else 'mrmr'}"), name)
