"""Writes each user's best items, or each item's most similar ones, from a model with a next_item task."""

from pathlib import Path

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.cli.predict import define_exact_ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files, outputs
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
    text = "A table with the description's `user` column. Default: all users that have events."
    flags.DEFINE_string("users", None, text, flag_values=values)
    text = "A table of events; may be repeated. Histories then come from these alone. "
    text += "Default: all the events of the data that the model was trained on."
    flags.DEFINE_multi_string("events", [], text, flag_values=values)
    text = "A table of the items that are allowed. With the `user` column too, it has each user's own, and its users "
    text += "are the default of --users. Default: the whole catalogue."
    flags.DEFINE_string("among", None, text, flag_values=values)
    text = "A table of items to leave out: for all users, or with the `user` column for each row's user."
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
    from hetero_mmoe.storage.table_writer import check_name

    if values.similar and (values.users or values.events):
        raise InputError("--similar compares items, and takes no --users or --events. Name the items with --items.")
    if values["items"].value and not values.similar:
        raise InputError("--items is for --similar. To recommend only some items, pass them as --among.")
    output = files.expand_path(values.output)
    check_name(output)
    inputs = [values[name].value for name in ("users", "items", "among", "exclude")]
    for table in [*inputs, *values.events, *settings.tables(values).values()]:
        if table:
            outputs.check_not_input(output, str(table))

    runtime.set_up()
    notation = Notation(**settings.notation(values), exact_ids=values.exact_ids)
    if values.similar:
        _write_similar_items(values, output, notation)
    else:
        _write_recommendations(values, output, notation)


def _write_recommendations(values: flags.FlagValues, output: Path, notation: Notation) -> None:
    from hetero_mmoe.serving.recommender.recommend import SCHEMA, open_recommendations
    from hetero_mmoe.storage.table_writer import table_writer
    from hetero_mmoe.storage.workdir import open_workdir

    workdir = open_workdir(files.expand_path(values.workdir))
    outputs.check_table(output, SCHEMA.names, ("rank", "score"))
    with (
        open_recommendations(
            workdir,
            values.k,
            _locate(values, "users") if values.users else None,
            [str(files.expand_path(table)) for table in values.events] or None,
            settings.tables(values),
            notation,
            print,
            _locate(values, "among"),
            _locate(values, "exclude"),
        ) as (counts, batches),
        table_writer(output, SCHEMA, print) as write,
    ):
        for batch in batches:
            write(batch)
    print(f"Wrote up to {values.k:,} items for each of {counts.users:,} users to {output}.")
    if counts.without_history:
        print(f"{counts.without_history:,} of them have no event, and get what new users start with.")


def _write_similar_items(values: flags.FlagValues, output: Path, notation: Notation) -> None:
    from hetero_mmoe.serving.recommender.similar import SCHEMA, find_similar
    from hetero_mmoe.storage.table_writer import table_writer

    outputs.check_table(output, SCHEMA.names, ("rank", "score"))
    count, batches = find_similar(
        files.expand_path(values.workdir),
        values.k,
        _locate(values, "items"),
        _locate(values, "among"),
        _locate(values, "exclude"),
        settings.tables(values),
        notation,
        print,
    )
    with table_writer(output, SCHEMA, print) as write:
        for batch in batches:
            write(batch)
    print(f"Wrote up to {values.k:,} similar items for each of {count:,} items to {output}.")


def _locate(values: flags.FlagValues, name: str) -> str | None:
    """An empty value is refused: `--among=$FILE` with a variable that is not set must not allow every item."""
    path = values[name].value
    if path == "":
        raise InputError(f"--{name} is empty. Name a table, or leave the flag out.")
    return None if path is None else str(files.expand_path(path))
