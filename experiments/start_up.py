"""The wait for a first short run: python experiments/start_up.py. Linux only.

Figures are medians of three runs, each with an empty cache. Python's own bytecode is compiled beforehand.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from hetero_mmoe.text_tables import Markdown, TextTable, to_markdown, to_markdown_row

ROOT = Path(__file__).parents[1]
ROWS, RUNS = 5000, 3


def wide(folder: Path) -> Path:
    """Describes 60 numbers, 40 small and 20 large id fields, and 10 tasks."""
    random = np.random.default_rng(0)
    columns = {f"number_{i}": random.normal(size=ROWS) for i in range(60)}
    columns |= {f"small_{i}": random.integers(5 + 4 * i, size=ROWS) for i in range(40)}
    columns |= {f"large_{i}": random.integers(500 + 100 * i, size=ROWS) for i in range(20)}
    labels = {f"task_{i}": 1 * (random.random(ROWS) < 0.3) for i in range(10)}
    pq.write_table(pa.table(columns | labels), folder / "wide.parquet")
    features = {name: "number" if name.startswith("number") else "id" for name in columns}
    described = {"impressions": "wide.parquet", "features": features, "tasks": {x: {"label": x} for x in labels}}
    (folder / "wide.yaml").write_text(yaml.safe_dump(described, sort_keys=False))
    return folder / "wide.yaml"


def measured(scratch: Path, *flags: str) -> tuple[float, float, float]:
    """Returns the seconds, the CPU seconds and the peak GB of one `train`."""
    own = Path(tempfile.mkdtemp(dir=scratch))
    environment = os.environ | {"HETERO_MMOE_CACHE": str(own), "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    imports = [sys.executable, "-c", "import hetero_mmoe.training.loop, pandas"]
    subprocess.run(imports, cwd=ROOT, env=environment, check=True)
    command, started = [sys.executable, "run.py", "train", f"--workdir={own}/run", *flags], time.perf_counter()
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("`train` failed.")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main() -> None:
    print(to_markdown(TextTable([Markdown("`train`"), "Seconds", "CPU seconds", "Peak GB"], [])), end="")
    with tempfile.TemporaryDirectory() as folder:
        works = {
            "20 steps on the simulator": ["--config.train.steps=20"],
            "5 steps with 120 features and 10 tasks": ["--config.train.steps=5", f"--data={wide(Path(folder))}"],
        }
        for name, flags in works.items():
            seconds, cpu, peak = np.median([measured(Path(folder), *flags) for _ in range(RUNS)], axis=0)
            print(to_markdown_row([name, f"{seconds:.0f}", f"{cpu:.0f}", f"{peak:.1f}"]), end="", flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
