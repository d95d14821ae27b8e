"""A small model of a shop, which is quick to compile, and databases for it."""

import json
import shutil

import pytest
import redis

from hetero_mmoe.cli.main import main
from tests.runs import train_arguments
from tests.service.shop import RELEASED, SMALL, describe_shop
from tests.services import in_a_thread, new_database, redis_url


@pytest.fixture(scope="session")
def workdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    main(train_arguments(describe_shop(folder), folder / "run", **SMALL))
    return folder / "run"


@pytest.fixture(scope="session")
def database_file(tmp_path_factory):
    return tmp_path_factory.mktemp("states") / "states.sqlite"


@pytest.fixture(scope="session")
def client(workdir, database_file):
    with in_a_thread(workdir, database_file) as client:
        yield client


@pytest.fixture(params=["sqlite", "redis"])
def states(request, tmp_path):
    """Its files are in the folder `states`."""
    (tmp_path / "states").mkdir()
    with new_database(request.param, tmp_path / "states") as location:
        yield location


@pytest.fixture
def released_shop(request):
    """A test may name another release than that of the first format."""
    return RELEASED.parents[1] / getattr(request, "param", "v5") / "shop"


@pytest.fixture(params=["sqlite", "redis"])
def released_states(request, released_shop, tmp_path):
    if request.param == "sqlite":
        yield str(shutil.copy(released_shop / "states.sqlite", tmp_path))
        return
    with redis_url(tmp_path) as url, redis.Redis.from_url(url) as client:
        for command in json.loads((released_shop / "redis.json").read_text()):
            client.execute_command(*map(bytes.fromhex, command))
        yield url
