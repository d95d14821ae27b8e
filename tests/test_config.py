import copy
import dataclasses
import pickle
from typing import Annotated, Literal

import pytest

from hetero_mmoe import registry
from hetero_mmoe.config import Config, ModelConfig, Range, as_dict, default_config, fill_defaults, resolve
from hetero_mmoe.config.presets import PRESETS
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import Expert, HeteroMMoE
from hetero_mmoe.studies.experiment import parse
from tests.runs import run


def test_the_default_configdict_resolves_to_the_defaults():
    assert resolve(default_config()) == Config()


def test_the_text_of_flags_is_converted():
    config = resolve(
        {"train.steps": "1e3", "model.experts": "mlp,cin", "model.null_slot": "False", "model.tower": "()"}
    )
    assert config.train.steps == 1000
    assert (config.model.experts, config.model.null_slot, config.model.tower) == (("mlp", "cin"), False, ())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.atention": "mla"}, "Did you mean 'model.attention'"),
        ({"train.lr": 1}, "Did you mean 'train.learning_rate'"),
        ({"batch_size": 3}, "Did you mean 'train.batch_size'"),
        ({"model.attention": "mhaa"}, "Did you mean 'mha'"),
        ({"train.batch_size": 0}, "at least 1"),
        ({"train.steps": 1.5}, "whole number"),
        ({"train.learning_rate": "nan"}, "finite"),
        ({"model.heads": 5}, "multiple of model.heads"),
        ({"model.experts": ""}, "at least one"),
        ({"train.task_weights.order": -1}, "at least 0"),
        ({"train.task_weights": 2}, "one entry at a time"),
        ({"train.steps": True}, "cannot be True. It must be a number"),
        ({"model.dropout": 1}, "at least 0 and at most 0.9"),
        ({"model.fm": "maybe"}, "true or false"),
        ({"train.restart_tables": "maybe"}, "true, false or auto"),
        ({"model.dcn.rnk": 4}, "Did you mean 'model.dcn.rank'"),
        ({"rank": 4}, "Did you mean 'model.dcn.rank'"),
        ({"model.mlp.hidden": "8,0"}, "model.mlp.hidden cannot be '0'. It must be at least 1"),
        ({"model.cin.maps": "()"}, "model.cin.maps needs at least one"),
        ({"model.mixture": "ple", "model.ple.own": "mlpp"}, "model.ple.own names 'mlpp'"),
        ({"model.mixture": "ple", "model.tables": "task"}, "does not go with"),
        ({"train.optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"preset": "publish"}, "Did you mean 'published'"),
        ("my.py", "must be a Config or a mapping"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.encoder": "joint", "data.history_length": -1}, "needs model.encoder=streaming"),
        ({"model.encoder": "streaming", "model.attention": "mha_lowrank"}, "needs model.encoder=joint"),
        ({"model.shared_window": False, "model.blocks": 0}, "and a block"),
        ({"model.window": 10**6}, "65,?536"),
    ],
)
def test_settings_that_do_not_go_with_the_encoder_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(settings)


def test_a_config_is_frozen_and_hashable_and_survives_being_copied():
    config = resolve({"model.dcn.rank": 4, "train.task_weights.click": 2})
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1
    for same in (resolve(as_dict(config)), copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert same == config and hash(same) == hash(config)
    assert config != resolve({"train.task_weights.click": 2})
    assert (config.model.dcn.rank, config.model.dcn.layers, Config().model.dcn.rank) == (4, 2, 32)


def assign_from_another_key(config):
    config.model.ffn = config.model.width


def assign_a_section(config):
    config.model.dcn = {"rank": 32}


def assign_to_a_kind(config):
    config.model.dcn.rank = config.model.dcn.rank


@pytest.mark.parametrize(
    ("edit", "given"),
    [
        (lambda config: config.model.dcn.rank, {}),
        (assign_from_another_key, {"model.ffn": 32}),
        (assign_a_section, {"model.dcn.rank": 32}),
        (assign_to_a_kind, {"model.dcn.rank": 32}),
        (lambda config: config.train.update(batch_size=512), {"train.batch_size": 512}),
        (lambda config: config.train.task_weights.update(click=1), {"train.task_weights.click": 1}),
        (lambda config: config.update_from_flattened_dict({"model.cin.maps": (8, 8)}), {"model.cin.maps": (8, 8)}),
    ],
)
def test_an_assignment_gives_a_key_whatever_its_value_and_nothing_else_does(edit, given):
    config = default_config()
    edit(config)
    assert resolve(config).given == resolve(copy.deepcopy(config)).given == given


def test_a_value_from_another_key_is_checked():
    config = default_config()
    config.model.dropout = config.model.width
    with pytest.raises(InputError, match=r"model\.dropout cannot be 32"):
        resolve(config)


@pytest.mark.parametrize(
    ("config", "width"),
    [
        (Config(), 64),
        (resolve({"model.width": 32}), 32),
        (Config(model=ModelConfig(width=32)), 32),
        (dataclasses.replace(resolve({"model.width": 32}), seed=1), 32),
        (Config(model=dataclasses.replace(ModelConfig(), blocks=2)), 64),
        (Config(model=dataclasses.replace(ModelConfig(), width=16)), 16),
        (fill_defaults(Config(), {"model.width": 8}), 8),
    ],
)
def test_the_data_chooses_only_what_nobody_has_set(config, width):
    assert fill_defaults(resolve(config), {"model.width": 64}).model.width == width


def test_what_replace_has_removed_stays_removed():
    config = resolve({"model.dcn.rank": 2, "train.task_weights.click": 2, "train.steps": 5})
    train = dataclasses.replace(config.train, task_weights={})
    edited = dataclasses.replace(config, model=ModelConfig(blocks=2), train=train)
    assert resolve(edited) == edited == resolve({"model.blocks": 2, "train.steps": 5})


def test_auto_leaves_the_choice_to_the_data():
    config = resolve({"train.epochs": 0, "train.table_l2": "auto"})
    train = fill_defaults(config, {"train.epochs": 3, "train.table_l2": 8}).train
    assert (train.epochs, train.table_l2) == (3, 8)


def test_a_config_that_was_made_by_hand_is_checked_too():
    with pytest.raises(InputError, match=r"multiple of model\.heads"):
        resolve(Config(model=ModelConfig(heads=5)))


def test_a_preset_sets_keys_over_the_datas_choice_and_under_the_users():
    config = resolve({"preset": "published", "model.fm": True})
    assert (config.model.fm, config.model.aggregates) == (True, False)
    assert config.given == {"preset": "published", "model.fm": True}
    assert fill_defaults(config, {"model.exact_values": 9}).model.exact_values == 0
    assert resolve({"preset": "none"}) == Config()


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_a_valid_config_that_changes_something(name):
    assert dataclasses.replace(resolve({"preset": name}), preset="") == resolve(PRESETS[name].settings) != Config()


def test_a_users_fields_are_checked_like_ours(monkeypatch):
    monkeypatch.setattr(registry, "_scopes", [{}])

    @registry.register_expert("deep")
    class Deep(Expert):
        depth: Annotated[int, Range(1, 4)]
        rate: float | None = None
        order: Literal[1, 2] = 1
        activation: object = None

    settings = {"model.experts": "deep", "model.deep.depth": "2", "model.deep.order": "2"}
    assert vars(resolve(settings).model.deep) == {"depth": 2, "rate": None, "order": 2}
    for mistake, message in [({"model.deep.depth": 5}, "at most 4"), ({"model.deep.activation": 1}, "no config key")]:
        with pytest.raises(InputError, match=message):
            resolve(settings | mistake)
    with pytest.raises(InputError, match=r"model\.deep\.depth needs a value"):
        resolve({"model.experts": "deep"})


def test_mistakes_in_plain_keys_and_commands_that_build_no_model_need_no_jax(tmp_path):
    (tmp_path / "c.py").write_text("from hetero_mmoe.config import default_config as get_config")
    prelude = f"""
import contextlib, sys
sys.modules.update(jax=None, flax=None)
from hetero_mmoe.cli.main import main
for flag in ("model.atention=mha", "model.attention=mhaa", "train.steps=-1", "model.heads=5"):
    with contextlib.suppress(SystemExit):
        main(["train", "--workdir={tmp_path}/w", f"--config.{{flag}}"])
"""
    flags = [f"--config={tmp_path}/c.py", "--config.model.dcn.rank=4", "--config.simulator.users=20"]
    said = run(["simulate", f"--output={tmp_path}/log", *flags], prelude=prelude)
    assert said.count("Error: ") == 4 and "Wrote four tables" in said


def test_keys_that_a_constructor_names_stay_given_through_replace():
    model = dataclasses.replace(ModelConfig(width=32), blocks=2)
    assert Config(model=copy.deepcopy(model)).given == {"model.width": 32, "model.blocks": 2}
    assert fill_defaults(resolve(Config(model=model)), {"model.width": 64}).model.width == 32


def test_tables_for_each_task_never_replace_a_users_mixture():
    with registry.collected() as kinds:
        registry.register_mixture("mine")(type("Mine", (HeteroMMoE,), {}))
    assert resolve({"model.mixture": "mine", "model.tables": "expert"}, kinds).model.mixture == "mine"
    with pytest.raises(InputError, match=r"does not go with model\.mixture=mine"):
        resolve({"model.mixture": "mine", "model.tables": "task"}, kinds)


def test_an_attention_that_only_joint_has_brings_that_encoder():
    assert resolve({"model.attention": "mha_lowrank"}).model.encoder == "joint"
    assert resolve({"model.attention": "mha"}).model.encoder == "streaming"
    assert ModelConfig(attention="mha_lowrank").encoder == "joint"
    assert dataclasses.replace(ModelConfig(), attention="mha_lowrank").encoder == "joint"
    searching = parse({"variants": {"a": {}}, "search": {"model.attention": ["mla", "mha_lowrank"]}}, {})
    assert searching.variants["a"].config.model.encoder == "joint"
    assert "`joint`" in searching.note
    experiment = parse(
        {"variants": {"a": {}, "b": {"model.attention": "mha_lowrank"}, "c": {"model.encoder": "din"}}}, {}
    )
    assert [variant.config.model.encoder for variant in experiment.variants.values()] == ["joint", "joint", "din"]
