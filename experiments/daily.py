"""Day by day: a frozen model, daily warm starts and full retraining, each judged on the next day.

    python experiments/daily.py simulator runs/daily_simulator
    python experiments/daily.py complete_journey runs/daily_groceries --data_dir=FOLDER

All have default settings, and hold out the last fifth of the latest day. The first three days after the frozen model
served to choose the warm start's rate, and are not judged. Run again, it resumes. docs/daily.md has the results.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.datasets import simulated
from hetero_mmoe.datasets.public import DESCRIPTIONS
from hetero_mmoe.storage import files
from hetero_mmoe.text_tables import TextTable, to_markdown

RUN = Path(__file__).parents[1] / "run.py"
DAYS, FIRST_JUDGED, DAY = 6, 4, 86_400_000
NIGHT = 9 * 3_600_000  # 09:00 UTC, where both logs are quietest


def simulator(folder: Path, _: Path | None) -> tuple[dict, pa.Table, pa.Table]:
    """Its users' tastes drift, and stores open."""
    described = yaml.safe_load(simulated.write(SimulatorConfig(users=12_000, days=64), folder, "parquet").read_text())
    return described, pq.read_table(folder / "impressions.parquet"), pq.read_table(folder / "events.parquet")


def complete_journey(folder: Path, data_dir: Path) -> tuple[dict, pa.Table, pa.Table]:
    """As the built-in set, but every purchase of weeks 41 to 50 is paired with a drawn one, so a day has enough."""
    if not (source := next(data_dir.rglob("transactions.parquet"), None)):
        raise SystemExit(f"There is no transactions.parquet in {data_dir}. docs/datasets.md says how to get it.")
    folder.mkdir()
    pq.write_table(pq.read_table(source.with_name("products.parquet")), folder / "products.parquet")
    purchases = pq.read_table(source)
    week, time = purchases["week"].to_numpy(), purchases["transaction_timestamp"].cast(pa.timestamp("ms"))
    purchases = purchases.select(["household_id", "product_id"]).append_column("time_ms", time.cast(pa.int64()))
    is_kept = (purchases["household_id"].to_numpy() % 2 == 0) & (week <= 50)
    bought = purchases.filter(is_kept & (week >= 41))
    others = np.random.default_rng(0).integers(len(bought), size=len(bought))
    rows = pa.concat_tables([bought, bought.set_column(1, "product_id", bought["product_id"].take(others))])
    described = yaml.safe_load((DESCRIPTIONS / "complete_journey.yaml").read_text()) | {"time": "time_ms"}
    return described, rows.append_column("bought", [np.repeat([1, 0], len(bought))]), purchases.filter(is_kept)


def write_days(folder: Path, described: dict, rows: pa.Table, events: pa.Table) -> None:
    """Describes each day alone, as dayN.yaml, and with all before it, as allN.yaml. Day 0 has the early weeks."""
    ends = (rows["time_ms"].to_numpy().max() - NIGHT) // DAY * DAY + NIGHT + DAY * np.arange(-DAYS, 1)
    for name, table in {"rows": rows, "events": events}.items():
        day = np.searchsorted(ends, table["time_ms"].to_numpy(), "right")
        for number in range(DAYS + 1):
            pq.write_table(table.filter(day == number), folder / f"{name}{number}.parquet")
    times = rows["time_ms"].to_numpy()
    for number, end in enumerate(ends):
        valid, test = np.quantile(times[(times >= end - DAY) & (times < end)], [0.8, 0.9]).astype(int).tolist()
        for name, days in {"day": number, "all": f"[0-{number}]"}.items():
            own = described | {"impressions": f"rows{days}.parquet", "split": {"valid": valid, "test": test}}
            own["history"] = described["history"] | {"events": f"events{days}.parquet"}
            (folder / f"{name}{number}.yaml").write_text(yaml.safe_dump(own, sort_keys=False))


def trained(folder: Path, name: str, data: str, *flags: str) -> float:
    """Returns the seconds of the whole command."""
    if not (record := folder / f"{name}.seconds").exists():
        files.remove(folder / name)
        started = time.perf_counter()
        run("train", f"--data={folder}/log/{data}.yaml", f"--workdir={folder / name}", *flags)
        record.write_text(str(time.perf_counter() - started))
    return float(record.read_text())


def judged(folder: Path, name: str, day: int) -> float:
    """Returns the first task's AUC. Every model gets the events of all days so far, and only that day's rows."""
    if not (record := folder / f"{name}.day{day}.json").exists():
        own = yaml.safe_load((folder / f"log/all{day}.yaml").read_text()) | {"impressions": f"rows{day}.parquet"}
        (folder / "log/judged.yaml").write_text(yaml.safe_dump(own, sort_keys=False))
        run("evaluate", f"--workdir={folder / name}", f"--data={folder}/log/judged.yaml", "--all_rows")
        next((folder / name).glob("report-*.html")).unlink()
        next((folder / name).glob("evaluation-*.json")).rename(record)
    return next(iter(json.loads(record.read_text())["test"].values()))["auc"]


def run(*arguments: str) -> None:
    subprocess.run([sys.executable, RUN, *arguments], check=True, stdout=sys.stderr)


def main(log: str, folder: Path, data_dir: Path | None) -> None:
    if not (folder / "log").exists():
        with files.atomic(folder / "log") as partial:
            write_days(partial, *LOGS[log](partial, data_dir))
    trained(folder, "warm0", "all0")
    lines = []
    for day in range(1, DAYS):
        warm = trained(folder, f"warm{day}", f"day{day}", f"--init_from={folder}/warm{day - 1}")
        if day + 1 >= FIRST_JUDGED:
            full = trained(folder, f"full{day}", f"all{day}")
            lines.append(
                [*(judged(folder, name, day + 1) for name in ("warm0", f"warm{day}", f"full{day}")), warm, full]
            )
    rows = []
    for day, line in zip([*range(FIRST_JUDGED, DAYS + 1), "Mean"], [*lines, np.mean(lines, axis=0)], strict=True):
        rows.append([str(day), *(f"{auc:.4f}" for auc in line[:3]), *(f"{seconds:.0f}" for seconds in line[3:])])
    print(to_markdown(TextTable(["Day", "Frozen", "Warm", "Retrained", "Warm, s", "Retrained, s"], rows)), end="")
    gains = np.array(lines)[:, 1] - np.array(lines)[:, 2]
    print(f"\nWarm less retrained: {gains.mean():+.4f}, standard error {gains.std(ddof=1) / len(gains) ** 0.5:.4f}.")


LOGS = {"simulator": simulator, "complete_journey": complete_journey}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", choices=LOGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data_dir", type=Path, help="the folder of Complete Journey")
    main(**vars(parser.parse_args()))
