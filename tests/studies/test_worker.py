import json
import signal
import threading
from types import SimpleNamespace

import pytest

from hetero_mmoe import datasets
from hetero_mmoe.cli.main import main
from hetero_mmoe.studies import pool, worker

EXPERIMENT = """
import multiprocessing, os
if multiprocessing.parent_process():
    print("process", os.getpid())
def get_config():
    variants = {"trees": {"lightgbm": {"num_iterations": 2}}}
    return {"base": {"simulator": {"users": 60, "days": 10}}, "variants": variants, "seeds": 2}
"""


@pytest.mark.parametrize(("seconds", "processes"), [(300, 1), pytest.param(0, 2, marks=pytest.mark.slow)])
def test_runs_share_a_process_for_a_while_and_each_has_its_own_log(tmp_path, monkeypatch, seconds, processes):
    monkeypatch.setattr(worker, "_PROCESS_SECONDS", seconds)
    (tmp_path / "e.py").write_text(EXPERIMENT)
    main(["ablate", f"--config={tmp_path}/e.py", f"--workdir={tmp_path}/w"])
    (variant,) = json.loads((tmp_path / "w/results.json").read_text())["variants"]
    logs = [path.read_text() for path in tmp_path.glob("w/runs/trees/*/output.log")]
    assert [log.count("process ") for log in logs] == [1] * len(variant["runs"]) == [1, 1]
    assert len({log.split("process ")[1].split()[0] for log in logs}) == processes


def test_workers_share_out_the_runs_and_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    (tmp_path / "e.py").write_text(EXPERIMENT)
    main(["ablate", f"--config={tmp_path}/e.py", f"--workdir={tmp_path}/w", "--workers=2"])
    (variant,) = json.loads((tmp_path / "w/results.json").read_text())["variants"]
    assert [run["machine"]["cores"] for run in variant["runs"]] == [1, 1]
    logs = [path.read_text() for path in tmp_path.glob("w/runs/trees/*/output.log")]
    assert len({log.split("process ")[1].split()[0] for log in logs}) == 2


def test_an_interrupted_pool_stops_its_workers_and_begins_nothing_more():
    workers = pool.WorkerPool(store=None, location="", size=2)
    begun = []
    both_have_begun = threading.Barrier(2)

    def work(item, _):
        begun.append(item)
        both_have_begun.wait(60)
        if item == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert workers._stop.wait(60)

    with pytest.raises(KeyboardInterrupt, match="The same command resumes"):
        workers.share_out(work, range(9))
    assert sorted(begun) == [0, 1]


def test_runs_take_turns_unless_the_log_is_small_and_the_devices_are_ours_to_choose(example, monkeypatch):
    store = datasets.load(str(example))
    monkeypatch.setattr(pool, "usable_cores", lambda: 3)
    monkeypatch.setattr(pool, "_BYTES_OF_A_WORKER", 1)
    monkeypatch.setattr(pool.importlib.util, "find_spec", lambda _: None)

    def choose(runs, searches=0, stored_cores=()):
        records = [{"machine": {"cores": cores}} for cores in stored_cores]
        finished = [SimpleNamespace(status="finished", record=record.copy) for record in records]
        return pool.choose_worker_count(store, [SimpleNamespace(status="to do")] * runs + finished, searches)

    assert choose(12) == 1
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    assert [choose(runs) for runs in (1, 3, 4, 12)] == [1, 1, 2, 3]
    assert choose(12, searches=2) == 2
    assert [choose(12, stored_cores=[cores]) for cores in (1, 3, 8)] == [3, 1, 1]
    monkeypatch.setattr(pool, "_MOST_ROWS_AND_EVENTS", len(store))
    assert choose(12) == 1
