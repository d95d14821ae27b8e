"""Prints what `prepare` found, and metrics, as tables. Users' names are never taken for markup."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from hetero_mmoe.cli.time_notes import list_assumptions, warn_of_empty_histories
from hetero_mmoe.config import Config
from hetero_mmoe.data.prepare.leaky_features import write_keep
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.store import Store
from hetero_mmoe.metrics import metric_rows, titles


def summary(store: Store, config: Config, already_read: Collection[str] = ()) -> None:
    """`already_read` are the features of a run that is resumed."""
    found, description = store.manifest["summary"], store.description
    splits = found["splits"].values()
    row_source = find_row_source(description)
    rows = [[row_source.noun, *(f"{split['rows']:,}" for split in splits)]]
    if description.user:
        rows.append(["users", *(f"{split['users']:,}" for split in splits)])
    if description.time:
        rows += [[label, *(split["period"][i] for split in splits)] for i, label in enumerate(("from", "to"))]
    for task in row_source.labelled_tasks:
        rates = [split["tasks"][task.name]["rate"] for split in splits]
        given = f" given {task.given}" if task.given else ""
        name, form = (task.name, ".2%") if task.is_binary else (f"mean {task.name}", ",.2f")
        rows.append([f"{name}{given}", *("-" if rate is None else format(rate, form) for rate in rates)])
    if description.history:
        lengths = ("{median:,} / {p90:,} / {longest:,}".format(**split["history"]) for split in splits)
        rows.append(["history: median / 90% / longest", *lengths])
        rows.append(["history: empty", *(f"{split['history']['empty']:.1%}" for split in splits)])
    print_table(["", *found["splits"]], rows, labels=1)
    for note in _notes(store, config):
        print(note)
    print("Assumptions about time:")
    for assumption in list_assumptions(store):
        print(f"  {assumption}")
    for warning in (*warn_of_empty_histories(store), *leak_notes(store, already_read)):
        print(warning)


def _notes(store: Store, config: Config) -> Iterator[str]:
    found, description = store.manifest["summary"], store.description
    row_source = find_row_source(description)
    sizes = {"impressions": len(store), "events": found["events"]}
    if description.history:
        yield f"Histories draw on {found['events']:,} events."
    if row_source.is_events:
        yield f"The catalogue has {len(store.catalogue):,} items. Training predicts {len(store.training_items):,}."
    if found.get("copied_events"):
        yield (
            f"{found['copied_events']:,} events repeat their user's item within a second, and are taken for copies. "
            "They are read as history, but not predicted."
        )
    if carried := store.manifest.get("carried"):
        yield from _carried_notes(carried)
    yield from store.manifest.get("id_notices", ())
    for table, counts in found["missing"].items():
        gaps = [f"{name} {count:,} ({count / sizes[table]:.1%})" for name, count in counts.items() if count]
        if sizes[table] and not (row_source.is_events and table == "impressions"):
            yield f"Missing values in {table}: {', '.join(gaps) or 'none'}."
        if anonymous := found[f"anonymous_{table}"]:
            yield f"{anonymous:,} {table} have no user, and so no part in any history."
    for side, counts in zip(description.tables, found["unmatched"], strict=True):
        for table, count in counts.items():
            if count:
                where = f"{Path(side.source.path).name}{' with an earlier time' * bool(side.time)}"
                yield f"{count:,} {table} have a {' and '.join(side.key)} that is not in {where}."
    for task in row_source.labelled_tasks:
        counts = [split["tasks"][task.name] for split in found["splits"].values()]
        if orphans := sum(count["orphans"] for count in counts):
            yield f"{orphans:,} rows have {task.name} without {task.given}: they do not count for {task.name}."
        if recent := sum(count["too_recent"] for count in counts):
            learned = ", or were learned before" * bool(store.manifest.get("carried"))
            yield f"{recent:,} rows are too recent for {task.name} to be final{learned}: they do not count for it."
        if not task.is_binary and not counts[0]["rate"]:
            yield f"Warning: {task.name} is above 0 in no training row. Check its label and window."
        elif task.is_binary and counts[0]["rate"] in (None, 0, 1):
            yield f"Warning: {task.name} does not have both classes in the training rows. Check its label and window."
    for task, values in zip(description.tasks, store.manifest.get("unmet_positives", ()), strict=False):
        for value in values:
            yield f"Warning: no row has {value!r}, which is `positive` for {task.name}. Check its spelling."
    for name, kind in description.kinds.items():
        if kind == "ids" and (longest := store.pools[description.slot(name)].longest) > config.data.max_ids:
            yield f"Cells of {name} hold up to {longest:,} ids. data.max_ids keeps the first {config.data.max_ids}."


def _carried_notes(counts: dict[str, int]) -> Iterator[str]:
    notes = {
        "events": "of the events come from the starting model's log.",
        "repeated_events": "events are in both logs, and count once.",
        "rows": "training rows come from that log: the model has yet to learn from them.",
        "learned_rows": "rows are left out, as the model has learned from them. They stay in the histories.",
    }
    yield from (f"{counts[key]:,} {note}" for key, note in notes.items() if counts[key])
    if counts.get("open_rows"):
        yield (
            f"Warning: {counts['open_rows']:,} rows of the earlier log had a `window` still open, and this log "
            "lacks them, so those labels are never learned. Let each log reach back by more than twice the window."
        )


def leak_notes(store: Store, already_read: Collection[str] = ()) -> Iterator[str]:
    description = store.description
    leaks = store.manifest.get("leaks", {})
    for name in description.left_out:
        how = leaks[name]["how"] if name in leaks else "It did so in the starting model's log."
        advice = f"If it is known before the outcome, write {write_keep(description, name)} in the description."
        if name in already_read:
            yield (
                f"Warning: {name!r} gives away a label, and this run still reads it, as it began in an earlier "
                f"release. {how} To leave it out, train in a new --workdir."
            )
        else:
            yield f"Left out: {name!r} gives away a label. {how} {advice}"
    for name, leak in leaks.items():
        if name in description.keep and leak["is_sure"]:
            yield f"Warning: {name!r} is kept, but gives away a label. {leak['how']}"
        elif name not in (*description.keep, *description.left_out):
            advice = "Unless it is known before the outcome, remove it from `features`."
            yield f"Warning: {name!r} comes close to giving away a label. {leak['how']} {advice}"


def metrics(results: dict[str, Any]) -> None:
    print_table(["", "task", *titles(results).values()], metric_rows(results), labels=2, width=170)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int, width: int = 120) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for position, title in enumerate(header):
        table.add_column(title, justify="left" if position < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, width)  # a wrapped line is better than a cut number
    console.print(table)
