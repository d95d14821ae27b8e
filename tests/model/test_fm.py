import itertools

import jax
import numpy as np

from hetero_mmoe.model.fm import INITIAL_WEIGHT, FactorisationMachine
from tests.batches import random_parameters


def test_it_follows_its_formula():
    fields, module = np.random.default_rng(0).normal(size=(5, 4, 3)).astype(np.float32), FactorisationMachine(tasks=2)
    variables = random_parameters(module, fields)
    products = sum(fields[:, i] * fields[:, j] for i, j in itertools.combinations(range(4), 2))
    expected = products @ (INITIAL_WEIGHT + variables["params"]["kernel"]) / 6**0.5
    np.testing.assert_allclose(jax.jit(module.apply)(variables, fields), expected, atol=1e-5)
