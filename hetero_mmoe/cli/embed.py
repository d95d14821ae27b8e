"""Copies a table with a vector column made from a text column, by a pretrained sentence encoder."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.errors import needing_extra
from hetero_mmoe.storage import files
from hetero_mmoe.tables.notation import Notation

EXAMPLE = "embed --input=stores.csv --column=menu --output=stores.parquet"
REQUIRED = ("input", "column", "output")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("input", None, "The table with the text.", flag_values=values)
    text = "The column of text; may be repeated, to join several. The vectors are called COLUMN_vector."
    flags.DEFINE_multi_string("column", None, text, flag_values=values)
    flags.DEFINE_string("output", None, "The .parquet, .csv or .csv.gz file to write.", flag_values=values)
    text = "A sentence encoder: NAME or NAME@REVISION on Hugging Face, or a folder. The default is for English."
    flags.DEFINE_string("model", "sentence-transformers/all-MiniLM-L6-v2", text, flag_values=values)
    settings.define_notation(values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.devices import runtime

    with needing_extra("text"):
        from hetero_mmoe.text.embed import embed

    runtime.set_up()
    output = files.expand_path(values.output)
    done = embed(values.input, values.column, output, values.model, Notation(**settings.notation(values)), print)
    print(f"Wrote {done.rows:,} rows to {output}. Under `features`, add `{done.column}: vector`.")
    if done.empty:
        print(f"{done.empty:,} of them have no text, and so no vector.")
