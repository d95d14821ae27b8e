"""Answers HTTP requests to score, rank and recommend, and keeps the users' events that are posted."""

import functools

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.errors import needing_extra
from hetero_mmoe.storage import files

EXAMPLE = "serve --workdir=runs/first --port=8000"
REQUIRED = ("workdir", "host", "states")


def define(values: flags.FlagValues) -> None:
    text = "A workdir or an export. To swap models, name a link, point it elsewhere, and POST /reload."
    flags.DEFINE_string("workdir", None, text, flag_values=values)
    text = "The address to listen on. One that other machines reach needs a token in HETERO_MMOE_TOKEN."
    flags.DEFINE_string("host", "127.0.0.1", text, flag_values=values)
    flags.DEFINE_integer("port", 8000, "The port to listen on. 0 takes a free one.", 0, 65535, flag_values=values)
    text = "Serves an export that `rebuild` has not given its log: users then have only the events that are posted."
    flags.DEFINE_bool("without_log", False, text, flag_values=values)
    settings.define_states(values)
    settings.define_tables(values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.devices import runtime

    with needing_extra("serve"):
        from hetero_mmoe.service.listen import serve

    runtime.set_up()
    path = files.expand_path(values.workdir)
    tables = settings.tables(values)
    say = functools.partial(print, flush=True)
    serve(path, tables, values.states, values.host, values.port, values.without_log, say)
