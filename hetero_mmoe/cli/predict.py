"""Scores a table of candidates: a row for each input row, in order, and a p_TASK column for each task."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.storage import files

EXAMPLE = "predict --workdir=runs/first --input=ads.csv --output=scores.csv"
REQUIRED = ("workdir", "input", "output")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    text = "A table with the impressions' columns. Labels are not needed."
    flags.DEFINE_string("input", None, text, flag_values=values)
    flags.DEFINE_string("output", None, "A .csv, .csv.gz or .parquet file for the scores.", flag_values=values)
    text = "A table of events, or a log of labelled impressions; may be repeated. Histories then come from these "
    text += "alone. Default: the data that the model was trained on."
    flags.DEFINE_multi_string("events", [], text, flag_values=values)
    settings.define_tables(values)
    settings.define_notation(values)
    define_exact_ids(values)


def define_exact_ids(values: flags.FlagValues) -> None:
    text = "Columns whose ids are taken as written, and never matched to another spelling in training."
    flags.DEFINE_list("exact_ids", None, text, flag_values=values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.devices import runtime
    from hetero_mmoe.serving.predict import predict

    runtime.set_up()
    output = files.expand_path(values.output)
    notation = settings.notation(values)
    scored = predict(
        files.expand_path(values.workdir),
        values.input,
        output,
        values.events,
        print,
        tables=settings.tables(values),
        exact_ids=values.exact_ids,
        **notation,
    )
    print(f"Wrote the scores of {scored.rows:,} rows to {output}.")
    if scored.without_history:
        print(f"{scored.without_history:,} of them have no history: their user is new, or has no earlier event.")
