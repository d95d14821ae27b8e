"""The public name of a warm start, beside that of `train`, which takes it. The code is in `hetero_mmoe.warm_start`."""

from hetero_mmoe.warm_start.start import WarmStart

__all__ = ["WarmStart"]
