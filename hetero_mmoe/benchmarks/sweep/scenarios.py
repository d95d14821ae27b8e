"""What the sweep times. A scenario's works run in order in one folder, with its input in `../input`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from hetero_mmoe.benchmarks.sweep import inputs


class Command(NamedTuple):
    """A command line, and the least that its work must do.

    Attributes:
        reads: A pattern for the files that it must read.
        runs_on: The rows that the model in `work` must score. `run` adds the training steps to those held out.
    """

    name: str
    line: str
    reads: str = ""
    runs_on: Literal["", "run", "held out", "test"] = ""
    flags: tuple[str, ...] = ()  # a user's, which may have spaces


class Scenario(NamedTuple):
    name: str
    write_input: Callable[[Path], None] | None
    commands: tuple[Command, ...]
    calls: Literal["", "ranker", "recommender", "table"] = ""  # which of calls.py follow the commands
    downloads: bool = False  # then it runs only if it is asked for


_DATA = "--data=../input/dataset.yaml"
_EXPORT = Command("export", "export --workdir=work --output=export", "work/models/**/*")
_CAMPAIGN = Command("campaign", "campaign --pipeline=../input/pipeline.yaml --workdir=work", "../input/*.csv")


def plan_ranking(size: str, users: int, steps: int = 200) -> Scenario:
    short_run = f"--config.train.steps={steps} --config.model.next_item_score=false"
    short_run += " --config.model.encoder=streaming"  # an earlier release's default keeps no state
    later = "../input/later_impressions.parquet"
    commands = (
        Command("simulate", f"simulate --output=log --format=parquet --config.simulator.users={users}", "log/*"),
        Command("prepare", f"prepare {_DATA}", "../input/[!l]*.parquet"),
        Command(f"train, {steps} steps", f"train {_DATA} --workdir=work {short_run}", runs_on="run"),
        Command("evaluate", "evaluate --workdir=work", runs_on="held out"),
        Command("predict", f"predict --workdir=work --input={later} --output=scores.parquet", later, "test"),
        _EXPORT,
        Command("rebuild", "rebuild --workdir=work --states=rebuilt.sqlite", "../input/events.parquet"),
        Command(
            "warm start, 20 steps",
            "train --data=../input/later.yaml --workdir=next --init_from=work --config.train.steps=20",
            "../input/later*.parquet",
            "test",
        ),
    )
    return Scenario(f"Ranking, {size}", functools.partial(inputs.write_ad_log, users=users), commands, "ranker")


def _plan_recommending(size: str, items: int) -> Scenario:
    commands = (
        Command(
            "train, 20 steps", f"train {_DATA} --workdir=work --config.train.steps=20", "../input/*.parquet", "run"
        ),
        Command("recommend", "recommend --workdir=work --users=../input/users.parquet --output=top.csv", "", "test"),
        _EXPORT,
    )
    write_input = functools.partial(inputs.write_event_log, items=items)
    return Scenario(f"Next item, {size}", write_input, commands, "recommender")


def _plan_selecting(size: str, rows: int, noise_columns: int) -> Scenario:
    table = "../input/customers.csv"
    commands = (
        Command("select", f"select --input={table} --target=churned --k=20 --output=picks.json", table),
        _CAMPAIGN,
        Command("campaign --score", f"campaign --workdir=work --score={table} --output=lists", table),
    )
    write_input = functools.partial(inputs.write_customers, rows=rows, noise_columns=noise_columns)
    return Scenario(f"Customers, {size}", write_input, commands, "table")


def _plan_embedding(name: str, file: str) -> Command:
    return Command(name, f"embed --input=../input/{file}.csv --column=menu --output={file}.parquet")


def plan_default_run(data: str, data_dir: Path | None) -> Scenario:
    """Returns a default run on the user's own data."""
    flags = (f"--data={data}", *([f"--data_dir={data_dir}"] if data_dir else []))
    return Scenario(Path(data).stem, None, (Command("train", "train --workdir=work", runs_on="run", flags=flags),))


SCENARIOS = (
    Scenario(
        "First run",
        None,
        (
            Command("--help", "--help"),
            Command("presets", "presets"),
            Command("train, 20 steps", "train --workdir=work --config.train.steps=20", runs_on="run"),
            Command("the same again", "train --workdir=again --config.train.steps=20", runs_on="run"),
            Command("cache", "cache"),
        ),
    ),
    Scenario(
        "Wide log",
        inputs.write_wide_log,
        (
            Command(
                "train, 5 steps", f"train {_DATA} --workdir=work --config.train.steps=5", "../input/*.parquet", "run"
            ),
        ),
    ),
    Scenario(
        "Experiment",
        inputs.write_experiment,
        (Command("ablate", f"ablate --config=../input/idea.py {_DATA} --workdir=work", "../input/*.csv"),),
    ),
    plan_ranking("small", users=1000),
    plan_ranking("large", users=33_000),
    _plan_recommending("small", items=5000),
    _plan_recommending("large", items=10**6),
    _plan_selecting("small", rows=5000, noise_columns=0),
    _plan_selecting("large", rows=100_000, noise_columns=380),
    Scenario("Orders, small", functools.partial(inputs.write_orders, orders=50_000), (_CAMPAIGN,)),
    Scenario("Orders, large", functools.partial(inputs.write_orders, orders=10**7), (_CAMPAIGN,)),
    Scenario(
        "Texts",
        inputs.write_texts,
        (_plan_embedding("embed, 100 texts", "few"), _plan_embedding("embed, 5,000 texts", "many")),
        downloads=True,
    ),
)
