import contextlib
import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from hetero_mmoe.config import flatten
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import Ranker
from hetero_mmoe.studies import default_experiment, runner
from hetero_mmoe.studies.experiment import parse
from hetero_mmoe.studies.learners.ranker import count_parameters
from hetero_mmoe.studies.runs import runs_of
from tests.runs import ROOT
from tests.studies.shipped import SHIPPED, shipped

TWO = {"variants": {"a": {}, "b": {"model.width": 8}}}


def test_a_grid_multiplies_the_variants_and_a_delta_beats_a_flag_which_beats_the_base(tmp_path):
    written = default_experiment()
    written.base.model.update(width=16, heads=4)
    written.variants = {"z": {}, "a": {"model": {"width": 8}}}
    written.grid, written.seeds, written.primary_seeds = {"model.latents": [2, 3]}, 1, 2
    written.primary = [("a, latents=3", "z, latents=2", "click")]
    experiment = parse(written, {"model.width": "64", "seed": "5"})
    assert experiment.reference == "z, latents=2"
    models = [variant.config.model for variant in experiment.variants.values()]
    assert [(m.width, m.latents, m.heads) for m in models] == [(64, 2, 4), (64, 3, 4), (8, 2, 4), (8, 3, 4)]
    last = list(runs_of(experiment, tmp_path))[3:]
    assert [(run.variant.folder, run.config.seed) for run in last] == [
        ("a-latents=3", 5),
        ("z-latents=2", 6),
        ("a-latents=3", 6),
    ]
    assert default_experiment().variants == {}


def test_long_names_are_cut_and_only_those_that_are_then_alike_get_a_hash():
    variants = {"x" * 70: {}, "y" * 70: {}}
    alone = parse({"variants": variants}, {}).variants.values()
    assert [variant.folder for variant in alone] == ["x" * 60, "y" * 60]
    crossed = parse({"variants": variants, "grid": {"model.latents": [2, 3]}}, {}).variants.values()
    assert len({variant.folder for variant in crossed}) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"refrence": "a"}, "Did you mean 'reference'"),
        ({"reference": "c"}, "`reference` cannot be 'c'"),
        ({"variants": {}}, "needs a variant"),
        ({"variants": ["a", "b"]}, "`variants` must be a mapping"),
        ({"variants": {"a": {}, "b": {"model.widht": 8}}}, "Variant 'b': .*Did you mean 'model.width'"),
        ({"variants": {"a": {}, "b": {"simulator.users": 50}}}, "share their seeds and rows"),
        ({"variants": {"a b": {}, "A/B": {}}}, "share a folder"),
        ({"variants": {"a": {}, "..": {}}}, "needs a letter"),
        ({"primary": [("a", "b", "click")] * 4}, "up to 3"),
        ({"primary": ("a", "b", "click")}, "An item is"),
        ({"grid": {"model.width": [8, 16]}}, "sets model.width, and so does `grid`"),
        ({"grid": {"lightgbm.num_leaves": [7]}}, "is no lightgbm variant"),
        ({"variants": {"a": {}, "b": {"lightgbm": True}}}, "must be a dict"),
        ({"against": {"a": "c"}}, "in `against`"),
        ({"seeds": 0}, "`seeds` must be at least 1"),
        ({"published": {"a": {"click": {"AUC": 0.5}}}}, "`published.a.click.AUC` cannot be 'AUC'"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        parse(TWO | keys, {})


@pytest.mark.parametrize("location", SHIPPED)
def test_every_shipped_experiment_builds_with_enough_seeds(location):
    experiment = shipped(*location.split(":"))
    assert min(len(variant.seeds) for variant in experiment.variants.values()) >= 3
    primary_seeds = 3 if location.startswith("design:") else 5  # as docs/results.md says of each
    assert all(
        len(experiment.variants[name].seeds) == primary_seeds for pair in experiment.primary for name in pair[:2]
    )


@pytest.mark.parametrize(
    "name", ["attention", "control", "experts", "hashing", "headline", "leaderboard", "mrmr", "size", "tuning"]
)
def test_every_quick_size_fits_its_own_data(name, tmp_path):
    experiment = shipped(name, "quick")
    store = runner.load_data(experiment, ROOT / "experiments", None)
    runner.check(experiment, list(runs_of(experiment, tmp_path)), store)
    assert len(store) < 30_000


def test_the_experts_experiment_compares_models_of_one_size():
    experiment, counts = shipped("experts", "quick"), []
    store = runner.load_data(experiment, ROOT, None)
    for variant in experiment.variants.values():
        fitted = fit(store, variant.config)
        batch = Batcher(store, fitted, variant.config).gather_batch(np.arange(2))
        model = Ranker(fitted.fields, store.description.tasks, variant.config.model)
        shapes = jax.eval_shape(model.init, jax.random.key(0), batch)["params"]
        counts.append(count_parameters(flatten_dict(shapes, sep="/"))["parameters"])
    assert max(counts) < 1.1 * min(counts)


def test_an_experiment_of_the_first_release_goes_on_with_its_defaults(tmp_path):
    experiment = parse(TWO, {})
    released = json.loads((ROOT / "experiments/results/mrmr_bank/results.json").read_text())
    first, second, *_ = runs_of(experiment, tmp_path)
    for run in (first, second):
        with (
            pytest.raises(InputError, match="was False and is now True") if run is second else contextlib.nullcontext()
        ):
            runner.check_settings(
                list(runs_of(runner.with_saved_defaults(experiment, tmp_path), tmp_path)), experiment.variants
            )
        config = flatten(released["variants"][0]["config"]) | run.variant.changes
        run.folder.mkdir(parents=True)
        record = {"format_version": 1, "config": config, "learner": "ranker", "options": {}}
        (run.folder / "record.json").write_text(json.dumps(record))
    runs = list(runs_of(runner.with_saved_defaults(experiment, tmp_path), tmp_path))
    runner.check_settings(runs, experiment.variants)
    assert (runs[-1].config.model.aggregates, runs[-1].config.model.dropout, runs[-1].seed) == (False, 0.2, 2)
