"""What each release stored still opens, and gives the same scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hetero_mmoe import datasets, serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import resolve
from hetero_mmoe.training.ranking import RankingJob
from hetero_mmoe.training.run import Run
from hetero_mmoe.workdir import open_workdir, reopen
from tests.logs import START, read_csv
from tests.services import in_a_thread

RELEASES = sorted(Path(__file__).parent.glob("*/expected.json"))


def releases_with(name):
    return pytest.mark.parametrize("stored", [x for x in RELEASES if (x.parent / name).exists()], indirect=True)


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param.parent, tmp_path / "copy"), json.loads(request.param.read_text())


def assert_scores(path, expected):
    np.testing.assert_allclose(np.array(read_csv(path)["p_click"][::20], float), np.array(expected, float), atol=1e-5)


def test_a_workdir_with_its_store_predicts(stored):
    folder, expected = stored
    main(["predict", f"--workdir={folder}/joint", f"--input={folder}/shown.csv", f"--output={folder}/p.csv"])
    assert_scores(folder / "p.csv", expected["predicted"])


def test_its_config_and_data_count_as_unchanged_and_its_checkpoint_fits(stored):
    folder, expected = stored
    config, store = resolve(expected["config"]), datasets.load(str(folder / "dataset.yaml"))
    run = reopen(folder / "joint", config, store.manifest["fingerprint"])
    assert Run(run, RankingJob(run))._first_state().step == config.train.steps


@pytest.mark.parametrize("model", ["streaming", "export"])
def test_a_user_state_is_served(stored, model):
    folder, expected = stored
    server = serving.load(folder / model)
    scores = server.score(**expected["request"], state=server.load_state((folder / "state.bin").read_bytes()))
    np.testing.assert_allclose(scores["p_click"], expected["served"], atol=1e-5)


def test_the_command_that_started_a_run_resumes_it(stored, capsys):
    folder, expected = stored
    flags = [f"--config.{key}={value}" for key, value in expected["config"].items()]
    before = json.loads((folder / "joint/metrics.json").read_text())["test"]["click"]["logloss"]
    main(["train", f"--data={folder}/dataset.yaml", f"--workdir={folder}/joint", *flags])
    assert json.loads((folder / "joint/metrics.json").read_text())["test"]["click"]["logloss"] == pytest.approx(before)
    version = json.loads((folder / "joint/run.json").read_text())["format_version"]
    assert ("model.aggregates=False" in capsys.readouterr().out) == (version == 1)


def test_a_stored_description_may_have_its_weight_among_the_features(stored):
    folder, expected = stored
    manifest = json.loads((path := folder / "export/export.json").read_text())
    manifest["description"]["weight"] = "price"
    manifest.pop("checksum", None)
    path.write_text(json.dumps(manifest))
    assert len(serving.load(folder / "export").score(**expected["request"])) == 2


def test_a_model_of_the_first_release_keeps_its_defaults(tmp_path):
    export = shutil.copytree(Path(__file__).parent / "v1/export", tmp_path / "export")
    manifest = json.loads((export / "export.json").read_text())
    manifest["description"]["history"] = {}
    (export / "export.json").write_text(json.dumps(manifest))
    server, context = serving.load(export), {"user": "ann", "time": START + 5}

    def score(item, click=1):
        ads = [{"user": "ann", "time": START, "item": "i1", "click": click}]
        return server.score([{"item": item, "price": 1}], context, impressions=ads)["p_click"].to_pylist()

    assert score("NA") == score(None) != score("i2")
    assert score("i2") != score("i2", click=0)  # an outcome is known at once


def test_other_data_for_a_model_of_the_first_release_is_read_with_its_defaults(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "v1", tmp_path / "copy")
    (path := folder / "dataset.yaml").write_text(path.read_text().replace("\n  delay: 1s", " {}"))
    found = datasets.load(str(path), trained=open_workdir(folder / "joint").store).description
    assert (found.history.outcome_wait, "NA" in found.notation.missing) == (0, True)
    assert datasets.load(str(path)).description.history.outcome_wait > 0


def test_the_steps_of_an_upgrade_leave_a_runs_data_the_same(stored):
    folder, expected = stored
    (path := folder / "dataset.yaml").write_text(f"{path.read_text()}encoding: cp1252\n")
    config, store = resolve(expected["config"]), datasets.load(str(path))
    fingerprint = store.manifest["fingerprint"]
    assert reopen(folder / "joint", config, fingerprint).store.manifest["fingerprint"] == fingerprint


def test_a_campaign_scores_people_and_is_not_fitted_again(stored, capsys):
    folder, expected = stored
    main(["campaign", f"--pipeline={folder}/pipeline.yaml", f"--workdir={folder}/campaign"])
    assert "fitting" not in capsys.readouterr().out
    main(["campaign", f"--workdir={folder}/campaign", f"--score={folder}/shown.csv", f"--output={folder}"])
    assert_scores(folder / "click.csv", expected["listed"])


@releases_with("next")
def test_a_next_item_model_recommends(stored):
    folder, expected = stored
    found = serving.load(folder / "next/run").recommend(5, events=expected["asked"]).to_pydict()
    assert found["item"] == expected["recommended"]["item"]
    np.testing.assert_allclose(found["score"], expected["recommended"]["score"], atol=1e-5)


@releases_with("states.sqlite")
def test_a_service_has_the_events_that_were_posted(stored):
    folder, expected = stored
    with in_a_thread(folder / "streaming", folder / "states.sqlite") as client:
        found = client("/score", expected["body"])
    assert found["history"] == expected["answer"]["history"]
    assert found["rows"][0] == pytest.approx(expected["answer"]["rows"][0], abs=1e-5)


@releases_with("experiment")
def test_a_tuned_experiment_takes_another_seed_without_tuning_again(stored, capsys):
    folder, _ = stored
    before = json.loads((path := folder / "experiment/results.json").read_text())
    main(["ablate", f"--config={folder}/experiment.py", f"--workdir={folder}/experiment", "--seeds=2"])
    after, said = json.loads(path.read_text()), capsys.readouterr().out
    assert "1 of 2 runs are finished already" in said and "trees, trial" not in said
    assert after["tuning"] == before["tuning"]
    assert after["variants"][0]["runs"][0] == before["variants"][0]["runs"][0]
