"""A model as a folder of `jax.export` functions, weights and side tables, which runs without Flax.

export.json     the format version, the description, the config, what was fitted, and an index of the arrays
*.jax           the functions of a `Runtime`, such as score_64.jax
*.bin           the weights, the encoder's blank state, known ids, the side tables, item counts, and item vectors
items.parquet   those items' ids
next_item_*     the functions and weights of a second network: a ranker's next-item model
imports/        the user's own Python files, which are run only if the functions have to be rebuilt

writer.py and reader.py are the way in. programs.py keeps the functions running under another version of JAX, for which
it may need rebuilding.py, and that in turn inferred_config.py.
"""

from pathlib import Path

FORMAT_VERSION = 4
MANIFEST = "export.json"
CODE_FOLDER = "imports"
SECOND_NETWORK = "next_item"  # its key in the manifest
SECOND_NETWORK_PREFIX = "next_item_"  # of its files
PLATFORMS = ("cpu", "cuda", "tpu")


def is_export(path: Path) -> bool:
    return (path / MANIFEST).exists()
