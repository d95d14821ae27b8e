"""What item counts bring to the default model, and what is left of that after a day with no new events.

python experiments/item_counts.py --data=globo --data_dir=FOLDER --workdir=runs/item_counts_globo

It trains `--seeds` models with the counts and one without, and prints their test metrics. A finished run is kept, so
the same command resumes. "A day old" hides from the item counts, and only from those, each row's last 24 hours.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path

import numpy as np

from hetero_mmoe import datasets
from hetero_mmoe.data.fitted import DERIVED, ITEM_COUNTS
from hetero_mmoe.data.heavy_users import find_capped_rows
from hetero_mmoe.data.item_counts.events import gather_ids
from hetero_mmoe.data.item_counts.features import compute_features
from hetero_mmoe.data.item_counts.index import compute_decay
from hetero_mmoe.data.item_counts.periods import count_store
from hetero_mmoe.data.item_counts.settings import read_settings
from hetero_mmoe.devices import runtime
from hetero_mmoe.next_item.catalogue_scorer import CatalogueScorer
from hetero_mmoe.next_item.ranks import RankedRows
from hetero_mmoe.next_item.trends import Trends
from hetero_mmoe.scoring.scorer import open_scorer
from hetero_mmoe.scoring.task_metrics import compute_task_metrics
from hetero_mmoe.storage import files
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.storage.workdir import Workdir, open_workdir
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.training.loop import train

_METRICS = ("auc", "logloss", "calibration", "hr@10", "ndcg@10")


class DayOldTrends(Trends):
    """A recommender's trend stands still when no events arrive."""

    def find(self, past, before):
        return super().find(past, before - DAY)


def measure_day_old_recommender(workdir: Workdir) -> dict:
    scorer = CatalogueScorer(workdir, workdir.store)
    rows = RankedRows(scorer, load_best_model(workdir.path), find_capped_rows(workdir.store, "test"))
    trends = scorer.open_trends(scorer.item_count_settings, rows.earliest - DAY)
    rows.trends = DayOldTrends(trends.counts, trends.items)
    return {scorer.task.name: scorer.task.measure_ranks(rows.rank_by_model())}


def measure_day_old_ranker(workdir: Workdir) -> dict:
    """A ranker's counts go on decaying until the time of the request."""
    store = workdir.store
    settings = read_settings(workdir.fitted)
    ids = gather_ids(store.description, settings, store.impressions)
    sums = count_store(settings, store).sum_fields(ids, store.impressions["time"] - DAY)
    decay = compute_decay(np.array(DAY))
    ages = np.where(sums.ages < 0, -1, sums.ages + DAY)
    sums = sums._make((sums.of_fields * decay, ages, sums.of_log * decay, sums.log_age + DAY))
    impressions = store.impressions | {DERIVED[ITEM_COUNTS]: compute_features(settings, sums)}
    scorer = open_scorer(workdir, dataclasses.replace(store, impressions=impressions))
    test = store.rows("test")
    return compute_task_metrics(store, test, scorer.score(load_best_model(workdir.path), test))


def run(store, folder: Path, seed: int, has_counts: bool) -> dict:
    """Returns the run's metrics.json, with the CPU seconds that it took."""
    record = folder.with_suffix(".json")
    if not record.exists():
        start = time.process_time()
        results = train({"seed": seed} | ({} if has_counts else {"model.item_counts": False}), store, folder)
        files.write_json(record, results | {"seconds": time.process_time() - start})
    return json.loads(record.read_text())


def print_means(title: str, runs: list[dict]) -> None:
    for task, metrics in runs[0].items():
        values = {name: [own[task][name] for own in runs] for name in _METRICS if metrics.get(name) is not None}
        cells = [f"{name} {np.mean(own):.4f} ({min(own):.4f} to {max(own):.4f})" for name, own in values.items()]
        print(f"{title}, {task}: {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--data_dir")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    runtime.set_up()
    store = datasets.load(arguments.data, arguments.data_dir)

    with_counts = [run(store, arguments.workdir / f"with-{seed}", seed, True) for seed in range(arguments.seeds)]
    print_means("With item counts", [own["test"] for own in with_counts])
    for name, tasks in with_counts[0].get("baselines", {}).get("test", {}).items():
        print_means(f"The rule {name!r}", [tasks])
    measure = measure_day_old_recommender if store.description.next_item else measure_day_old_ranker
    print_means("Seed 0, a day old", [measure(open_workdir(arguments.workdir / "with-0"))])
    without = run(store, arguments.workdir / "without-0", 0, False)
    print_means("Seed 0, without them", [without["test"]])
    seconds = np.median([own["seconds"] for own in with_counts])
    print(f"CPU seconds: {seconds:.0f}, and {without['seconds']:.0f} without.")


if __name__ == "__main__":
    main()
