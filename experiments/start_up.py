"""The wait for a first short run and for a request, beside another release in an environment of its own. Linux only.

    git worktree add /tmp/first 2eb9594 && make -C /tmp/first install
    python experiments/start_up.py /tmp/first

The two take three turns each, and figures are medians. A run has an empty cache.
Python's own bytecode is compiled beforehand.
"""

import argparse
import json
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

ROWS, TURNS = 5000, 3
REQUESTS = ["--lengths=1024", "--candidates=1,500", "--seconds=1.5"]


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


def measured(python: str, checkout: Path, scratch: Path, *arguments: str) -> dict[str, float]:
    own = Path(tempfile.mkdtemp(dir=scratch))
    environment = os.environ | {"HETERO_MMOE_CACHE": str(own), "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run(
        [python, "-c", "import hetero_mmoe.training.loop, pandas"], cwd=checkout, env=environment, check=True
    )
    command, started = [python, "run.py", *(x.format(own) for x in arguments)], time.perf_counter()
    process = subprocess.Popen(command, cwd=checkout, env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`{arguments[0]}` failed in {checkout}.")
    if arguments[0] == "bench":
        records = json.loads((own / "serve.json").read_text())["records"]
        return {f"{x['way']}, {x['candidates']} candidates, ms": 1e3 * x["p50_s"] for x in records}
    return {"s": time.perf_counter() - started, "CPU s": usage.ru_utime + usage.ru_stime, "GB": usage.ru_maxrss / 1e6}


def main(other: Path) -> None:
    print("| Work | Measure | The other | Ours | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        works = {
            "20 steps on the simulator": ["train", "--workdir={}/run", "--config.train.steps=20"],
            "5 wide steps": ["train", "--workdir={}/run", "--config.train.steps=5", f"--data={wide(Path(folder))}"],
            "A request": ["bench", "serve", "--output={}", *REQUESTS],
        }
        for name, arguments in works.items():
            theirs, ours, no_http = [], [], ["--requests=0"] * (arguments[0] == "bench")
            for _ in range(TURNS):
                theirs.append(measured(f"{other.absolute()}/.venv/bin/python", other, Path(folder), *arguments))
                ours.append(measured(sys.executable, Path(__file__).parents[1], Path(folder), *arguments, *no_http))
            for key in theirs[0]:
                before, now = (np.median([turn[key] for turn in side]) for side in (theirs, ours))
                print(f"| {name} | {key} | {before:.1f} | {now:.1f} | {now / before:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a checkout with its own .venv")
    main(**vars(parser.parse_args()))
