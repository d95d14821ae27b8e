import contextlib
import gc
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by workers and by the commands that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # some tests need two devices; `make test-gpu` leaves those out
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # the models are tiny, and compiling is what takes time
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA stops at a flag that it does not know
    _SOONER = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_SOONER}".strip()
gc.set_threshold(100_000, 50, 100)  # tracing makes many objects, and few of them are garbage


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="how many commands test_faults.py kills at random moments")
    parser.addoption("--public_data", type=Path, default="data", help="the folder with the public datasets' folders")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        scratch = tempfile.mkdtemp(prefix="hetero-mmoe-tests-")
        config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
        os.environ["HETERO_MMOE_CACHE"] = f"{scratch}/cache"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/compiled"
        os.environ["PYTHONPYCACHEPREFIX"] = (
            f"{scratch}/bytecode"  # or each process that a test starts compiles JAX's source
        )
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["TFDS_DATA_DIR"] = f"{scratch}/tfds"


@pytest.fixture(autouse=True)
def exact_references(request):
    """Layers and steps are compared with references, which a GPU would round. All else runs as the product does."""
    import jax

    is_compared = request.path.parent.name == "model" or request.path.name == "test_step.py"
    with jax.default_matmul_precision("highest") if is_compared else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def public_data(request):
    if not (folder := request.config.getoption("public_data").absolute()).is_dir():
        pytest.skip("`make test DATA=FOLDER` says where the public datasets are")
    return folder


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """The description of a small simulated log, as CSV files. Tests must not change them."""
    from hetero_mmoe.config import SimulatorConfig
    from hetero_mmoe.datasets import simulated

    return simulated.write(SimulatorConfig(users=150, stores=400, days=20), tmp_path_factory.mktemp("log"), "csv")


@pytest.fixture(scope="session")
def trained(example, tmp_path_factory):
    """A finished workdir of `example`. Tests copy it before they change it."""
    from hetero_mmoe.cli.main import main
    from tests.runs import train_arguments

    workdir = tmp_path_factory.mktemp("trained")
    main(train_arguments(example, workdir))
    return workdir
