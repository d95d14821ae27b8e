import json
import shutil
import signal

import jax
import numpy as np
import pytest

from experiments.earlier_event import write_log
from hetero_mmoe import datasets, metrics
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import fill_defaults, resolve
from hetero_mmoe.data.chosen_settings import choose_ranker_settings
from hetero_mmoe.serving.predict import predict
from hetero_mmoe.storage.saved_model import read_arrays
from hetero_mmoe.training import row_adagrad
from hetero_mmoe.training.checkpoint import Checkpoints
from hetero_mmoe.training.feed import Feed
from hetero_mmoe.training.journal import read_log
from tests.logs import describe, read_csv, shown
from tests.runs import TINY, contents, refusal, run, train_arguments
from tests.training.outcomes import MID_EPOCH, assert_close, final_state, results

MID_SAVE = """
import os
from hetero_mmoe.training import checkpoint
write = checkpoint.write_arrays
def write_then_die(folder, arrays):
    write(folder, arrays)
    if folder.parent.name == "checkpoints" and folder.name.endswith("-30"):
        os.kill(os.getpid(), 9)
checkpoint.write_arrays = write_then_die
"""


def without_timing(workdir):
    return [record | {"train": record.get("train", {}) | {"rows_per_s": 0}} for record in read_log(workdir)]


def test_a_run_leaves_metrics_logs_and_its_config(trained, example):
    found, splits = results(trained), datasets.load(str(example)).manifest["summary"]["splits"]
    for split in ("valid", "test"):
        for task in ("click", "order"):
            assert set(metrics.TITLES) - {"rmse", "mae", "hr@10", "coverage@10"} <= set(found[split][task])
            assert found[split][task]["rows"] == splits[split]["tasks"][task]["rows"]
    assert found["train"]["steps"] == 40
    assert found["train"]["rows_per_s"] > 0
    assert json.loads((trained / "config.json").read_text())["model"]["width"] == 8
    epoch = -(-splits["train"]["rows"] // TINY["train.batch_size"])
    validated = [record["step"] for record in read_log(trained) if "valid" in record]
    assert validated == sorted({10, 20, 30, 40, *range(epoch, 40, epoch)})
    assert b"valid/click.auc" in b"".join(contents(trained / "tensorboard").values())


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.slow
def test_the_result_is_the_same_on_any_number_of_devices(trained, example, tmp_path, devices):
    output = run(train_arguments(example, tmp_path, **{"train.micro_batch_tokens": 160}), devices=devices)
    assert f"on {devices} cpu" in output
    assert_close(final_state(tmp_path), final_state(trained))
    assert results(tmp_path)["test"]["click"] == pytest.approx(results(trained)["test"]["click"], abs=2e-3)


@pytest.mark.slow
def test_a_run_killed_mid_epoch_and_then_mid_save_ends_exactly_as_an_uninterrupted_one(trained, example, tmp_path):
    arguments = train_arguments(example, tmp_path)
    run(arguments, status=-signal.SIGKILL, prelude=MID_EPOCH.format(signal=9, step=15))
    assert "Resuming at step 10 " in run(arguments, status=-signal.SIGKILL, prelude=MID_SAVE)
    assert "Resuming at step 25 " in run(arguments)
    jax.tree.map(np.testing.assert_array_equal, final_state(tmp_path), final_state(trained))
    assert results(tmp_path)["test"] == results(trained)["test"]
    assert without_timing(tmp_path) == without_timing(trained)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["40"]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 4])
def test_a_terminated_run_saves_and_resumes_on_any_number_of_devices(trained, example, tmp_path, devices):
    arguments = train_arguments(example, tmp_path, **{"train.checkpoint_every": 1000})
    assert "Saved at step 15" in run(arguments, status=130, prelude=MID_EPOCH.format(signal=15, step=15))
    smaller = ["--config.train.micro_batch_tokens=160"] * (devices == 4)
    assert "Resuming at step 15 " in run([*arguments, *smaller], devices=devices)
    assert_close(final_state(tmp_path), final_state(trained))


def test_a_long_epoch_lowers_the_rate_unless_it_is_set(tmp_path):
    store = datasets.load(str(describe(tmp_path, {"shown": shown(6000)})))  # 4,800 training rows

    def rate(**train):
        config = resolve({"train": train})
        return fill_defaults(config, choose_ranker_settings(store, config)).train.learning_rate

    assert [rate(batch_size=size) for size in (512, 4, 2, 1)] == [0.003, 0.003, 0.0015, 0.001]
    assert rate(batch_size=1, learning_rate=0.003) == 0.003


def test_tables_restart_with_each_epoch(trained, example):
    epoch = -(-datasets.load(str(example)).rows("train").stop // TINY["train.batch_size"])
    assert epoch < 40
    assert final_state(trained)["tables/field_0/ids/table/stamps"].min() == 39 // epoch * epoch * row_adagrad.TICKS
    assert final_state(trained)["tables/field_0/ids/table/weights"].any()


def test_a_finished_run_is_not_trained_again(trained, example, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "moved")
    main(train_arguments(example, workdir))
    assert contents(workdir / "checkpoints") == contents(trained / "checkpoints")
    assert results(workdir) == results(trained)


def test_another_config_or_changed_data_is_refused_and_nothing_is_overwritten(trained, example, tmp_path, capsys):
    before = contents(trained)
    assert "model.width was 8 and is now 16" in refusal(
        train_arguments(example, trained, **{"model.width": 16}), capsys
    )
    copy = shutil.copytree(example.parent, tmp_path / "log")
    (copy / "users.csv").write_text((copy / "users.csv").read_text().replace("member", "gold", 1))
    assert "content of `tables.1` has changed" in refusal(train_arguments(copy / example.name, trained), capsys)
    assert contents(trained) == before


def test_a_folder_with_someone_elses_results_is_refused(example, tmp_path, capsys):
    (tmp_path / "metrics.json").write_text("mine")
    assert "metrics.json is not one of the files" in refusal(train_arguments(example, tmp_path), capsys)
    assert (tmp_path / "metrics.json").read_text() == "mine"


def test_a_loss_that_turns_non_finite_stops_the_run_and_keeps_the_checkpoint(example, tmp_path, capsys, monkeypatch):
    load = Feed.load

    def poisoned(self, step):
        (group,) = load(self, step)
        weight = group.targets.weight * np.float32("nan" if step == 12 else 1)
        return [group._replace(targets=group.targets._replace(weight=weight))]

    monkeypatch.setattr(Feed, "load", poisoned)
    message = refusal(train_arguments(example, tmp_path), capsys)
    assert "not finite at step 13. The checkpoint of step 10 is kept" in message
    assert all(np.isfinite(array).all() for array in read_arrays(tmp_path / "checkpoints" / "10").values())
    assert not (tmp_path / "metrics.json").exists()


def test_early_stopping_keeps_the_best_model(tmp_path):
    # Only 101 training rows. Their pattern is reversed afterwards.
    items = [i % 2 for i in range(127)]
    data = describe(
        tmp_path,
        {"shown": shown(127, item=items, click=[x ^ (i > 100) for i, x in enumerate(items)])},
        split={"valid": 13 / 127, "test": 13 / 127},
    )
    changes = {"train.batch_size": 50, "train.steps": 500, "train.patience": 2, "model.experts": "mlp"}
    main(train_arguments(data, tmp_path / "w", **changes))
    first = next(record["valid"] for record in read_log(tmp_path / "w") if "valid" in record)
    found, progress = results(tmp_path / "w"), Checkpoints(tmp_path / "w").read_progress()
    assert (found["train"]["steps"], found["train"]["best_step"], progress.rows) == (30, 10, 10 * 101)
    assert found["valid"] == first


@pytest.mark.slow
def test_a_task_of_weight_zero_is_said_to_be_untrained(example, tmp_path, capsys):
    changes = {"train.task_weights.order": 0, "train.steps": 1, "model.experts": "mlp", "model.encoder": "none"}
    main(train_arguments(example, tmp_path, **changes))
    printed = "".join(capsys.readouterr())
    assert "click AUC" in printed
    assert "order AUC" not in printed
    assert "Task 'order' has weight 0 and was not trained" in printed


def test_a_step_of_one_row_on_two_devices_counts_it_once(tmp_path):
    data = describe(tmp_path, {"shown": shown(5)}, split={"valid": 0.2, "test": 0.2})
    changes = {"train.batch_size": 2, "train.epochs": 1, "train.log_every": 1, "train.learning_rate": 0}
    main(train_arguments(data, tmp_path / "w", **changes, **{"model.experts": "mlp", "model.dropout": 0}))
    two, one = (record["train"]["loss"]["click"] for record in read_log(tmp_path / "w") if "train" in record)
    predict(tmp_path / "w", str(tmp_path / "shown.csv"), tmp_path / "scores.csv")
    scores = np.array(read_csv(tmp_path / "scores.csv")["p_click"], float)
    expected = -np.log([1 - scores[0], scores[1], 1 - scores[2]]).sum()
    assert 2 * two + one == pytest.approx(expected, rel=1e-3)  # a GPU trains in TF32, and scores in float32


@pytest.mark.parametrize("rule", ["latest", "none"])
@pytest.mark.slow
def test_the_model_finds_the_one_earlier_event_that_matters_and_invents_none(tmp_path, rule):
    data = write_log(tmp_path, rule, users=1200)
    changes = {"model.width": 16, "train.steps": 500, "train.eval_every": 250, "train.checkpoint_every": 500}
    main(train_arguments(data, tmp_path / "w", **changes))
    store = datasets.load(str(data))
    labels, truth, weights = (store.impressions[name][store.rows("test")] for name in ("labels", "truth0", "weight"))
    best, found = metrics.auc(labels[:, 0], truth, weights), results(tmp_path / "w")["test"]["click"]["auc"]
    assert abs(found - 0.5) < 0.045 if rule == "none" else found - 0.5 > 0.8 * (best - 0.5) > 0.15
