"""What a GPU would run, traced and lowered for CUDA on any machine."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from hetero_mmoe import serving
from hetero_mmoe.model import SelfAttention, quadratic
from hetero_mmoe.serving.export.writer import export_function, write_export
from hetero_mmoe.serving.live import build_server
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.storage.workdir import open_workdir
from tests.batches import random_parameters
from tests.serving.shop import NO_PAST


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setattr(quadratic, "_compute_capability", lambda: 8.0)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: float(least) <= 8)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda given: float(given) == 8)


def training_for_cuda(head):
    layer = SelfAttention(heads=1, dtype=jnp.bfloat16)
    inputs = jax.ShapeDtypeStruct((2, 10, head), jnp.float32), jax.ShapeDtypeStruct((2, 10), bool)
    gradient = jax.jit(jax.grad(lambda *given: layer.apply(*given).sum(dtype=jnp.float32)))
    return gradient.trace(random_parameters(layer, *inputs), *inputs).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("head", "is_fused"), [(16, True), (120, True), (128, False)])
def test_training_uses_cudnn_for_the_heads_that_it_takes(ampere, head, is_fused):
    assert ("cudnn" in training_for_cuda(head)) == is_fused


def test_a_gpu_before_ampere_does_without_it(monkeypatch):
    monkeypatch.setattr(quadratic, "_compute_capability", lambda: 7.5)
    assert "cudnn" not in training_for_cuda(16)


def test_self_attention_in_bfloat16_is_served_and_exported(ampere, shop, joint, tmp_path):
    run = open_workdir(joint[0])
    config = dataclasses.replace(run.config, model=dataclasses.replace(run.config.model, dtype="bfloat16"))
    write_export(build_server(dataclasses.replace(run, config=config), load_best_model(joint[0])), tmp_path / "export")
    _, candidates, context = shop.request(0)
    assert len(serving.load(tmp_path / "export").score(candidates, context, **NO_PAST)) == len(candidates)


def test_no_product_behind_a_score_is_rounded(streaming):
    runtime = streaming[1].ranker
    for name in runtime.functions:
        text = export_function(runtime, name).mlir_module()
        products = re.findall(r"stablehlo.dot_general.*", text)
        assert products and all("HIGHEST" in product for product in products)
