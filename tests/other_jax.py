"""Makes the installed JAX refuse an export's functions, as one of another version does."""

import json

import jax

from hetero_mmoe.storage import files

REFUSALS = {
    "its file": (jax.export, "deserialize"),
    "its StableHLO": (jax.export.Exported, "mlir_module"),
    "its first call": (jax.export.Exported, "call"),
}


def refuse(monkeypatch, what):
    def refusing(*_, **__):
        raise NotImplementedError("unsupported version")

    monkeypatch.setattr(*REFUSALS[what], refusing)


def remove_config(export):
    """Leaves the export of a ranker as the formats before 4 were: with no config, and no paths of its weights."""
    manifest = json.loads((export / "export.json").read_text())
    for key in ("run", "paths", "checksum"):
        del manifest[key]
    files.write_versioned(export / "export.json", manifest)
