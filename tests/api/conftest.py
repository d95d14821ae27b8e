import pytest

import hetero_mmoe
from tests.api.shop import DATA, SMALL


@pytest.fixture(scope="session")
def model():
    return hetero_mmoe.fit(DATA, SMALL)
