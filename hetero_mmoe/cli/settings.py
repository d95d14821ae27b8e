"""The flags that several commands share: the config and its overrides, and the data."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from hetero_mmoe.tables.notation import SETTINGS

if TYPE_CHECKING:
    from hetero_mmoe.config import Config

_PREFIX = "config."
OVERRIDE_HELP = "Sets one config key, with or without --config. docs/reference/config.md lists them."


def define_config(values: flags.FlagValues) -> None:
    text = "A Python file whose get_config() returns a ConfigDict. FILE.py:ARG passes it an argument."
    flags.DEFINE_string("config", None, text, flag_values=values)


def define_data(values: flags.FlagValues, default: str | None) -> None:
    text = "A description's YAML file, or a name from docs/datasets.md, such as simulator or movielens_1m."
    flags.DEFINE_string("data", default, text, flag_values=values)
    flags.DEFINE_string("data_dir", None, "The folder that holds the data's files.", flag_values=values)


def define_notation(values: flags.FlagValues) -> None:
    text = "point or comma: the decimal mark, where a column has only cells like 1,234."
    flags.DEFINE_string("decimal", None, text, flag_values=values)
    text = "day_first or month_first: the order in dates, where a column has only cells like 03/04/2024."
    flags.DEFINE_string("dates", None, text, flag_values=values)
    text = "The encoding of text files, if it is not UTF-8: cp1252, cp1251, utf-16 and so on."
    flags.DEFINE_string("encoding", None, text, flag_values=values)
    text = "The character between cells, or tab or space, where the header does not show it."
    flags.DEFINE_string("separator", None, text, flag_values=values)
    text = "Spellings that mean an empty cell: --missing=?,NULL. Numbers, dates and labels keep the usual ones too."
    flags.DEFINE_list("missing", None, text, flag_values=values)


def notation(values: flags.FlagValues) -> dict[str, Any]:
    """The flags of `define_notation` that were given."""
    return {name: values[name].value for name in SETTINGS if values[name].value is not None}


def define_tables(values: flags.FlagValues) -> None:
    text = "NAME=FILE: a newer copy of the side table whose file was called NAME; may be repeated."
    flags.DEFINE_multi_string("table", [], text, flag_values=values)


def tables(values: flags.FlagValues) -> dict[str, str]:
    found: dict[str, str] = {}
    for given in values.table:
        name, _, file = given.partition("=")
        if not (name and file) or name in found:
            raise InputError(f"--table={given} must be NAME=FILE, once for a table: --table=stores=today/stores.csv.")
        found[name] = file
    return found


def define_states(values: flags.FlagValues) -> None:
    text = "Where users' events and states are kept: an SQLite file, or a URL such as redis://HOST:6379/0."
    flags.DEFINE_string("states", "states.sqlite", text, flag_values=values)


def define_overrides(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Defines each --config.KEY that was given as a text flag, so that `resolve` can name the nearest key."""
    for argument in arguments:
        name = argument.lstrip("-").partition("=")[0]
        if argument.startswith("-") and name.startswith(_PREFIX) and name not in values:
            flags.DEFINE_string(name, None, OVERRIDE_HELP, flag_values=values)


def overrides(values: flags.FlagValues) -> dict[str, str]:
    given = {name.removeprefix(_PREFIX): values[name].value for name in values if name.startswith(_PREFIX)}
    return {key: value for key, value in given.items() if value is not None}


def read_given_keys(values: flags.FlagValues) -> dict[str, Any]:
    """Returns the keys that the config file and the flags give. A flag wins."""
    from hetero_mmoe import config_file  # --help does without the config's libraries
    from hetero_mmoe.config import flatten

    written = config_file.read(values.config) if values.config else {}
    if "variants" in written:
        raise InputError(f"--config={values.config} is an experiment. Run it with `ablate`.")
    return flatten(written) | overrides(values)


def config(values: flags.FlagValues) -> "Config":
    """Returns the config for a command that builds no model. It imports no JAX, unless the user's own files do."""
    from hetero_mmoe.config import resolve, resolve_plain_keys

    given = read_given_keys(values)
    return resolve(given) if given.get("imports") else resolve_plain_keys(given)


def path(text: str | None) -> Path | None:
    return files.expand_path(text) if text else None
