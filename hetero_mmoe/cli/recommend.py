"""Writes each user's best items of the whole catalogue, from a model with a next_item task."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.cli.predict import define_exact_ids
from hetero_mmoe.storage import files
from hetero_mmoe.tables.notation import Notation

EXAMPLE = "recommend --workdir=runs/next --k=10 --output=top.csv"
REQUIRED = ("workdir", "output")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    text = "A .csv, .csv.gz or .parquet file, which gets the columns user, rank, item and score."
    flags.DEFINE_string("output", None, text, flag_values=values)
    flags.DEFINE_integer("k", 10, "The number of items for each user.", lower_bound=1, flag_values=values)
    text = "A table with the description's `user` column. Default: all users that have events."
    flags.DEFINE_string("users", None, text, flag_values=values)
    text = "A table of events; may be repeated. Histories then come from these alone. "
    text += "Default: all the events of the data that the model was trained on."
    flags.DEFINE_multi_string("events", [], text, flag_values=values)
    settings.define_tables(values)
    settings.define_notation(values)
    define_exact_ids(values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.devices import runtime
    from hetero_mmoe.serving.recommender.recommend import recommend

    runtime.set_up()
    output = files.expand_path(values.output)
    counts = recommend(
        files.expand_path(values.workdir),
        output,
        values.k,
        values.users,
        values.events,
        print,
        Notation(**settings.notation(values), exact_ids=values.exact_ids),
        settings.tables(values),
    )
    print(f"Wrote up to {values.k:,} items for each of {counts.users:,} users to {output}.")
    if counts.without_history:
        print(f"{counts.without_history:,} of them have no event, and get what new users start with.")
