"""Writes the simulator's tables, with a description that serves as an example for one's own logs."""

import contextlib
from pathlib import Path

from hetero_mmoe.activity import doing
from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.datasets.public import DESCRIPTIONS
from hetero_mmoe.datasets.simulator import simulate
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.table_writer import table_writer


@doing("Simulating a log")
def write(config: SimulatorConfig, folder: Path, extension: str) -> Path:
    """Fills a new or empty `folder`, and returns the path of the description."""
    outputs.check_folder(folder)
    with files.atomic(folder.resolve()) as partial, contextlib.ExitStack() as open_tables:
        writers = {}
        for name, part in simulate(config):
            if name not in writers:
                writers[name] = open_tables.enter_context(table_writer(partial / f"{name}.{extension}", part.schema))
            writers[name](part)
        template = (DESCRIPTIONS / "simulator.yaml").read_text(encoding="utf-8")
        files.write_text(partial / "dataset.yaml", template.replace(".parquet", f".{extension}"))
    return folder / "dataset.yaml"
