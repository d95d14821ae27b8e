"""From files to test metrics on MovieLens-1M: our default model, and FuxiCTR's DCN-V2 with its own default settings.

    git clone https://github.com/reczoo/FuxiCTR /tmp/FuxiCTR && git -C /tmp/FuxiCTR checkout 0245987
    python -m venv /tmp/FuxiCTR/.venv && /tmp/FuxiCTR/.venv/bin/pip install torch packaging 'polars<2' /tmp/FuxiCTR
    python experiments/fuxictr_films.py /tmp/FuxiCTR --data_dir=FOLDER

Both read the same three CSV files, with empty caches. Each first runs until it stops by itself. Then each runs for the
fewest epochs that reach the lower of the two validation AUCs.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import yaml

from hetero_mmoe.datasets import movielens_1m
from hetero_mmoe.text_tables import TextTable, to_markdown, to_markdown_row

RUN = Path(__file__).parents[1] / "run.py"
FIELDS = ("user", "film", "gender", "age", "occupation", "zip")
SPLITS = ("train", "valid", "test")


class Run(NamedTuple):
    seconds: float
    valid: float
    test: float
    by_epoch: list[float]  # FuxiCTR's validation AUCs


def write_files(data_dir: Path, folder: Path) -> None:
    movielens_1m.convert(data_dir, folder)
    rows = pq.read_table(folder / "ratings.parquet")
    rows = rows.set_column(0, "user", rows["user"].cast("string")).join(pq.read_table(folder / "users.parquet"), "user")
    rows = rows.append_column("liked", pc.greater(rows["rating"], 3).cast("int8")).select([*FIELDS, "liked"])
    rows = rows.sort_by([("user", "ascending"), ("film", "ascending")])
    order = np.random.default_rng(0).permutation(len(rows))
    for split, own in zip(SPLITS, np.split(order, [len(rows) * 8 // 10, len(rows) * 9 // 10]), strict=True):
        pyarrow.csv.write_csv(rows.take(own), folder / f"{split}.csv")
    described = {
        "impressions": "train.csv",
        "user": "user",
        "item": "film",
        "features": dict.fromkeys(FIELDS, "id"),
        "tasks": {"liked": {"label": "liked"}},
        "split": {"valid": "valid.csv", "test": "test.csv"},
    }
    (folder / "dataset.yaml").write_text(yaml.safe_dump(described, sort_keys=False))


def timed(command: list[str | Path], **environment: str) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, done.stderr


def ours(folder: Path, epochs: int = 0) -> Run:
    own = Path(tempfile.mkdtemp(dir=folder))
    flags = [f"--data={folder}/dataset.yaml", f"--workdir={own}/work", f"--config.train.epochs={epochs}"]
    seconds, _ = timed([sys.executable, RUN, "train", *flags], HETERO_MMOE_CACHE=f"{own}/cache")
    metrics = json.loads((own / "work/metrics.json").read_text())
    return Run(seconds, metrics["valid"]["liked"]["auc"], metrics["test"]["liked"]["auc"], [])


def theirs(checkout: Path, folder: Path, epochs: int = 0) -> Run:
    own, zoo = Path(tempfile.mkdtemp(dir=folder)), checkout / "model_zoo/DCNv2"
    models = yaml.safe_load((zoo / "config/model_config.yaml").read_text())
    models["DCNv2_default"] |= {"dataset_id": "films", "model_root": str(own)} | ({"epochs": epochs} if epochs else {})
    dataset = {
        "data_root": str(own),
        "data_format": "csv",
        "feature_cols": [{"name": list(FIELDS), "active": True, "dtype": "str", "type": "categorical"}],
        "label_col": {"name": "liked", "dtype": "float"},
    } | {f"{split}_data": f"{folder}/{split}.csv" for split in SPLITS}
    (own / "model_config.yaml").write_text(yaml.safe_dump(models))
    (own / "dataset_config.yaml").write_text(yaml.safe_dump({"films": dataset}))
    seconds, log = timed(
        [checkout / ".venv/bin/python", zoo / "run_expid.py", f"--config={own}", "--expid=DCNv2_default"]
    )
    *by_epoch, valid, test = map(float, re.findall(r"\[Metrics\].*AUC: ([\d.]+)", log))
    return Run(seconds, valid, test, by_epoch)


def shown(name: str, run: Run) -> Run:
    print(to_markdown_row([name, f"{run.seconds:.0f}", f"{run.valid:.4f}", f"{run.test:.4f}"]), end="", flush=True)
    return run


def main(checkout: Path, data_dir: Path) -> None:
    print(to_markdown(TextTable(["Run", "Seconds", "Validation AUC", "Test AUC"], [])), end="")
    with tempfile.TemporaryDirectory() as scratch:
        write_files(data_dir, folder := Path(scratch))
        peer = shown("FuxiCTR", theirs(checkout.absolute(), folder))
        goal = min(peer.valid, shown("Ours", ours(folder)).valid)
        epochs = next(i for i, auc in enumerate(peer.by_epoch, 1) if auc >= goal)
        shown(f"FuxiCTR, {epochs} epochs", theirs(checkout.absolute(), folder, epochs))
        for epochs in range(1, 11):
            if shown(f"Ours, {epochs} epochs", ours(folder, epochs)).valid >= goal:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="FuxiCTR's, with its own .venv")
    parser.add_argument("--data_dir", type=Path, required=True, help="the folder of MovieLens-1M")
    main(**vars(parser.parse_args()))
