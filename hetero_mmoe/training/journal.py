"""What a run says as it goes: a progress bar, log.jsonl and TensorBoard events."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import rich.progress
from rich.console import Console
from tensorboardX import SummaryWriter

from hetero_mmoe.config import flatten
from hetero_mmoe.devices import cluster
from hetero_mmoe.storage import files

_LOG = "log.jsonl"


def read_log(workdir: Path) -> list[dict[str, Any]]:
    """Returns the records, without a last line that a killed run left unfinished."""
    records = []
    with contextlib.suppress(FileNotFoundError, ValueError):
        for line in (workdir / _LOG).read_text(encoding="utf-8").splitlines():
            records.append(json.loads(line))
    return records


class Journal:
    """Writes nothing. Of several processes, all but the leader have this one."""

    def record(self, step: int, kind: str, values: dict[str, Any]) -> None: ...

    def show(self, step: int, status: str) -> None: ...

    def say(self, line: str) -> None: ...


class _WrittenJournal(Journal):
    def __init__(self, log: TextIO, board: SummaryWriter, bar: rich.progress.Progress) -> None:
        self._log = log
        self._board = board
        self._bar = bar

    def record(self, step: int, kind: str, values: dict[str, Any]) -> None:
        self._log.write(json.dumps({"step": step, kind: values}, allow_nan=False) + "\n")
        self._log.flush()
        for name, value in flatten(values).items():
            if value is not None:
                self._board.add_scalar(f"{kind}/{name}", value, step)

    def show(self, step: int, status: str) -> None:
        self._bar.update(self._bar.task_ids[0], completed=step, description=status)

    def say(self, line: str) -> None:
        self._bar.console.print(line, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def open_journal(workdir: Path, step: int, total_steps: int) -> Iterator[Journal]:
    """Continues from `step`. What a killed run logged after its last checkpoint is dropped."""
    if not cluster.is_leader():
        yield Journal()
        return
    kept = [record for record in read_log(workdir) if record["step"] <= step] if step else []
    files.write_text(workdir / _LOG, "".join(json.dumps(record) + "\n" for record in kept))
    console = Console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    bar.add_task("compiling", total=total_steps, completed=step)
    # An absolute path, or a folder called "s3:..." would be taken for a bucket.
    board = SummaryWriter(str(workdir.absolute() / "tensorboard"), purge_step=step + 1)
    with bar, board, (workdir / _LOG).open("a", encoding="utf-8") as log:
        yield _WrittenJournal(log, board, bar)
