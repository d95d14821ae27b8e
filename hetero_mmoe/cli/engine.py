"""The flags that put a command's work on Spark."""

import contextlib
from typing import Any

from absl import flags

from hetero_mmoe import spark_session
from hetero_mmoe.errors import InputError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_enum("engine", "local", ["local", "spark"], "The engine that does the work.", flag_values=values)
    flags.DEFINE_string("master", None, "Spark's master URL. Without one, Spark runs locally.", flag_values=values)


def check(values: flags.FlagValues) -> None:
    if values.master and values.engine != "spark":
        raise InputError("--master needs --engine=spark.")


def started(values: flags.FlagValues) -> contextlib.AbstractContextManager[Any]:
    """Returns a Spark session to enter, or None for the local engine."""
    return spark_session.session(values.master) if values.engine == "spark" else contextlib.nullcontext()
