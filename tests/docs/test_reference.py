import re
import typing

import pytest

from docs import generate
from hetero_mmoe import registry
from hetero_mmoe.campaign.pipeline_keys import EventKeys, PipelineKeys
from hetero_mmoe.cli import settings
from hetero_mmoe.cli.main import COMMANDS, _parse
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.config.keys import DEFAULTS
from hetero_mmoe.data.description_keys import DescriptionKeys
from hetero_mmoe.schema import Schema
from hetero_mmoe.studies.experiment import ExperimentKeys, LogKeys
from tests.docs.pages import PAGES, commands, write_files_of


def list_keys_in(page):
    return set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE))


def find_schemas(annotation):
    """Yields the schemas in a type, and those nested in their fields."""
    for argument in typing.get_args(annotation):
        yield from find_schemas(argument)
    if isinstance(annotation, type) and issubclass(annotation, Schema):
        yield annotation
        for field in annotation.model_fields.values():
            yield from find_schemas(field.annotation)


def test_the_committed_pages_are_what_the_code_gives():
    for path, page in generate.render_pages().items():
        assert path.read_text(encoding="utf-8") == page, f"{path.name} is out of date. Run `make reference`."


def test_every_config_key_is_listed():
    of_kinds = {
        f"{'model' if kind.role in ModelConfig.roles else 'train'}.{kind.name}.{field}"
        for kind in registry.registered().values()
        for field in kind.keys
        if kind.is_built_in
    }
    assert list_keys_in(PAGES["config"].read_text()) == {*DEFAULTS, *of_kinds, "train.task_weights.NAME"}


@pytest.mark.parametrize(
    ("page", "root"),
    [
        ("description", DescriptionKeys),
        ("pipeline", PipelineKeys),
        ("experiment", ExperimentKeys),
        ("experiment", LogKeys),
    ],
)
def test_every_key_of_a_file_is_explained(page, root):
    text = PAGES[page].read_text()
    for schema in set(find_schemas(root)) - {EventKeys}:  # a user writes `event` in another form than its fields
        for name in schema.model_fields:
            assert generate.read_meaning(schema, name)
            assert re.search(rf"[`.]{name}`", text)


def test_a_meaning_may_be_wrapped_or_inherited_but_not_missing():
    class Base:
        """A class.

        Attributes:
            wrapped: Two
                lines.
            replaced: The base's.
        """

    class Derived(Base):
        """Another.

        Attributes:
            replaced: Its own.
        """

    assert generate.read_meaning(Derived, "wrapped") == "Two lines."
    assert generate.read_meaning(Derived, "replaced") == "Its own."
    with pytest.raises(LookupError, match=r"Derived\.absent"):
        generate.read_meaning(Derived, "absent")


def test_the_guides_config_file_and_flags_both_count(here):
    write_files_of("configuration")
    (arguments,) = commands("configuration")
    values, _ = _parse(COMMANDS["train"], arguments)
    model = settings.config(values).model
    assert (model.blocks, model.attention, model.experts) == (2, "mha", ("mlp", "mlp", "cin"))
