"""Measures `attention` layers, `train` steps, `serve` requests, `select`, or `all` commands and calls."""

import functools
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from absl import flags

from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.storage import files, outputs

EXAMPLE = "bench attention --output=runs/bench"
REQUIRED = ("output",)
SUBJECTS = ("attention", "train", "serve", "select", "all")
_KEYS = {  # of each subject's JSON file, besides its version and its machine
    "all": ("works",),
    "attention": ("records", "scaling"),
    "serve": ("state_bytes", "records"),
    "select": ("records",),
    "train": ("comparisons",),
}


def define(values: flags.FlagValues) -> None:
    text = "A folder for SUBJECT.json, .md, .png and .pdf; or F.json, beside which the others go."
    flags.DEFINE_string("output", None, text, flag_values=values)
    flags.DEFINE_float("seconds", 2.0, "The least time to repeat each measurement for.", 0, 3600, flag_values=values)
    flags.DEFINE_list(
        "lengths", "64,256,1024,4096,16384", "attention, serve: the history lengths to time.", flag_values=values
    )
    flags.DEFINE_list("imports", "", "attention: files or modules that register kinds of your own.", flag_values=values)
    text = "attention: the kinds to compare, such as mla,mha,hstu,one_pass. Default: all, with yours."
    flags.DEFINE_list("kinds", "", text, flag_values=values)
    flags.DEFINE_integer("width", 32, "attention: the tokens' width.", 1, 2**14, flag_values=values)
    flags.DEFINE_integer("heads", 2, "attention: the number of heads.", 1, 2**14, flag_values=values)
    flags.DEFINE_list("latents", "4,8,32", "attention: the numbers of MLA's latents.", flag_values=values)
    flags.DEFINE_list("candidates", "1,10,100,500,1000", "serve: the candidates in a request.", flag_values=values)
    text = "serve: how many requests go over HTTP."
    flags.DEFINE_integer("requests", 10_000, text, lower_bound=0, flag_values=values)
    text = "train, select, all: times only the cases whose names have this text."
    flags.DEFINE_string("only", None, text, flag_values=values)
    text = "all: the Python of an environment with another release, which takes turns with this one."
    flags.DEFINE_string("against", None, text, flag_values=values)
    text = "all: times only a default run on this description or dataset, in place of the made-up inputs."
    flags.DEFINE_string("data", None, text, flag_values=values)
    flags.DEFINE_string("data_dir", None, "all: the folder of that data's files.", flag_values=values)


def run(values: flags.FlagValues, subject: str) -> None:
    output = files.expand_path(values.output)
    path = output if output.suffix == ".json" else output / f"{subject}.json"
    lengths, latents = _counts(values, "lengths"), _counts(values, "latents")
    report: Any
    if subject == "attention":
        from hetero_mmoe.benchmarks import attention
        from hetero_mmoe.benchmarks import attention_report as report
        from hetero_mmoe.benchmarks.attention_layers import make_layers
        from hetero_mmoe.devices import runtime

        runtime.keep_freed_memory()
        if values.width % values.heads:
            raise InputError(f"--width={values.width} cannot be shared among --heads={values.heads}.")
        settings = {"width": values.width, "heads": values.heads, "dtype": attention.choose_dtype()}
        layers = make_layers(values.kinds, values.imports, latents, settings)
        measure = functools.partial(attention.run, layers, values.width, lengths)
    elif subject == "serve":
        from hetero_mmoe.benchmarks import serve
        from hetero_mmoe.benchmarks import serve_report as report

        measure = functools.partial(serve.run, lengths, _counts(values, "candidates"), values.requests)
    elif subject == "select":
        from hetero_mmoe.benchmarks import select
        from hetero_mmoe.benchmarks import select_report as report

        works = {work.name: work for work in select.WORKS}
        measure = functools.partial(select.run, [works[name] for name in _only(values, works)])
    elif subject == "all":
        from hetero_mmoe.benchmarks.sweep import report
        from hetero_mmoe.benchmarks.sweep import run as sweep

        measure = functools.partial(sweep.run, _choose_scenarios(values), _find_other_python(values.against))
    else:
        from hetero_mmoe.benchmarks import train
        from hetero_mmoe.benchmarks import train_report as report

        measure = functools.partial(train.run, _only(values, train.COMPARISONS))
    outputs.check_json(path, ("format_version", "machine", *_KEYS[subject]))
    outputs.check_drawn([path.with_suffix(suffix) for suffix in (".md", ".png", ".pdf")], has_record=path.exists())
    path.parent.mkdir(parents=True, exist_ok=True)  # a bad path should fail before the work
    results = None
    try:
        for results in measure(values.seconds, functools.partial(print, file=sys.stderr)):
            files.write_json(path, results)
    finally:
        if results:
            _write_report(report, results, path)


def _choose_scenarios(values: flags.FlagValues) -> list[Any]:
    from hetero_mmoe import datasets
    from hetero_mmoe.benchmarks.sweep import scenarios

    if values.data and values.only:
        raise InputError("--only chooses among the made-up inputs, which --data replaces. Leave out one of the two.")
    if values.data_dir and not values.data:
        raise InputError("--data_dir needs --data, the description or dataset whose files are there.")
    if not values.data:
        by_name = {scenario.name: scenario for scenario in scenarios.SCENARIOS if values.only or not scenario.downloads}
        return [by_name[name] for name in _only(values, by_name)]
    data = values.data if values.data in datasets.NAMES else str(files.expand_path(values.data).absolute())
    if data not in datasets.NAMES and not Path(data).is_file():
        raise InputError(f"--data={values.data} is no file and no dataset. {suggest(values.data, datasets.NAMES)}")
    data_dir = files.expand_path(values.data_dir).absolute() if values.data_dir else None
    return [scenarios.plan_default_run(data, data_dir)]


def _find_other_python(given: str | None) -> Path | None:
    if not given:
        return None
    found = shutil.which(files.expand_path(given))
    if not found:
        raise InputError(f"--against={given} is no program. Name an environment's Python, such as old/bin/python.")
    return Path(found).absolute()


def _write_report(report: Any, results: dict[str, Any], path: Path) -> None:
    from hetero_mmoe import page

    text = report.tables(results)
    files.write_text(path.with_suffix(".md"), text)
    with page.styled():
        page.save_figure(report.figure(results), path.with_suffix(""))
    print(f"{text}\nWrote {path}, with .md, .png and .pdf beside it.")


def _only(values: flags.FlagValues, names: Collection[str]) -> list[str]:
    if not (chosen := [name for name in names if (values.only or "").lower() in name.lower()]):
        raise InputError(f"--only={values.only} is in no comparison's name. {suggest(values.only, names)}")
    return chosen


def _counts(values: flags.FlagValues, name: str) -> list[int]:
    items = values[name].value
    if not items or not all(item.isdecimal() and 0 < int(item) <= 2**24 for item in items):
        raise InputError(f"--{name} takes whole numbers from 1 to 2^24, such as --{name}=8,64.")
    return sorted(set(map(int, items)))
