"""Our DCN and CIN against deepctr-torch's, with the same weights. `make peers` installs it."""

import importlib.util
import sys
import types

import jax
import numpy as np
import pytest

from hetero_mmoe.model import Cin, Dcn
from tests.batches import random_parameters

FIELDS = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)


@pytest.fixture
def theirs(monkeypatch):
    """Their layers alone: the package's own __init__ asks the network for updates."""
    if (spec := importlib.util.find_spec("deepctr_torch")) is None:
        pytest.skip("needs the `peers` extra")
    package = types.ModuleType("deepctr_torch")
    package.__path__ = spec.submodule_search_locations
    monkeypatch.setitem(sys.modules, "deepctr_torch", package)
    return importlib.import_module("deepctr_torch.layers.interaction")


def compare(ours, variables, layer, weights, inputs):
    import torch

    layer.load_state_dict({name: torch.tensor(np.array(value)) for name, value in weights.items()})
    expected = layer(torch.tensor(inputs)).detach().numpy()
    np.testing.assert_allclose(jax.jit(ours.apply)(variables, FIELDS), expected, rtol=1e-4, atol=1e-5)


def test_dcn(theirs):
    variables = random_parameters(ours := Dcn(layers=3), FIELDS)
    layers = [variables["params"][f"cross_{depth}"] for depth in range(3)]
    weights = {"kernels": [p["kernel"].T for p in layers], "bias": [p["bias"][:, None] for p in layers]}
    compare(ours, variables, theirs.CrossNet(20, 3, "matrix"), weights, FIELDS.reshape(3, 20))


def test_cin(theirs):
    variables, weights = random_parameters(ours := Cin((3, 2)), FIELDS), {}
    for depth, maps in enumerate(ours.maps):
        weights[f"conv1ds.{depth}.weight"] = variables["params"][f"kernel_{depth}"].reshape(maps, -1, 1)
        weights[f"conv1ds.{depth}.bias"] = np.zeros(maps, np.float32)
    compare(ours, variables, theirs.CIN(4, ours.maps, activation="linear", split_half=False), weights, FIELDS)
