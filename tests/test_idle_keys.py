"""Keys that can have no effect, and variants that are one model."""

import jax
import numpy as np
import pytest

from hetero_mmoe import config_file
from hetero_mmoe.config import as_dict, flatten, resolve
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.data.idle_keys import find_idle_keys
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import Ranker
from hetero_mmoe.storage.workdir import start_or_resume
from hetero_mmoe.studies.distinct import check_variants
from hetero_mmoe.studies.experiment import parse
from hetero_mmoe.training.loop import train
from hetero_mmoe.training.set_up import check_keys
from hetero_mmoe.warm_start.start import WarmStart
from tests.logs import describe, prepared, shown
from tests.next_item.test_next_item import NEXT
from tests.runs import ROOT, refusal


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    files = {"shown": shown(40), "events": shown(40)}
    kinds = {"plain": {}, "history": {"history": {"events": "events.csv"}}, "next": NEXT}
    kinds["leaky"] = {"features": {"item": "id", "size": "number", "paid": "id"}}
    kinds["noisy"] = {"features": {"item": "id", "size": "number", "same": "id"}}
    clicks = np.random.default_rng(0).integers(2, size=400)
    sizes = (clicks + np.random.default_rng(1).normal(size=400)).round()
    wide = shown(
        400, user=np.arange(400) // 4, click=clicks, item=np.arange(400) % 5, size=sizes, paid=clicks, same=[1] * 400
    )
    logs = {name: {"shown": wide} if name in ("leaky", "noisy") else files for name in kinds}
    return {name: prepared(folder / name, logs[name], **keys) for name, keys in kinds.items()}


@pytest.mark.parametrize(
    ("log", "needed", "idle", "reason"),
    [
        ("plain", {}, {"model.attention": "mha"}, "no `history`"),
        ("plain", {}, {"model.encoder": "joint", "data.history_length": 8}, "no `history`"),
        ("plain", {"model.experts": "mlp"}, {"model.dcn.rank": 4, "model.dcn.layers": 1}, "has no dcn"),
        ("plain", {"model.experts": "mlp"}, {"train.decorrelation": 1}, "only one expert"),
        ("plain", {"model.experts": "mlp"}, {"model.own_losses": True}, "only one expert"),
        ("plain", {"model.mixture": "ple"}, {"model.own_losses": True}, "predict_by_expert"),
        ("plain", {"model.tables": "task"}, {"model.own_losses": True}, "model.tables is task"),
        ("next", {}, {"model.own_losses": True, "train.temperature_scaling": True}, "for rankers"),
        ("plain", {}, {"model.ple.levels": 1}, "model.mixture=ple"),
        ("plain", {}, {"train.muon.momentum": 0.5}, "train.optimizer=muon"),
        ("plain", {"preset": "published"}, {"model.null_slot": True}, "no `history`"),
        ("plain", {}, {"train.loss": "esmm"}, "`given`"),
        ("plain", {}, {"train.warm_rate": 1}, "no warm start"),
        ("plain", {}, {"data.select.method": "MID"}, "data.select.k"),
        ("history", {"model.encoder": "din"}, {"model.blocks": 2}, "no attention"),
        ("history", {"model.encoder": "none"}, {"data.history_length": 8}, "none"),
        ("history", {"model.attention": "mha"}, {"model.latents": 2}, "mla"),
        ("history", {"model.encoder": "joint"}, {"model.window": 8}, "streaming"),
        ("history", {}, {"train.negatives": 8}, "next_item"),
        ("next", {"model.window": 8}, {"model.mixture": "ple", "model.experts": "mlp"}, "for rankers"),
        ("next", {"model.attention": "mha"}, {"model.latents": 2}, "no latents"),
    ],
)
def test_such_a_key_is_refused_and_leaving_it_out_works(stores, tmp_path, log, needed, idle, reason):
    with pytest.raises(InputError, match=f"can have no effect, since .*{reason}") as refused:
        train(resolve(needed | idle), stores[log], tmp_path / "run")
    assert all(key in str(refused.value) for key in idle) and not (tmp_path / "run").exists()
    check_keys(resolve(needed), stores[log], tmp_path / "run", None)


@pytest.mark.parametrize(
    "settings", [{"model.encoder": "din"}, {"model.blocks": 0, "model.experts": "cin"}, {"model.attention": "mha"}]
)
def test_the_keys_that_are_called_idle_do_not_change_the_program(stores, settings):
    config = resolve(settings)
    values = flatten(as_dict(config))
    idle = find_idle_keys(config, stores["history"].description)
    doubled = {key: 2 * values[key] for key in idle if isinstance(values[key], int) and values[key] > 1}
    assert len(doubled) >= 5
    assert program(stores["history"], resolve(settings | doubled)) == program(stores["history"], config)


@pytest.mark.parametrize(
    "twins",
    [({"model.encoder": "none"}, {"data.history_length": 0}), ({"data.history_length": 40}, {})],
)
def test_the_variants_that_are_called_one_model_have_one_program(stores, twins):
    assert len({program(stores["history"], resolve(settings)) for settings in twins}) == 1


def program(store, config):
    fitted = fit(store, config)
    model = Ranker(fitted.fields, store.description.tasks, config.model)
    batch = Batcher(store, fitted, config).gather_batch(np.arange(2))
    return str(jax.make_jaxpr(model.apply)(jax.eval_shape(model.init, jax.random.key(0), batch), batch))


def test_flags_count_even_at_their_default_and_an_absent_part_may_be_switched_off(stores, tmp_path, capsys):
    arguments = ["train", f"--data={describe(tmp_path, {'shown': shown()})}", f"--workdir={tmp_path}/run"]
    assert "model.attention can have no effect" in refusal([*arguments, "--config.model.attention=mla"], capsys)
    assert "not the simulator" in refusal([*arguments, "--config.simulator.users=50"], capsys)
    published = resolve(flatten(config_file.read(f"{ROOT}/experiments/published.py")) | {"model.encoder": "none"})
    check_keys(published, stores["plain"], tmp_path / "run", None)


def test_a_runs_own_config_json_is_a_config_for_another(stores, tmp_path):
    check_keys(resolve(as_dict(resolve({"train.steps": 5}))), stores["plain"], tmp_path, None)
    with pytest.raises(InputError, match=r"^model.blocks can have no effect"):
        check_keys(resolve(as_dict(resolve({"model.blocks": 2}))), stores["plain"], tmp_path, None)


def test_a_stored_run_resumes_and_a_warm_start_inherits(stores, tmp_path):
    config = resolve({"model.attention": "mha"})
    start_or_resume(tmp_path, config, stores["plain"], lambda own: fit(stores["plain"], own))
    check_keys(config, stores["plain"], tmp_path, None)
    start = WarmStart(tmp_path)
    check_keys(start.config({"model.attention": "mha", "train.warm_rate": 1}), stores["plain"], tmp_path / "w", start)
    with pytest.raises(InputError, match=r"^train.negatives can have no effect"):
        check_keys(start.config({"train.negatives": 9}), stores["plain"], tmp_path / "w", start)


@pytest.mark.parametrize(
    ("log", "written", "message"),
    [
        ("plain", {"variants": {"a": {}, "b": {"model.attention": "mha"}}}, "Variant 'b': model.attention can have no"),
        ("plain", {"variants": {"a": {}, "b": {"model.encoder": "none"}}}, "'a' and 'b' are the same model"),
        ("plain", {"variants": {"a": {}, "b": {"model.mixture": "one_gate"}}}, "same model"),
        ("plain", {"variants": {"a": {}, "b": {"model.fm": False, "train.table_l2": 3}}}, "same model"),
        ("plain", {"variants": {"a": {"lightgbm": {}}, "b": {"lightgbm": {}, "model.width": 8}}}, "same model"),
        ("history", {"variants": {"a": {}, "b": {"preset": "published"}}}, None),
        ("plain", {"variants": {"a": {"model.experts": "mlp"}}, "search": {"model.dcn.rank": [1, 2]}}, "has no dcn"),
        ("plain", {"variants": {"a": {}}, "base": {"model.blocks": 2}}, "In every variant, model.blocks"),
        ("plain", {"variants": {"a": {}}, "search": {"model.blocks": [1, 2]}}, "`search` has model.blocks"),
        ("history", {"variants": {"a": {}, "b": {"model.next_item_score": False}}}, "same model"),
        ("leaky", {"variants": {"a": {}, "b": {"data.exclude": "paid"}}}, "same model"),
        ("leaky", {"variants": {"a": {}, "b": {"data.select.k": 50}}}, "same model"),
        ("leaky", {"variants": {"a": {}, "b": {"data.select.k": 1}}}, None),
        ("noisy", {"variants": {"a": {}, "b": {"data.select.k": 50}}}, None),  # it drops the constant
        ("history", {"variants": {"a": {"model.encoder": "none"}, "b": {"data.history_length": 0}}}, "same model"),
        ("history", {"variants": {"a": {"data.history_length": 39}, "b": {"data.history_length": 99}}}, "same model"),
        ("history", {"variants": {"a": {"data.history_length": 38}, "b": {"data.history_length": 99}}}, None),
        ("next", {"variants": {"a": {}, "b": {"model.encoder": "streaming", "model.width": 64}}}, "same model"),
        ("history", {"variants": {"a": {}, "b": {"model.encoder": "none"}}, "base": {"model.blocks": 2}}, None),
        ("plain", {"variants": {"a": {}, "b": {}}, "search": {"model.width": [8, 16]}, "untuned": ["a"]}, None),
    ],
)
def test_variants_must_differ_unless_they_have_begun(stores, log, written, message):
    experiment = parse(written, {})
    check_variants(experiment, stores[log], set(experiment.variants) if message else set())
    if message:
        with pytest.raises(InputError, match=message):
            check_variants(experiment, stores[log], set())
