"""Memory and time of each command on a large simulated log. Linux only: it reads /proc.

    python experiments/scale.py runs/scale-2m --users=33000     # about 2 million events
    python experiments/scale.py runs/scale-20m --users=330000

Memory is the peak of the process's own pages, sampled ten times a second: those of the mapped store are
left out, because the system can drop them. docs/performance.md has the results.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

RUN = Path(__file__).parents[1] / "run.py"


def measured(folder: Path, *arguments: str) -> dict[str, float]:
    started, peak = time.perf_counter(), 0
    environment = os.environ | {"HETERO_MMOE_CACHE": str(folder / "cache")}
    with subprocess.Popen([sys.executable, RUN, *arguments], env=environment, stdout=sys.stderr) as process:
        while process.poll() is None:
            own = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(own[1]) if own else 0)
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"`{arguments[0]}` failed.")
    return {"seconds": round(time.perf_counter() - started, 1), "peak_gb": round(peak * 1024 / 1e9, 2)}


def crowd_one_user(events: Path, count: int) -> None:
    """Hands the table's first `count` events to one user."""
    crowded = events.with_suffix(".new")
    with pq.ParquetFile(events) as source, pq.ParquetWriter(crowded, source.schema_arrow) as out:
        user = next(source.iter_batches(1))["user_id"][0]
        for batch in source.iter_batches():
            users = pc.if_else(np.arange(len(batch)) < count, user, batch["user_id"])
            out.write_batch(batch.set_column(batch.schema.get_field_index("user_id"), "user_id", users))
            count -= len(batch)
    crowded.replace(events)


def main(folder: Path, users: int, busiest: int) -> None:
    log, candidates = folder / "log", folder / "candidates.parquet"
    data, workdir = f"--data={log}/dataset.yaml", f"--workdir={folder}/work"
    measured(folder, "simulate", f"--output={log}", "--format=parquet", f"--config.simulator.users={users}")
    crowd_one_user(log / "events.parquet", busiest)
    results = {name: pq.read_metadata(log / f"{name}.parquet").num_rows for name in ("events", "impressions")}
    with (
        pq.ParquetFile(log / "impressions.parquet") as source,
        pq.ParquetWriter(candidates, source.schema_arrow) as out,
    ):
        for batch in source.iter_batches():
            out.write_batch(batch[: len(batch) // 10])
    without_scores = "--config.model.next_item_score=false"
    for arguments in (
        ("prepare", data),
        ("train", data, workdir, "--config.train.steps=200", "--config.data.history_length=16", without_scores),
        ("evaluate", workdir),
        ("predict", workdir, f"--input={candidates}", f"--output={folder}/scores.parquet"),
    ):
        results[arguments[0]] = measured(folder, *arguments)
        print(arguments[0], results[arguments[0]], file=sys.stderr)
    results["train"] |= json.loads((folder / "work/metrics.json").read_text())["train"]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--users", type=int, default=33_000)
    parser.add_argument("--busiest", type=int, default=10**6, help="the events that one user gets")
    main(**vars(parser.parse_args()))
