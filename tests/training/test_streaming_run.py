import signal

import jax
import numpy as np
import pytest

from experiments.earlier_event import write_log
from hetero_mmoe import datasets, metrics
from hetero_mmoe.cli.main import main
from tests.runs import run, train_arguments
from tests.training.outcomes import MID_EPOCH, assert_close, final_state, outcomes, results, two_processes

STREAMING = {"model.encoder": "streaming", "model.window": 4, "model.experts": "mlp", "train.segment_rows": 8}
STREAMING |= {"train.eval_every": 40, "train.checkpoint_every": 10}


@pytest.mark.slow
def test_it_resumes_exactly_and_trains_alike_on_a_sharded_mesh_of_two_processes(example, tmp_path):
    whole, resumed, mesh = (tmp_path / name for name in ("whole", "resumed", "mesh"))
    run(train_arguments(example, whole, **STREAMING))
    run(
        train_arguments(example, resumed, **STREAMING),
        status=-signal.SIGKILL,
        prelude=MID_EPOCH.format(signal=9, step=15),
    )
    assert "Resuming at step 10 " in run(train_arguments(example, resumed, **STREAMING))
    jax.tree.map(np.testing.assert_array_equal, final_state(resumed), final_state(whole))

    sharded = STREAMING | {"train.parallel": "mesh", "train.shard_tables": True}
    for output, status in outcomes(two_processes(train_arguments(example, mesh, **sharded))):
        assert status == 0, output
    assert_close(final_state(mesh), final_state(whole))
    assert abs(results(mesh)["test"]["click"]["logloss"] - results(whole)["test"]["click"]["logloss"]) < 1e-5


@pytest.mark.slow
def test_it_finds_the_one_earlier_event_that_matters(tmp_path):
    data = write_log(tmp_path, "latest", users=1200)
    changes = {"model.width": 16, "train.steps": 500, "train.eval_every": 500, "train.checkpoint_every": 500}
    changes |= {f"model.{key}": 16 for key in ("ffn", "expert_width", "mlp.hidden")} | {"model.tower": 8}
    changes |= {"model.dropout": 0}  # with TINY's few units and dropout, it may never leave chance
    main(train_arguments(data, tmp_path / "w", **STREAMING | changes))
    store = datasets.load(str(data))
    labels, truth, weights = (store.impressions[name][store.rows("test")] for name in ("labels", "truth0", "weight"))
    best, found = metrics.auc(labels[:, 0], truth, weights), results(tmp_path / "w")["test"]["click"]["auc"]
    assert found - 0.5 > 0.8 * (best - 0.5) > 0.15
