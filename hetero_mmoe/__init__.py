"""Ads ranking with a target-aware transformer and a mixture of MLP, DCN and CIN experts, and mRMR feature selection.

`fit` trains a `Model` on DataFrames or files, and `load` opens one that is trained. docs/python.md has examples.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hetero_mmoe.api.explanation import Explanation
    from hetero_mmoe.api.fitting import fit, load
    from hetero_mmoe.api.model import Model

__version__ = "0.1.0"
__all__ = ["Explanation", "Model", "fit", "load"]

# These need JAX, which takes seconds to import and which many commands never use. So each is imported at first use.
_MODULES = {"Explanation": "explanation", "Model": "model", "fit": "fitting", "load": "fitting"}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
