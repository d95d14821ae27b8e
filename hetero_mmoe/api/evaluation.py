"""Evaluates a ranker or a recommender, on its own data or on other data. The command and `Model` both call this."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hetero_mmoe import datasets
from hetero_mmoe.activity import doing
from hetero_mmoe.data.known_ids import known_to
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.unknown_ids import describe_log
from hetero_mmoe.evaluation.report import render_ranker_sections, write_report
from hetero_mmoe.evaluation.results import build_ranker_results, check_data_fits, warn_if_unfinished
from hetero_mmoe.next_item.report import build_recommender_results, render_recommender_sections
from hetero_mmoe.storage import files
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.warm_start.start import hide_learned_rows, make_earlier


def evaluate_workdir(
    workdir: Workdir,
    data: datasets.Data | None,
    data_dir: Path | None,
    all_rows: bool,
    notify: Callable[[str], object],
) -> tuple[dict[str, Any], Path]:
    """Writes evaluation.json and report.html, and returns the content of the one and the path of the other.

    Args:
        workdir: The model.
        data: Other data to evaluate it on, or None for its own.
        data_dir: The folder of that data's files.
        all_rows: Whether every row of that data is a test row, with the model's own events in the histories too.
        notify: Hears of doubtful ids in that data.
    """
    if data is None:
        return _evaluate_store(workdir, workdir.store)
    earlier = make_earlier(workdir, all_rows=True) if all_rows else None
    with files.scratch() as frame_cache:
        store = datasets.load(data, data_dir, workdir.config, workdir.store, earlier, frame_cache=frame_cache)
        notices = list(store.manifest.get("id_notices", ()))
        if not all_rows:  # otherwise the store has counted its unknown ids itself
            notices += describe_log(store, known_to(store.description, workdir.store))
        for notice in notices:
            notify(notice)
        return _evaluate_store(workdir, store)


@doing("Evaluating the model, and drawing the report")
def _evaluate_store(workdir: Workdir, store: Store) -> tuple[dict[str, Any], Path]:
    check_data_fits(workdir, store)
    store, warnings = hide_learned_rows(workdir, store)
    if workdir.store.description.next_item:
        results = build_recommender_results(workdir, store)
        render_sections = render_recommender_sections
    else:
        results = build_ranker_results(workdir, store)
        render_sections = render_ranker_sections
    results["warnings"] += warnings + warn_if_unfinished(workdir)
    return results, write_report(workdir, store, results, render_sections(workdir, results))
