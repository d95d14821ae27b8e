"""Runs of two real processes, which meet on this machine's loopback."""

import signal

import pytest

from hetero_mmoe.devices import cluster
from hetero_mmoe.training.journal import read_log
from tests.runs import run, train_arguments
from tests.training.outcomes import MID_EPOCH, assert_close, final_state, outcomes, results, two_processes

MESH = {"train.parallel": "mesh"}
SHARDED = MESH | {"train.shard_tables": True}
SAY_WHAT_IS_HELD = """
from hetero_mmoe.training.checkpoint import Checkpoints
save = Checkpoints.save
def say_and_save(self, state, progress):
    tables = state.tables.arrays.values()
    print("holds", [shard.data.shape for table in tables for shard in table.weights.addressable_shards])
    save(self, state, progress)
Checkpoints.save = say_and_save
"""
A_SLOW_LEADER = "from hetero_mmoe.devices import cluster; cluster._KEEP_ALIVE_SECONDS = 0.01"
NO_LOG_AND_NO_WHOLE_STORE = """
import sys
from hetero_mmoe.storage import checksums
from hetero_mmoe.data.batching.log_counts import LogCounts
LogCounts._split_into_parts = lambda _: sys.exit("counted the whole log")
sys.argv.append("--data=not/on/this/host.yaml")
read = checksums._hash_file
checksums._hash_file = lambda path: sys.exit(f"read all of {path}") if path.suffix == ".bin" else read(path)
"""


def assert_same_run(workdir, trained):
    assert_close(final_state(workdir), final_state(trained))
    curves = [[record["train"]["loss"] for record in read_log(w) if "train" in record] for w in (workdir, trained)]
    assert curves[0] == [pytest.approx(losses, abs=1e-5) for losses in curves[1]]
    assert results(workdir)["test"]["click"] == pytest.approx(results(trained)["test"]["click"], abs=2e-3)


@pytest.mark.slow
def test_two_processes_train_as_one_does_under_pmap_and_only_the_first_reads_all_the_data(trained, example, tmp_path):
    preludes = A_SLOW_LEADER, NO_LOG_AND_NO_WHOLE_STORE
    for output, status in outcomes(two_processes(train_arguments(example, tmp_path, **MESH), preludes)):
        assert status == 0, output
    assert_same_run(tmp_path, trained)
    assert not list(tmp_path.glob(".partial-*"))


@pytest.mark.slow
def test_sigterm_to_the_leader_while_it_prepares_the_data_stops_all(example, tmp_path):
    stop = "import signal; from hetero_mmoe import datasets; datasets.load = lambda *_, **__: signal.raise_signal(15)"
    leader, other = outcomes(two_processes(train_arguments(example, tmp_path, **MESH), (stop, "")))
    assert (leader[1], other[1], "Process 0 has stopped" in other[0]) == (130, 2, True), (leader, other)


@pytest.mark.slow
def test_a_checkpoint_moves_between_pmap_and_meshes_and_survives_a_killed_process(trained, example, tmp_path):
    run(train_arguments(example, tmp_path), status=130, prelude=MID_EPOCH.format(signal=15, step=5))

    preludes = SAY_WHAT_IS_HELD, MID_EPOCH.format(signal=9, step=15)
    survivor, victim = two_processes(train_arguments(example, tmp_path, **SHARDED), preludes)
    ((output, status),) = outcomes([victim])
    assert status == -signal.SIGKILL, output
    output, _ = survivor.communicate(timeout=3 * cluster.SILENCE_SECONDS)
    assert survivor.returncode != 0
    assert "Resuming at step 5 " in output
    assert "holds [(2048, 8)]" in output

    preludes = "", MID_EPOCH.format(signal=15, step=25)  # one is asked to stop, and both save
    for output, status in outcomes(two_processes(train_arguments(example, tmp_path, **SHARDED), preludes)):
        assert (status, "Saved at step 25" in output) == (130, True), output

    run(train_arguments(example, tmp_path, **MESH), status=130, prelude=MID_EPOCH.format(signal=15, step=35))
    assert "Resuming at step 35 " in run(train_arguments(example, tmp_path))
    assert_same_run(tmp_path, trained)


@pytest.mark.slow
def test_all_processes_hear_what_is_wrong_with_the_data(tmp_path):
    for output, status in outcomes(two_processes(train_arguments(tmp_path / "none.yaml", tmp_path / "w", **MESH))):
        assert (status, "neither a description file" in output) == (2, True), output


def test_processes_with_different_settings_are_refused(example, tmp_path):
    other_seed = "import sys; sys.argv.append('--config.seed=1')"
    for output, status in outcomes(two_processes(train_arguments(example, tmp_path, **MESH), ("", other_seed))):
        assert (status, "Every process needs the same config" in output) == (2, True), output
