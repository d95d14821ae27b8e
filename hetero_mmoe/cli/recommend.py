"""Writes each user's best items, or each item's most similar ones, from a model with a next_item task."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.cli.predict import define_exact_ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from hetero_mmoe.tables.notation import Notation

EXAMPLE = "recommend --workdir=runs/next --k=10 --output=top.csv"
REQUIRED = ("workdir", "output")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "workdir", None, "The folder that `train` wrote. --similar also takes an export.", flag_values=values
    )
    text = "A .csv, .csv.gz or .parquet file, which gets the columns user, rank, item and score."
    flags.DEFINE_string("output", None, text, flag_values=values)
    flags.DEFINE_integer("k", 10, "The number of items for each user or item.", lower_bound=1, flag_values=values)
    text = "A table of the users to recommend for, under the log's name for them. Default: all with events."
    flags.DEFINE_string("users", None, text, flag_values=values)
    text = "A table of events; may be repeated. Histories then come from these alone. "
    text += "Default: all the events of the data that the model was trained on."
    flags.DEFINE_multi_string("events", [], text, flag_values=values)
    text = "A table of the items that are allowed. With the users' column too, it has each user's own, and its users "
    text += "are the default of --users. Default: the whole catalogue."
    flags.DEFINE_string("among", None, text, flag_values=values)
    text = "A table of items to leave out: for all users, or with the users' column for each row's user."
    flags.DEFINE_string("exclude", None, text, flag_values=values)
    text = "Writes the items most like each item instead, as item, rank, similar_item and score."
    flags.DEFINE_bool("similar", False, text, flag_values=values)
    text = "With --similar, a table of the items to find similar ones for. Default: the whole catalogue."
    flags.DEFINE_string("items", None, text, flag_values=values)
    settings.define_tables(values)
    settings.define_notation(values)
    define_exact_ids(values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.devices import runtime
    from hetero_mmoe.serving.recommender.recommend import recommend
    from hetero_mmoe.serving.recommender.similar import write_similar

    items = values["items"].value
    if values.similar and (values.users or values.events):
        raise InputError("--similar compares items, and takes no --users or --events. Name the items with --items.")
    if items and not values.similar:
        raise InputError("--items is for --similar. To recommend only some items, pass them as --among.")
    runtime.set_up()
    workdir = files.expand_path(values.workdir)
    output = files.expand_path(values.output)
    notation = Notation(**settings.notation(values), exact_ids=values.exact_ids)
    tables = settings.tables(values)
    if values.similar:
        count = write_similar(workdir, output, values.k, items, values.among, values.exclude, tables, notation, print)
        print(f"Wrote up to {values.k:,} similar items for each of {count:,} items to {output}.")
        return

    counts = recommend(
        workdir, output, values.k, values.users, values.events, print, notation, tables, values.among, values.exclude
    )
    print(f"Wrote up to {values.k:,} items for each of {counts.users:,} users to {output}.")
    if counts.without_history:
        print(f"{counts.without_history:,} of them have no event, and get what new users start with.")
