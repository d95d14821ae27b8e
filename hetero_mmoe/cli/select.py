"""Picks the columns of a table that predict a target and do not repeat each other, by mRMR."""

import dataclasses
from typing import Any

from absl import flags

from hetero_mmoe.cli import engine
from hetero_mmoe.cli.settings import define_notation
from hetero_mmoe.errors import InputError
from hetero_mmoe.selection.settings import SelectionSettings
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.text_tables import TextTable, print_table

EXAMPLE = "select --input=customers.csv --target=churned --k=20 --output=selection.json"
REQUIRED = ("input", "target", "output")
_LISTS = {
    "categorical": "Columns of numbers that stand for categories. Text needs no declaring.",
    "numeric": "Columns of quantities that would be read as dates or as categories.",
    "keep": "Columns to pick first, in this order. They count towards --k.",
    "exclude": "Columns never to pick. All lists of columns take patterns, such as 'after_*'.",
}
_WORDS = {
    "method": "The mRMR method: MID, MIQ, FCD, FCQ, FRQ, RFCQ, RFRQ or RF.",
    "relevance": "Replaces the method's relevance: f, t, mi, mi_knn, forest, or a model such as logistic_regression.",
    "redundancy": "Replaces the method's redundancy: pearson, mi, rdc, hsic or none.",
    "combine": "Replaces how the method combines relevance and redundancy: quotient or difference.",
    "task": "classification or regression. With auto, the target's values decide.",
    "treatment": "The column of each person's group in an experiment. The picks are then those that change the effect.",
    "control": "With --treatment: its value for no contact, unless that is 0, false, no or control.",
}
_COUNTS = {
    "k": "How many columns to pick.",
    "bins": "The number of quantile bins for mutual information, up to 64.",
    "sample": "Down-samples to this many rows, stratified by the target.",
    "max_rows": "The size of the sample for measures that cannot use all rows, such as a forest or RDC.",
    "seed": "The seed of samples, forests and random features.",
}
_SKIPPED_SHOWN = 5


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "input", None, "A CSV, TSV, Parquet, JSON Lines or xlsx file, a folder or a glob.", flag_values=values
    )
    flags.DEFINE_list("columns", None, "The names of all columns, for a file with no header.", flag_values=values)
    flags.DEFINE_string("target", None, "The column to predict.", flag_values=values)
    flags.DEFINE_string("output", None, "A .json file for the picks and the skipped columns.", flag_values=values)
    for name, text in _WORDS.items():
        flags.DEFINE_string(name, getattr(SelectionSettings, name), text, flag_values=values)
    for name, text in _LISTS.items():
        flags.DEFINE_list(name, [], text, flag_values=values)
    for name, text in _COUNTS.items():
        flags.DEFINE_integer(name, getattr(SelectionSettings, name), text, flag_values=values)
    text = "With --sample: draws equally from each class, as far as the rare ones allow."
    flags.DEFINE_bool("balance", False, text, flag_values=values)
    text = "The least redundancy of a pair in a quotient. Raise it if weak columns win by being uncorrelated."
    flags.DEFINE_float("floor", SelectionSettings.floor, text, flag_values=values)
    define_notation(values)
    engine.define(values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.selection import select
    from hetero_mmoe.selection.mrmr import KEYS

    settings: dict[str, Any] = {field.name: values[field.name].value for field in dataclasses.fields(SelectionSettings)}
    SelectionSettings(**settings)  # a mistake should not wait for Spark to start
    engine.check(values)
    if (output := files.expand_path(values.output)).is_dir():
        raise InputError(f"--output={output} is a folder. Name a .json file.")
    outputs.check_not_input(output, values.input)
    if output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".yaml", ".yml"):
        raise InputError(f"--output={output} would hold JSON, not what its name says. Name a .json file.")
    outputs.check_json(output, KEYS)
    with engine.started(values) as session:
        selection = select(values.input, values.target, spark=session, **settings)
    files.write_json(output, selection.to_json())

    rows = [[str(i), name, *(f"{x:,.4f}" for x in scores)] for i, (name, *scores) in enumerate(selection.selected, 1)]
    print_table(TextTable(["", "feature", "relevance", "redundancy", "score"], rows, labels=2))
    print(selection.target)
    for name, reason in list(selection.skipped.items())[:_SKIPPED_SHOWN]:
        print(f"Skipped {name!r}. {reason}")
    for notice in selection.notices:
        print(notice)
    print(f"Wrote {output}. Rows: {selection.rows:,}; picks: {len(rows)}; skipped: {len(selection.skipped):,}.")
