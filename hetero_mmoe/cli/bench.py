"""Measures `attention` layers, `train` steps, `serve` requests or `select`, and writes JSON, Markdown and a figure."""

import functools
import sys
from collections.abc import Collection
from typing import Any

from absl import flags

from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.storage import files, outputs

EXAMPLE = "bench attention --output=runs/bench"
REQUIRED = ("output",)
SUBJECTS = ("attention", "train", "serve", "select")
_KEYS = {  # of each subject's JSON file, besides its version and its machine
    "attention": ("records", "scaling"),
    "serve": ("state_bytes", "records"),
    "select": ("records",),
    "train": ("comparisons",),
}


def define(values: flags.FlagValues) -> None:
    text = "A folder for SUBJECT.json, .md and .png; or F.json, beside which the other two go."
    flags.DEFINE_string("output", None, text, flag_values=values)
    flags.DEFINE_float("seconds", 2.0, "The least time to repeat each measurement for.", 0, 3600, flag_values=values)
    flags.DEFINE_list(
        "lengths", "64,256,1024,4096,16384", "attention, serve: the numbers of events.", flag_values=values
    )
    flags.DEFINE_list("latents", "4,8,32", "attention: the numbers of MLA's latents.", flag_values=values)
    flags.DEFINE_list("candidates", "1,10,100,500,1000", "serve: the numbers of candidates.", flag_values=values)
    flags.DEFINE_integer("requests", 10_000, "serve: how many go over HTTP.", lower_bound=0, flag_values=values)
    flags.DEFINE_string("only", None, "train, select: only what has this text in its name.", flag_values=values)


def run(values: flags.FlagValues, subject: str) -> None:
    output = files.expand_path(values.output)
    path = output if output.suffix == ".json" else output / f"{subject}.json"
    lengths, latents = _counts(values, "lengths"), _counts(values, "latents")
    report: Any
    if subject == "attention":
        from hetero_mmoe.benchmarks import attention
        from hetero_mmoe.benchmarks import attention_report as report
        from hetero_mmoe.devices import runtime

        runtime.keep_freed_memory()
        measure = functools.partial(attention.run, lengths, latents)
    elif subject == "serve":
        from hetero_mmoe.benchmarks import serve
        from hetero_mmoe.benchmarks import serve_report as report

        measure = functools.partial(serve.run, lengths, _counts(values, "candidates"), values.requests)
    elif subject == "select":
        from hetero_mmoe.benchmarks import select
        from hetero_mmoe.benchmarks import select_report as report

        works = {work.name: work for work in select.WORKS}
        measure = functools.partial(select.run, [works[name] for name in _only(values, works)])
    else:
        from hetero_mmoe.benchmarks import train
        from hetero_mmoe.benchmarks import train_report as report

        measure = functools.partial(train.run, _only(values, train.COMPARISONS))
    outputs.check_json(path, ("format_version", "machine", *_KEYS[subject]))
    outputs.check_drawn((path.with_suffix(".md"), path.with_suffix(".png")), has_record=path.exists())
    path.parent.mkdir(parents=True, exist_ok=True)  # a bad path should fail before the work
    results = None
    try:
        for results in measure(values.seconds, functools.partial(print, file=sys.stderr)):
            files.write_json(path, results)
    finally:
        if results:
            files.write_text(path.with_suffix(".md"), text := report.tables(results))
            with files.atomic(path.with_suffix(".png")) as partial:
                report.figure(results).savefig(partial, dpi=110)
            print(f"{text}\nWrote {path}, with .md and .png beside it.")


def _only(values: flags.FlagValues, names: Collection[str]) -> list[str]:
    if not (chosen := [name for name in names if (values.only or "").lower() in name.lower()]):
        raise InputError(f"--only={values.only} is in no comparison's name. {suggest(values.only, names)}")
    return chosen


def _counts(values: flags.FlagValues, name: str) -> list[int]:
    items = values[name].value
    if not items or not all(item.isdecimal() and 0 < int(item) <= 2**24 for item in items):
        raise InputError(f"--{name} takes whole numbers from 1 to 2^24, such as --{name}=8,64.")
    return sorted(set(map(int, items)))
