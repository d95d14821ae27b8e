import re

import pytest

from hetero_mmoe.config import Config, as_dict, default_config, flatten, resolve
from hetero_mmoe.errors import InputError
from tests.runs import ROOT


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
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(settings)


def test_the_manual_lists_exactly_the_keys():
    listed = re.findall(r"^\| `([a-z_.0-9]+)` \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert set(listed) == set(flatten(as_dict(Config())))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.history_length": -1}, "needs model.encoder=streaming"),
        ({"model.encoder": "streaming", "model.attention": "mha"}, "needs model.attention=mla"),
        ({"model.encoder": "streaming", "model.blocks": 0}, "at least 1"),
    ],
)
def test_settings_that_do_not_go_with_the_encoder_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(settings)
