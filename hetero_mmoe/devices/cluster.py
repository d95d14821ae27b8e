"""Several processes as one run. They share a workdir, and process 0, the leader, does the writing."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files

SILENCE_SECONDS = 30  # after which a process counts as dead, and the others stop
_MESSAGE_BYTES, _SECONDS_BETWEEN_SIGNS = 2048, 10


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the cluster, before JAX is first used.

    JAX detects what is None from Slurm, MPI, Kubernetes or Cloud TPU.
    """
    # JAX would listen on every interface, though only this machine can reach a coordinator on loopback.
    bind = coordinator if coordinator and coordinator.startswith(("127.", "localhost:", "[::1]")) else None
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method=None if None in (coordinator, processes, process_id) else "deactivate",
            heartbeat_timeout_seconds=SILENCE_SECONDS,
            coordinator_bind_address=bind,
        )
    except ValueError as error:
        raise InputError(
            f"No cluster was found ({error}). Pass --coordinator=HOST:PORT, --processes and --process_id."
        ) from None
    signal.signal(signal.SIGTERM, on_sigterm)  # JAX has taken it over, and would only note it


def is_leader() -> bool:
    return jax.process_index() == 0


def by_leader(action: Callable[[], object]) -> str:
    """The leader acts while the others wait. All get the text that it returns. If it fails, all fail."""
    if not is_leader():
        message = _broadcast("")
        if message.startswith("-"):
            raise InputError(message[1:])
        return message[1:]
    try:
        with _signs_of_work():
            result = action()
    except BaseException as error:
        with contextlib.suppress(RuntimeError, ValueError):  # the others may have been stopped too
            _broadcast(f"-{error}" if isinstance(error, InputError) else f"-Process 0 has stopped: {error!r}")
        raise
    return _broadcast(f"+{result if isinstance(result, str) else ''}")[1:]


def _broadcast(text: str) -> str:
    """Returns the leader's text, once it has stopped giving signs of work."""
    if jax.process_count() == 1:
        return text
    while anyone(False):
        pass
    sent = np.frombuffer(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"), np.uint8)
    received = np.asarray(multihost_utils.broadcast_one_to_all(sent), np.uint8)
    return received.tobytes().rstrip(b"\0").decode(errors="replace")


@contextlib.contextmanager
def _signs_of_work() -> Iterator[None]:
    """Meets the waiting processes now and then. One long wait for the leader would time out."""
    done = threading.Event()

    def give_signs() -> None:
        while not done.wait(_SECONDS_BETWEEN_SIGNS):
            anyone(True)

    (thread := threading.Thread(target=give_signs, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def anyone(wants: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.int32(wants)).any()) if jax.process_count() > 1 else wants


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path as `files.atomic` does, for a folder that all processes write into."""
    with contextlib.ExitStack() as leaders:
        yield path.with_name(by_leader(lambda: leaders.enter_context(files.atomic(path)).name))
        by_leader(leaders.close)
