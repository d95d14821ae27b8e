import json
import os
import subprocess
import sys

from tests.runs import ROOT

# A container on a host of 64 cores, with a quota of one. Its cgroup's file is the only thing that says so.
IN_A_CONTAINER = """
import builtins, io, json, os
real_open, real_exists = builtins.open, os.path.exists
quota = "/sys/fs/cgroup/cpu.max"
builtins.open = lambda path, *a, **k: io.StringIO("100000 100000") if path == quota else real_open(path, *a, **k)
os.path.exists = lambda path: path == quota or real_exists(path)
os.cpu_count = lambda: 64
os.sched_getaffinity = lambda process: set(range(64))

from hetero_mmoe.cli.main import main
main(["cache"])

import jax, lightgbm, pyarrow, threadpoolctl
from hetero_mmoe import cores
from hetero_mmoe.storage import files
from hetero_mmoe.data.prepare.staging import staging
from hetero_mmoe.devices import runtime
runtime.set_up()
with staging(files.find_cache_root()) as database:
    counts = {"duckdb": database.row("SELECT current_setting('threads')")[0]}
counts |= {"ours": cores.usable_cores(), "arrow": pyarrow.cpu_count(), "jax": jax.device_count()}
counts |= {pool["user_api"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
print(json.dumps(counts))
"""


def test_every_library_keeps_to_a_containers_quota():
    chosen = ("OMP_NUM_THREADS", "PJRT_NPROC", "JAX_NUM_CPU_DEVICES")
    environment = {name: value for name, value in os.environ.items() if name not in chosen}
    command = [sys.executable, "-c", IN_A_CONTAINER]
    printed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True).stdout
    counts = json.loads(printed.splitlines()[-1])
    assert counts == dict.fromkeys(["duckdb", "ours", "arrow", "jax", "blas", "openmp"], 1)
