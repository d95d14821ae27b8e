"""Runs a marketing pipeline: selects columns, fits a model, ranks people and writes a report."""

from pathlib import Path

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.cli.predict import define_exact_ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from hetero_mmoe.tables.notation import Notation

EXAMPLE = "campaign --pipeline=experiments/campaigns/churn.yaml --workdir=runs/churn"
REQUIRED = ("workdir",)
_FLAGS_OF_MODE = {
    "pipeline": (),
    "score": ("output", "as_of", "carry", "format", "budget", "attributes", "columns", "exact_ids"),
    "judge": ("list", "label", "treatment", "control", "only_cases", "columns", "exact_ids"),
}


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("pipeline", None, "A YAML file with the table and its targets.", flag_values=values)
    flags.DEFINE_string(
        "workdir", None, "The folder for selections, models, scores and the report.", flag_values=values
    )
    text = "In place of --pipeline: a table of people to score with the workdir's models, without refitting."
    flags.DEFINE_string("score", None, text, flag_values=values)
    flags.DEFINE_string("output", None, "With --score: a folder for each target's list.", flag_values=values)
    text = "With --score: the date, or the column, that its dates count back from. Default: worked out from the table."
    flags.DEFINE_string("as_of", None, text, flag_values=values)
    flags.DEFINE_list("carry", None, "With --score: columns to copy into the list.", flag_values=values)
    flags.DEFINE_enum("format", None, ["csv", "xlsx"], "With --score: the list's format.", flag_values=values)
    text = "With --score: the money to spend at `contact_cost`, or else the number of contacts."
    flags.DEFINE_float("budget", None, text, lower_bound=1e-9, upper_bound=1e15, flag_values=values)
    text = "With --score, for a campaign on events: the table of people's attributes."
    flags.DEFINE_string("attributes", None, text, flag_values=values)
    text = "In place of --pipeline: a table of actual outcomes, to evaluate a past list against."
    flags.DEFINE_string("judge", None, text, flag_values=values)
    text = "With --judge: the list, or the folder that --score wrote. Default: the workdir's own."
    flags.DEFINE_string("list", None, text, flag_values=values)
    for key, what in {"label": "the outcome", "treatment": "each person's group"}.items():
        flags.DEFINE_string(
            key, None, f"With --judge: the column with {what}. Default: the pipeline's.", flag_values=values
        )
    flags.DEFINE_string("control", None, "With --judge: the group that had no contact.", flag_values=values)
    text = "With --judge: whether the table lists only those who had the outcome. Default: worked out from it."
    flags.DEFINE_bool("only_cases", None, text, flag_values=values)
    text = "With --score or --judge: the names of all columns, for a file with no header. Default: the pipeline's."
    flags.DEFINE_list("columns", None, text, flag_values=values)
    define_exact_ids(values)
    settings.define_notation(values)


def run(values: flags.FlagValues) -> None:
    _check_flags(values)
    workdir = files.expand_path(values.workdir)
    notation = Notation(**settings.notation(values), exact_ids=values.exact_ids)
    if values.judge:
        _judge(workdir, notation, values)
        return

    from hetero_mmoe.campaign.run import run_pipeline, score_people

    if values.pipeline:
        run_pipeline(files.expand_path(values.pipeline), workdir, print)
        return
    listing = {key: values[key].value for key in ("carry", "format", "budget") if values[key].value is not None}
    if values.columns:
        listing["layouts"] = [values.columns]
    people = str(files.expand_path(values.score))
    attributes = values.attributes and str(files.expand_path(values.attributes))
    score_people(workdir, people, notation, values.as_of, listing, files.expand_path(values.output), print, attributes)


def _check_flags(values: flags.FlagValues) -> None:
    modes = [mode for mode in _FLAGS_OF_MODE if values[mode].value]
    if len(modes) != 1 or bool(values.score) != bool(values.output):
        raise InputError(
            f"`campaign` needs either --pipeline, or --score and --output, or --judge. For example: {EXAMPLE}"
        )
    if values.pipeline and settings.notation(values):
        raise InputError(
            f"--{next(iter(settings.notation(values)))} goes with --score. A pipeline has a key of that name."
        )
    for mode, keys in _FLAGS_OF_MODE.items():
        for key in keys:
            if values[key].value is not None and key not in _FLAGS_OF_MODE[modes[0]]:
                is_key = values.pipeline and key not in ("list", "only_cases")
                raise InputError(
                    f"--{key} goes with --{mode}.{' A pipeline has a key of that name.' if is_key else ''}"
                )


def _judge(workdir: Path, notation: Notation, values: flags.FlagValues) -> None:
    from hetero_mmoe.campaign.judge.request import Request
    from hetero_mmoe.campaign.judge.run import judge
    from hetero_mmoe.text_tables import TextTable, print_table

    past_list = values["list"].value and files.expand_path(values["list"].value)
    given = {key: values[key].value for key in ("columns", "label", "treatment", "control", "only_cases")}
    for part in judge(workdir, Request(str(files.expand_path(values.judge)), notation, past_list=past_list, **given)):
        if isinstance(part, TextTable):
            print_table(part)
        else:
            print(part)
