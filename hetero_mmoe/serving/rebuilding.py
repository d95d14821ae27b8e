"""Has moved to export/rebuilding.py."""

from hetero_mmoe.serving.export.rebuilding import rebuild_functions  # noqa: F401
