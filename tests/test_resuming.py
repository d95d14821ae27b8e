"""A run's saved config is the base of whatever resumes it."""

import json
import shutil
from pathlib import Path

import pytest

from hetero_mmoe import registry
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import Config, default_config, resolve
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.kinds import build
from hetero_mmoe.storage import files
from hetero_mmoe.storage.workdir import open_workdir, resolve_for_workdir, start_or_resume
from hetero_mmoe.studies import runner
from hetero_mmoe.studies.experiment import parse
from hetero_mmoe.studies.runs import runs_of
from hetero_mmoe.training.loop import train
from hetero_mmoe.warm_start.start import WarmStart
from tests.logs import START, describe, prepared, shown
from tests.runs import refusal, train_arguments

MINE = """
from hetero_mmoe.model import Expert, register_expert
from hetero_mmoe.training import Optimizer, register_optimizer

@register_expert("wide")
class Wide(Expert):
    units: int = 16
    depth: int = 1

@register_optimizer("slow")
class Slow(Optimizer):
    drag: float = 0.5
"""
CHOSEN = {"train.learning_rate": 0.001, "train.table_l2": 8}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("log"), {"shown": shown(40)})


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def begin(folder, settings, store, has_progress=True):
    start_or_resume(folder, resolve(settings), store, lambda config: fit(store, config), lambda config: CHOSEN)
    if has_progress:
        (folder / "checkpoints").mkdir()
    return open_workdir(folder).config


SAVED = {"model.width": 6, "model.heads": 3, "model.dcn.rank": 2, "train.task_weights.click": 2}


@pytest.mark.parametrize(
    "settings",
    [None, Config(), default_config(), SAVED, resolve(SAVED), {"model.heads": "3"}, {"train.table_l2": "auto"}],
)
def test_any_part_of_the_saved_config_resumes_with_all_of_it(store, tmp_path, settings):
    saved = begin(tmp_path, SAVED, store)
    assert resolve_for_workdir(tmp_path, settings) == saved
    assert saved.train.learning_rate == 0.001


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"model.heads": 2}, "model.heads was 3 and is now 2"),
        ({"model.dcn.rank": 32}, "model.dcn.rank was 2 and is now 32"),
        ({"train.learning_rate": 0.003}, "train.learning_rate was 0.001 and is now 0.003"),
        ({"train.task_weights.order": 1}, "train.task_weights.order was not set"),
        ({"preset": "published"}, "preset was not set and is now published; model.exact_values was 256"),
    ],
)
def test_a_given_key_is_compared_even_at_its_default(store, tmp_path, settings, change):
    begin(tmp_path, SAVED, store)
    for form in (settings, resolve(settings)):
        with pytest.raises(InputError, match=change):
            resolve_for_workdir(tmp_path, form)


def test_a_key_with_no_effect_on_the_model_may_change(store, tmp_path):
    begin(tmp_path, {"train.log_every": 7, "train.checkpoint_every": 9}, store)
    config = resolve_for_workdir(tmp_path, {"train.log_every": 3})
    assert (config.train.log_every, config.train.checkpoint_every) == (3, 9)


def test_a_preset_is_saved_and_does_not_undo_the_users_keys_later(store, tmp_path):
    saved = begin(tmp_path, {"preset": "published", "model.fm": True}, store)
    assert resolve_for_workdir(tmp_path, {"preset": "published"}) == saved
    assert WarmStart(tmp_path).config({"preset": "published"}).model == saved.model
    with pytest.raises(InputError, match="preset was published and is now not set"):
        resolve_for_workdir(tmp_path, {"preset": "none"})
    with pytest.raises(InputError, match="preset was published and is now not set"):
        WarmStart(tmp_path).config({"preset": "none"})


def test_a_warm_start_takes_a_value_that_equals_the_default(store, tmp_path):
    begin(tmp_path, {"train.batch_size": 10, "model.dropout": 0.3}, store)
    settings = default_config()
    settings.train.batch_size = 512
    config = WarmStart(tmp_path).config(settings)
    assert (config.train.batch_size, config.model.dropout) == (512, 0.3)


def test_the_saved_code_is_used_unless_imports_is_given(store, mine, tmp_path):
    settings = {"imports": mine, "model.experts": "wide", "train.optimizer": "slow", "train.slow.drag": 0.1}
    saved = begin(tmp_path / "w", settings, store)
    mine.write_text(f"{MINE}\n# a comment\nclass Other: ...")
    assert resolve_for_workdir(tmp_path / "w", settings) == saved
    mine.write_text(MINE.replace("0.5", "0.6"))
    assert resolve_for_workdir(tmp_path / "w", {"train.slow.drag": 0.1}) == saved
    with pytest.raises(InputError, match="the code of the optimizer slow has changed"):
        resolve_for_workdir(tmp_path / "w", settings)


def test_mended_code_brings_its_defaults_and_keeps_the_users_keys(store, mine, tmp_path):
    begin(tmp_path / "w", {"imports": mine, "model.experts": "wide", "model.wide.depth": 3}, store, has_progress=False)
    mine.write_text(MINE.replace("16", "24"))
    config = begin(tmp_path / "w", resolve_for_workdir(tmp_path / "w", {"imports": mine}), store)
    assert vars(config.model.wide) == {"units": 24, "depth": 3}


def test_a_model_opens_without_the_optimizer_that_a_script_registered(store, mine, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_scopes", [{}])
    exec(MINE, {"__name__": __name__})
    begin(tmp_path / "w", {"train.optimizer": "slow", "train.slow.drag": 0.1}, store)
    monkeypatch.setattr(registry, "_scopes", [{}])
    config = open_workdir(tmp_path / "w").config
    assert config.train.slow.drag == 0.1
    with pytest.raises(InputError, match="Training needs the optimizer 'slow'"):
        build("optimizer", "slow", config.train)
    with pytest.raises(InputError, match="'slow', which is no kind of optimizer"):
        resolve_for_workdir(tmp_path / "w", {})


def test_a_released_run_with_a_checksum_of_the_whole_file_overlooks_a_comment_too(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "released/v5/mine/run", tmp_path / "run")
    source = (folder / "imports/0/stored.py").read_text()
    (tmp_path / "stored.py").write_text(f"# a comment\n{source}")
    settings = {"imports": tmp_path / "stored.py"}
    assert resolve_for_workdir(folder, settings).model == open_workdir(folder).config.model
    (tmp_path / "stored.py").write_text(source.replace("return ", "return 2 * "))
    with pytest.raises(InputError, match="the code of the expert stored has changed"):
        resolve_for_workdir(folder, settings)


def test_with_damaged_data_a_run_asks_for_its_description(store, tmp_path, capsys):
    begin(tmp_path, {}, store)
    next((tmp_path / "data").iterdir()).unlink()
    assert "Name the data" in refusal(["train", f"--workdir={tmp_path}"], capsys)


def test_from_python_a_run_needs_neither_its_config_nor_its_data(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "w")
    expected = json.loads((folder / "metrics.json").read_text())["test"]["click"]["logloss"]
    assert train(default_config(), None, str(folder))["test"]["click"]["logloss"] == pytest.approx(expected)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train({"seed": 1}, None, folder)


@pytest.mark.slow
def test_a_warm_start_resumes_from_its_workdir_alone_while_its_starting_model_is_there(tmp_path, capsys):
    monday = describe(tmp_path / "monday", {"shown": shown(200)})
    tuesday = describe(tmp_path / "tuesday", {"shown": shown(200, time=range(START + 1000, START + 1200))})
    main(train_arguments(monday, tmp_path / "runs/old", **{"train.steps": 4}))
    main(["train", f"--data={tuesday}", f"--workdir={tmp_path}/runs/new", f"--init_from={tmp_path}/runs/old"])
    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    expected = json.loads((moved / "new/metrics.json").read_text())["test"]
    for name in ("checkpoints", "models", "metrics.json"):  # as if it had been killed at once
        files.remove(moved / "new" / name)
    shutil.rmtree(tmp_path / "tuesday")

    (moved / "old").rename(moved / "elsewhere")
    assert "began from another model, which was not found in" in refusal(["train", f"--workdir={moved}/new"], capsys)
    (moved / "elsewhere").rename(moved / "old")
    main(["train", f"--workdir={moved}/new"])
    assert json.loads((moved / "new/metrics.json").read_text())["test"] == expected


def plan(folder, variants, **base):
    experiment = runner.with_saved_defaults(parse({"base": base, "variants": variants, "seeds": 1}, {}), folder)
    return list(runs_of(experiment, folder))


def finish(runs, store):
    for run in runs:
        begin(run.folder, run.config, store)
        run.finish({}, {})


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"model.width": 8}, "model.width"),
        ({"model.dcn.rank": 2}, "model.dcn.rank"),
        ({"train.task_weights.click": 2}, "train.task_weights.click"),
        ({"train.learning_rate": 0.003}, "train.learning_rate"),  # the default, but without it the data chooses
        ({"preset": "published"}, "model.encoder"),
    ],
)
def test_a_variant_that_has_lost_a_key_is_not_taken_for_its_stored_runs(store, tmp_path, changes, key):
    finish(plan(tmp_path, {"a": changes}), store)
    assert runner.check_settings(plan(tmp_path, {"a": changes}), {"a"}) == []
    with pytest.raises(InputError, match=f"{key} was .* remove .*runs/a"):
        runner.check_settings(plan(tmp_path, {"a": {}}), {"a"})


def test_an_experiment_keeps_the_defaults_that_it_began_with(store, tmp_path):
    (run,) = plan(tmp_path, {"a": {}})
    run.finish({}, {})
    record = json.loads(json.dumps(run.record()).replace('"patience": 3', '"patience": 9'))
    files.write_versioned(run.folder / "record.json", {key: record[key] for key in record if key != "checksum"})
    assert plan(tmp_path, {"a": {}})[0].config.train.patience == 9
    with pytest.raises(InputError, match=r"train\.patience was 9 and is now 3"):
        runner.check_settings(plan(tmp_path, {"a": {}, "new": {"model.width": 8}}), {"new"})


def test_only_the_variants_whose_code_has_changed_are_affected(store, mine, tmp_path):
    variants = {"usual": {}, "wide": {"model.experts": "wide"}, "slow": {"train.optimizer": "slow"}}
    finish(plan(tmp_path, variants, imports=mine), store)
    mine.write_text(f"# a comment\n{MINE}\nclass Other: ...")
    assert runner.check_settings(plan(tmp_path, variants, imports=mine), variants) == []
    mine.write_text(MINE.replace("0.5", "0.6"))
    runs = plan(tmp_path, variants, imports=mine)
    assert runner.check_settings(runs, {"usual", "wide"}) == ["slow"]
    with pytest.raises(InputError, match="the code of the optimizer slow has changed"):
        runner.check_settings(runs, variants)
