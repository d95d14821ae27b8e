"""A campaign's workdir: a folder for each finished target, and one report. docs/campaign.md shows the layout."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hetero_mmoe import __version__, checksums, files, outputs
from hetero_mmoe.campaign import pipeline, simulated
from hetero_mmoe.campaign.models import load_model
from hetero_mmoe.campaign.pipeline import Campaign
from hetero_mmoe.campaign.scoring import check_output, score
from hetero_mmoe.config import flatten
from hetero_mmoe.errors import InputError
from hetero_mmoe.selection import spark
from hetero_mmoe.tables import reader
from hetero_mmoe.tables.notation import MISSING, SETTINGS, Notation

FORMAT_VERSION = 2
_RESULTS, _MODEL, _SCORES, _REPORT = "results.json", "model.npz", "scores.csv", "report.html"
_FREE_TO_CHANGE = ("people", "engine", "master", "other_labels")
Say = Callable[[str], object]


def run_pipeline(path: Path, workdir: Path, say: Say) -> None:
    """A target that is finished is not fitted again. Its people are scored anew."""
    from hetero_mmoe.campaign import report

    campaigns = pipeline.load(path)
    outputs.check_drawn([workdir / _REPORT], has_record=bool(_targets(workdir)))
    with files.locked(workdir, wait=False):
        files.sweep(workdir)
        campaigns = [_with_files(campaign, workdir) for campaign in campaigns]
        identities = [_identity(campaign) for campaign in campaigns]
        for campaign, identity in zip(campaigns, identities, strict=True):
            _check(campaign, identity, workdir / campaign.name)
        results = {}
        for campaign, identity in zip(campaigns, identities, strict=True):
            if not (folder := workdir / campaign.name).exists():
                _fit(campaign, identity, folder, say)
            results[campaign.name] = found = files.read_versioned(folder / _RESULTS, FORMAT_VERSION)
            for line in (*found["notices"], f"{campaign.name}: {report.summary(found)}"):
                say(line)
        files.write_text(workdir / _REPORT, report.render(path.stem, results))
        for campaign in campaigns:
            if campaign.people:
                folder = workdir / campaign.name
                _score(folder, campaign.people, campaign.selection.notation, folder / _SCORES, say)
    say(f"The report is {workdir / _REPORT}.")


def score_people(workdir: Path, people: str, notation: Notation, output: Path, say: Say) -> None:
    """Writes each saved model's list to TARGET.csv in `output`. `notation` replaces the pipeline's."""
    if not (folders := _targets(workdir)):
        raise InputError(f"{workdir} has no fitted model. Name the folder that `campaign --pipeline` wrote.")
    lists = {folder: output / f"{folder.name}.csv" for folder in folders}
    for folder, path in lists.items():
        check_output(path, folder.name, load_model(folder / _MODEL).id, people)
    for folder, path in lists.items():
        _score(folder, people, notation, path, say)


def _targets(workdir: Path) -> list[Path]:
    return sorted(path.parent for path in workdir.glob(f"*/{_MODEL}") if not files.is_leftover(path.parent))


def _with_files(campaign: Campaign, workdir: Path) -> Campaign:
    people = campaign.people and simulated.written(campaign.people, workdir)
    return dataclasses.replace(campaign, table=simulated.written(campaign.table, workdir), people=people)


def _identity(campaign: Campaign) -> dict[str, Any]:
    settings = {key: value for key, value in dataclasses.asdict(campaign).items() if key not in _FREE_TO_CHANGE}
    return json.loads(json.dumps(flatten(settings | {"table": reader.digest(campaign.source)})))


def _check(campaign: Campaign, identity: dict[str, Any], folder: Path) -> None:
    """Refuses, before any work, a list that would replace a file, or a folder that was fitted otherwise."""
    if campaign.people:
        people = reader.Reader(dataclasses.replace(campaign.source, path=campaign.people))
        if campaign.id and not people.present([campaign.id]):
            raise people.lacks(campaign.id)
        check_output(folder / _SCORES, campaign.name, campaign.id, campaign.people)
    if not folder.exists():
        return
    if not (folder / _RESULTS).exists():
        raise InputError(f"{folder} exists, and is not a campaign's. Choose a new --workdir.")
    results = files.read_versioned(folder / _RESULTS, FORMAT_VERSION)
    changes = [
        "the table has changed" if key == "table" else f"`{key}` was {value} and is now {identity.get(key)}"
        for key, value in results.get("settings", {}).items()
        if value != identity.get(key)
    ]
    labels = {label.strip().casefold() for label in campaign.other_labels}
    picks = [pick["feature"] for pick in results.get("picks", ())]
    changes += [f"its pick {name!r} is now a target's label" for name in picks if name.strip().casefold() in labels]
    if changes:
        raise InputError(f"{folder} was fitted otherwise: {'; '.join(changes)}. Remove it, or choose a new --workdir.")


def _fit(campaign: Campaign, identity: dict[str, Any], folder: Path, say: Say) -> None:
    from hetero_mmoe.campaign.study import study

    with spark.session(campaign.master) if campaign.engine == "spark" else contextlib.nullcontext() as session:
        selection, model, results = study(campaign, session, say)
    with files.atomic(folder) as partial:
        model.save(partial / _MODEL)
        about = {"format_version": FORMAT_VERSION, "release": __version__, "settings": identity}
        files.write_versioned(partial / _RESULTS, about | results | {"checksums": checksums.of_folder(partial)})
        files.write_json(partial / "selection.json", selection.to_json())


def _score(folder: Path, people: str, notation: Notation, output: Path, say: Say) -> None:
    results = files.read_versioned(folder / _RESULTS, FORMAT_VERSION)
    remedy = "Remove its folder, and run the pipeline again."
    checksums.verify(folder, results.get("checksums", {}), remedy)
    saved = {key: results.get("settings", {}).get(f"selection.{key}") for key in SETTINGS}
    saved |= {"missing": MISSING} if results["format_version"] == 1 else {}  # which took NA for a gap in any column
    trained = Notation(**saved, doubt_points=results.get("decimal_commas", False))
    for line in score(load_model(folder / _MODEL), folder.name, people, notation.over(trained), output):
        say(line)
