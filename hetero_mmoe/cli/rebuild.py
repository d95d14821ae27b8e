"""Stores the states of all users in a workdir's log for `serve`, and the events that the model's exports need."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.storage import files

EXAMPLE = "rebuild --workdir=runs/tuesday --states=states.sqlite"
REQUIRED = ("workdir", "states")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    text = "Overrides the check that refuses a model whose log seems to differ from the one in --states."
    flags.DEFINE_bool("same_log", False, text, flag_values=values)
    settings.define_states(values)
    settings.define_tables(values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.devices import runtime
    from hetero_mmoe.service.rebuild import rebuild

    runtime.set_up()
    users = rebuild(files.expand_path(values.workdir), values.states, settings.tables(values), print, values.same_log)
    print(f"Built the states of {users:,} users, from the log and the events that were posted.")
