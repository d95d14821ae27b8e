"""Our training step, the one that `train` runs, on random ids with full histories."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hetero_mmoe import compiling
from hetero_mmoe.batch import Batch, Examples, Field, Impressions, Targets, Task, Timelines
from hetero_mmoe.benchmarks import workloads as w
from hetero_mmoe.config import resolve
from hetero_mmoe.data import ids
from hetero_mmoe.devices import runtime
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.hashing import scramble
from hetero_mmoe.model import Ranker
from hetero_mmoe.model.fields import FieldModel
from hetero_mmoe.training.objective import build_ranking_trainer

VERSIONS = {"jax": jax.__version__}


def device() -> str:
    return jax.devices()[0].device_kind


def training_steps(workload: w.Workload) -> Callable[[int], None]:
    runtime.set_up()
    fields = [Field(f"f{i}", "id", workload.ids) for i in range(w.FIELDS)]
    if workload.history:
        fields = [Field("item", "id", workload.ids, on_event=True), Field("user", "id", workload.ids)]
    tasks = [Task("click")] if workload.history or workload.preset else [Task("click"), Task("like")]
    model = _size_preset(workload) if workload.preset else _size_own_model(workload)
    config = resolve({"preset": workload.preset, "model": model, "train.batch_size": workload.batch_size})
    ranker = Ranker(tuple(fields), tuple(tasks), config.model)
    trainer = build_ranking_trainer(ranker, config.train, total_steps=10**6, training_rows=10**6)
    placement = Placement(config.train, trainer.model)
    rows = workload.rows_for_a_user
    cutoffs = workload.history + w.EVENTS_BETWEEN_ROWS * np.arange(rows, dtype=np.int32)
    layout = placement.layout(workload.batch_size // rows, int(cutoffs[-1]))
    batches = [_examples(trainer.model, workload, layout, cutoffs, seed) for seed in range(w.DISTINCT_BATCHES)]

    example = jax.tree.map(lambda array: array[0, 0], batches[0].batch)
    state = placement.initialise(trainer.init_state, np.uint32(0), example)
    lowered = placement.lower_step(trainer.step, state, placement.put(batches[:1]))
    step = lowered.compile(compiling.choose_step_options(trainer.total_steps))
    upcoming = itertools.cycle(batches)

    def steps(count: int) -> None:
        nonlocal state
        report = None
        for examples in itertools.islice(upcoming, count):
            previous = report
            state, report = step(state, placement.put([examples]))
            jax.block_until_ready(previous)  # as in `train`, the host is one step ahead
        jax.block_until_ready(state)

    return steps


def _size_own_model(workload: w.Workload) -> dict[str, Any]:
    if workload.experts:
        return {"embedding.buckets": workload.ids, "experts": workload.experts}
    model: dict[str, Any] = {"embedding.buckets": workload.ids, "mlp.hidden": w.HEAD, "dropout": 0, "fm": False}
    if not workload.history:
        return model | {"width": w.FIELD_WIDTH, "experts": ["mlp"] * w.EXPERTS, "tower": w.TOWER, "own_losses": False}
    model |= {"attention": workload.attention, "width": w.WIDTH, "heads": w.HEADS, "blocks": workload.blocks}
    model |= {"ffn": w.FFN, "latents": workload.latents, "experts": "mlp", "tower": (), "encoder": workload.encoder}
    if workload.encoder == "streaming":
        model["window"] = workload.history
    return model


def _size_preset(workload: w.Workload) -> dict[str, Any]:
    sizes = {
        "din": {"width": w.WIDTH, "ffn": w.DIN_UNITS},
        "dcn_v2": {"width": w.FIELD_WIDTH, "dcn.layers": w.CROSS_LAYERS},
        "hstu": {"width": w.WIDTH, "heads": w.HEADS, "blocks": workload.blocks, "window": workload.history},
    }
    return {"mlp.hidden": w.HEAD, "mlp.dropout": 0, "dropout": 0, **sizes[workload.preset]}


def _examples(
    model: FieldModel, workload: w.Workload, layout: tuple[int, ...], cutoffs: np.ndarray, seed: int
) -> Examples:
    """Returns a random batch, in which each timeline of `layout` has a row for each of `cutoffs`."""
    shape = (*layout[:2], layout[2] * len(cutoffs))
    events = (*layout, cutoffs[-1])
    outcomes = (*shape, len(model.tasks))
    random = np.random.default_rng(seed)

    def some_ids(shape: tuple[int, ...]) -> np.ndarray:
        numbers = random.integers(1, workload.ids, size=shape, dtype=np.uint64)
        return ids.halves(numbers if workload.preset else scramble(numbers))  # a preset's ids are a vocabulary's rows

    times = np.sort(random.integers(2**20, size=(*events, 2), dtype=np.int32), axis=-2)
    timelines = Timelines({field.name: some_ids(events) for field in model.fields if field.on_event}, times)
    impressions = Impressions(
        {field.name: some_ids(shape) for field in model.fields},
        time=np.full((*shape, 2), 2**20, np.int32),
        timeline=np.broadcast_to(np.arange(shape[-1], dtype=np.int32) // len(cutoffs), shape),
        cutoff=np.resize(cutoffs, shape),
    )
    labels = random.integers(2, size=outcomes).astype(np.float32)
    targets = Targets(labels, np.ones(outcomes, bool), np.ones(shape, np.float32))
    return Examples(Batch(timelines, impressions), targets, np.zeros(shape, np.uint32))
