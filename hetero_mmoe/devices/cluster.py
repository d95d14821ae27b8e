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
_MESSAGE_BYTES = 2048
_KEEP_ALIVE_SECONDS = 10
# The first character of the leader's message.
_SUCCEEDED = "+"
_FAILED = "-"


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the cluster, before JAX is first used.

    JAX detects what is None from Slurm, MPI, Kubernetes or Cloud TPU.
    """
    # JAX would listen on every interface, though only this machine can reach a coordinator on loopback.
    is_loopback = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]"))
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method=None if None in (coordinator, processes, process_id) else "deactivate",
            heartbeat_timeout_seconds=SILENCE_SECONDS,
            coordinator_bind_address=coordinator if is_loopback else None,
        )
    except ValueError as error:
        raise InputError(
            f"No cluster was found ({error}). Pass --coordinator=HOST:PORT, --processes and --process_id."
        ) from None
    signal.signal(signal.SIGTERM, on_sigterm)  # JAX has taken it over, and would only note it


def is_leader() -> bool:
    return jax.process_index() == 0


def run_on_leader(action: Callable[[], object]) -> str:
    """The leader acts while the others wait. All get the text that it returns. If it fails, all fail."""
    if not is_leader():
        message = _broadcast("")
        if message.startswith(_FAILED):
            raise InputError(message[1:])
        return message[1:]
    try:
        with _keep_alive():
            result = action()
    except BaseException as error:
        reason = str(error) if isinstance(error, InputError) else f"Process 0 has stopped: {error!r}"
        with contextlib.suppress(RuntimeError, ValueError):  # the others may have been stopped too
            _broadcast(_FAILED + reason)
        raise
    text = result if isinstance(result, str) else ""
    return _broadcast(_SUCCEEDED + text)[1:]


def _broadcast(text: str) -> str:
    """Returns the leader's text, in every process."""
    if jax.process_count() == 1:
        return text
    while is_set_anywhere(False):  # the leader's `_keep_alive` says True for as long as it works
        pass
    sent = np.frombuffer(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"), np.uint8)
    received = np.asarray(multihost_utils.broadcast_one_to_all(sent), np.uint8)
    return received.tobytes().rstrip(b"\0").decode(errors="replace")


@contextlib.contextmanager
def _keep_alive() -> Iterator[None]:
    """Meets the waiting processes now and then. One long wait for the leader would time out."""
    done = threading.Event()

    def meet_others() -> None:
        while not done.wait(_KEEP_ALIVE_SECONDS):
            is_set_anywhere(True)

    thread = threading.Thread(target=meet_others, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def is_set_anywhere(flag: bool) -> bool:
    """Returns whether the flag is set in any process. All must call this together."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.int32(flag)).any())


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path as `files.atomic` does, for a folder that all processes write into."""
    with contextlib.ExitStack() as stack:  # only the leader's gets an entry
        partial_name = run_on_leader(lambda: stack.enter_context(files.atomic(path)).name)
        yield path.with_name(partial_name)
        run_on_leader(stack.close)
