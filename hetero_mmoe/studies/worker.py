"""Does runs in a child process, so that a crash or a lack of memory ends only the run that it strikes."""

import contextlib
import dataclasses
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from hetero_mmoe import config_file
from hetero_mmoe.config import resolve
from hetero_mmoe.cores import collect_garbage_rarely, use_fewer_cores
from hetero_mmoe.data.store import Store, open_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.imports import users_error
from hetero_mmoe.studies.one_run import perform
from hetero_mmoe.studies.runs import Run

_PROCESS_SECONDS = 300
POLL_SECONDS = 0.1


class Worker:
    """Does the runs of one log, one at a time. Close it after the last.

    Starting Python and JAX takes as long as a short run, so runs share a process. It is replaced after a failure, and
    between runs every five minutes, so that leaked memory cannot pile up.

    Args:
        store: The log's data.
        location: The experiment's file, which may register kinds.
        cores: How many its runs use, if not all.
        stop: Once it is set, the run saves and ends. It stands in for Ctrl-C, which only the main thread gets.
    """

    def __init__(self, store: Store, location: str, cores: int | None, stop: threading.Event) -> None:
        self.store = store
        self._cores = cores
        self._stop = stop
        self._location = location
        self._child: tuple[BaseProcess, Connection] | None = None
        self._started_at = 0.0

    def perform(self, run: Run) -> str | None:
        """Returns why the run failed, if it did. On Ctrl-C, it waits for the run to save."""
        _ = run.saved_config  # worked out here and sent along, so that LightGBM's process need not import Flax
        has_died = self._child is not None and not self._child[0].is_alive()
        if has_died or time.monotonic() - self._started_at > _PROCESS_SECONDS:
            self.close()
        process, connection = self._child or self._start()
        try:
            connection.send(run)
            while not connection.poll(POLL_SECONDS):
                if self._stop.is_set():
                    raise KeyboardInterrupt
            connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            if self._stop.is_set():  # Ctrl-C has reached the child too, before it left the terminal's group
                raise KeyboardInterrupt from None
        except KeyboardInterrupt:
            process.terminate()
            self.close()
            raise KeyboardInterrupt("The same command resumes.") from None
        if run.status != "finished":
            return _explain_failure(run, process.exitcode)
        if "error" in run.record():  # a trial's, which does not end its process
            self.close()
        return None

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            self._child = None
            connection.close()
            process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        connection, childs_end = context.Pipe()
        process = context.Process(target=_serve, args=(childs_end, self.store.path, self._location, self._cores))
        process.start()
        childs_end.close()
        self._child = process, connection
        self._started_at = time.monotonic()
        return self._child


def _explain_failure(run: Run, exit_code: int | None) -> str:
    if exit_code and exit_code < 0:
        hint = " It may have run out of memory." if exit_code == -signal.SIGKILL else ""
        return f"Its process was ended by {signal.Signals(-exit_code).name}.{hint}"
    said = run.log.read_text(encoding="utf-8", errors="replace").strip() if run.log.exists() else ""
    return said.rpartition("\n")[2] or f"Its process ended with status {exit_code}."


def _serve(connection: Connection, store: Path, location: str, cores: int | None) -> None:
    """The child process. It answers each run that it has finished, and exits at the first that fails."""
    collect_garbage_rarely()
    if cores:
        use_fewer_cores(cores)
    os.setpgrp()  # a terminal's Ctrl-C comes once, through the parent; twice would skip the saving
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or one run takes 3/4 of a GPU's memory
    sys.stdout = sys.stderr  # which writes each line at once, so that an error is the last
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has no more runs
        while True:
            _perform_or_exit(connection.recv(), store, location)
            connection.send(None)
            gc.collect()  # the run's arrays may be held by cycles


def _perform_or_exit(run: Run, store: Path, location: str) -> None:
    with run.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        config_file.read(location)
        perform(_with_classes(run), open_store(store))
    except (InputError, OSError, EOFError, KeyboardInterrupt) as error:
        sys.exit(str(error))
    except Exception as error:
        mistake = users_error(error)
        if mistake:
            sys.exit(str(mistake))
        raise


def _with_classes(run: Run) -> Run:
    """The run with the user's kinds loaded in this process."""
    if not run.config.users_kinds:
        return run
    config = resolve(run.variant.config.given, inherited=run.variant.config.inherited)
    if config != run.variant.config:
        raise InputError("The code of one of its kinds was edited after the experiment began.")
    return dataclasses.replace(run, variant=dataclasses.replace(run.variant, config=config))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
