"""Kills, a full disk and damaged files end in the right result or a clear error. `--kills=N` kills N times in all."""

import json
import random
import shutil
import signal
import subprocess
import time

import jax
import numpy as np
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.cli.main import main
from hetero_mmoe.storage import files
from hetero_mmoe.storage.saved_model import load_best_model, read_arrays
from tests.logs import START, read_csv, write_csv
from tests.next_item.test_next_item import columns, trained_on
from tests.runs import TINY, contents, refusal, run, start, train_arguments
from tests.test_embed import tiny_encoder

READY = "import hetero_mmoe.datasets, hetero_mmoe.{}; print(flush=True)"  # a kill while importing shows nothing
# Python would keep the bytecode that the limit has cut short, and later processes would fail on it.
FULL_DISK = "import resource as r, sys; sys.dont_write_bytecode = True; r.setrlimit(r.RLIMIT_FSIZE, ({0}, {0}))"


def prepare(example, trained, folder):
    """Like those below, it returns the command, a module that is slow to import, and how to read its result."""
    shutil.copytree(example.parent, folder)
    with (folder / "users.csv").open("a") as file:  # so that the cache lacks it
        file.write("\n" * random.Random(str(folder)).randrange(10**4))

    def result():
        store = datasets.load(str(folder / example.name))
        assert [path.name for path in store.path.parent.iterdir()] == ["store"]
        return store.impressions, store.events

    return ["prepare", f"--data={folder / example.name}"], "cli.display", result


def train(example, trained, folder):
    def result():
        return json.loads((folder / "metrics.json").read_text())["test"], read_arrays(folder / "checkpoints/40")

    return train_arguments(example, folder), "training.loop", result


def predict(example, trained, folder):
    arguments = [f"--workdir={trained}", f"--input={example.parent}/impressions.csv", f"--output={folder}/p.csv"]
    return ["predict", *arguments], "serving.predict", lambda: read_csv(folder / "p.csv")


def ablate(example, trained, folder):
    experiment = {"base": TINY, "seeds": 1, "variants": {"a": {}, "b": {"selection": {"k": 2}}}}
    experiment |= {"search": {"train.learning_rate": [0.01, 0.02]}, "trials": 2}
    (file := folder.with_suffix(".py")).write_text(f"def get_config(): return {experiment}")

    def result():
        return [own["runs"][0]["tasks"] for own in json.loads((folder / "results.json").read_text())["variants"]]

    return ["ablate", f"--config={file}", f"--data={example}", f"--workdir={folder}"], "studies.runner", result


def warm_start(example, trained, folder):
    def result():
        return json.loads((folder / "metrics.json").read_text())["test"], load_best_model(folder)

    flags = [f"--data={example}", f"--workdir={folder}", f"--init_from={trained}", "--config.train.epochs=2"]
    return ["train", *flags], "training.loop", result


def recommend(example, trained, folder):
    if not (shop := folder.with_name("shop")).exists():
        rows = [(f"u{i % 500}", START + i, i * i % 97) for i in range(3000)]
        trained_on(shop, {"events": columns(rows)}, {"train.steps": 10})
    arguments = ["recommend", f"--workdir={shop}/run", "--k=20", f"--output={folder}/p.csv"]
    return arguments, "serving.recommender.recommend", lambda: read_csv(folder / "p.csv")


def embed(example, trained, folder):
    if not (model := folder.with_name("encoder")).exists():
        tiny_encoder(model)
        write_csv(model / "menus.csv", {"item": range(20_000), "menu": ["hot soup", "red pizza"] * 10_000})
    flags = [f"--input={model}/menus.csv", "--column=menu", f"--output={folder}/p.csv", f"--model={model}"]
    return ["embed", *flags], "text.embed", lambda: read_csv(folder / "p.csv")


KILLED = [prepare, predict, train, ablate, warm_start, recommend, embed]


def seconds_until_it_ends(arguments, module, kill_after=None):
    """None if it was killed."""
    process = start(arguments, prelude=READY.format(module))
    process.stdout.readline()
    started = time.monotonic()
    try:
        said, _ = process.communicate(timeout=kill_after)
    except subprocess.TimeoutExpired:
        process.kill()
        process.communicate()
        return None
    assert process.returncode == 0, said
    return time.monotonic() - started


@pytest.mark.parametrize("command", [prepare, *(pytest.param(x, marks=pytest.mark.slow) for x in KILLED[1:])])
def test_kills_at_random_moments(command, example, trained, tmp_path, request):
    total = request.config.getoption("kills")
    if not (kills := len(range(KILLED.index(command), total, len(KILLED)))):
        pytest.skip("--kills leaves none for this command, which has a kill at a fixed moment in its own tests")
    arguments, module, result = command(example, trained, tmp_path / "whole")
    seconds, expected = seconds_until_it_ends(arguments, module), result()
    chance, attempt = random.Random(total), 0
    while kills:
        arguments, module, result = command(example, trained, folder := tmp_path / str(attempt := attempt + 1))
        while not (ended := seconds_until_it_ends(arguments, module, chance.uniform(0, seconds) if kills else None)):
            kills -= 1
            for lock in folder.glob("runs/*/[st]*-[0-9]"):  # an ablation's run saves before it follows its parent
                with files.locked(lock, wait=True):
                    pass
            if any((folder / name).exists() for name in ("metrics.json", "p.csv", "results.json")):
                np.testing.assert_equal(result(), expected)
        seconds = min(seconds, max(ended, seconds / 2)) if kills else seconds
        jax.tree.map(np.testing.assert_array_equal, result(), expected)


def test_scratch_folders_of_the_dead_are_removed_and_those_of_the_living_are_not():
    (dead := files.find_cache_root() / "scratch" / "dead").mkdir(parents=True)
    with files.scratch() as first, files.scratch() as second:
        assert (dead.exists(), first.exists(), second.exists()) == (False, True, True)
    assert not first.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_request_to_stop_leaves_no_partial_file(tmp_path, monkeypatch, request, number):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    monkeypatch.setattr(files, "_flush", lambda _: signal.raise_signal(number))
    with pytest.raises(SystemExit, match="130"):
        main(["simulate", f"--output={tmp_path}/log", "--config.simulator.users=10"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("command", "room"), [(prepare, 30_000), pytest.param(train, 50_000, marks=pytest.mark.slow)])
def test_a_full_disk_is_reported_and_the_same_command_then_finishes(command, room, example, trained, tmp_path):
    arguments, _, result = command(example, trained, tmp_path / "w")
    said = run(arguments, status=2, prelude=FULL_DISK.format(room))
    assert "free space" in said
    assert "Traceback" not in said
    main(arguments)
    assert result()
    assert not list(tmp_path.rglob(".partial-*"))


def cut(folder, pattern):
    """Each file is written anew, as the cache has hard links to those of a store."""
    for path in [path for path in folder.glob(pattern) if path.is_file()]:
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content[: len(content) // 2])


@pytest.mark.parametrize("pattern", ["data/*.bin", "data/*.parquet", "data/*.json", "models/**/ocdbt*/d/*", "run.json"])
def test_a_truncated_file_is_named(trained, example, tmp_path, capsys, pattern):
    cut(workdir := shutil.copytree(trained, tmp_path / "w"), pattern)
    before = contents(workdir)
    assert f"{workdir}/" in refusal(predict(example, workdir, tmp_path)[0], capsys)
    assert contents(workdir) == before
    assert not (tmp_path / "p.csv").exists()


def test_train_mends_a_truncated_store(trained, example, tmp_path):
    cut(workdir := shutil.copytree(trained, tmp_path / "w"), "data/*.bin")
    main(train_arguments(example, workdir))
    assert contents(workdir / "data") == contents(trained / "data")


def test_a_second_run_in_a_workdir_is_refused(trained, example, capsys):
    with files.locked(trained, wait=True):
        assert "Another run is using" in refusal(train_arguments(example, trained), capsys)
