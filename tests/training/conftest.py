import pytest

from tests.runs import run, train_arguments


@pytest.fixture(scope="session")
def reference(example, tmp_path_factory):
    """An uninterrupted run on two CPU devices."""
    run(train_arguments(example, workdir := tmp_path_factory.mktemp("reference")))
    return workdir
