"""Says what a command is doing, once that has taken a second. From Python, nothing is said."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator

_PATIENCE, _PERIOD = 1.0, 0.25  # seconds
_doing: list[str] = []


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Names the work of a block, or of the function that it decorates. The innermost name counts."""
    _doing.append(what)
    try:
        yield
    finally:
        _doing.pop()


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Watches the calling thread. Each kind of work is named once, on standard error."""
    done, watched = threading.Event(), threading.get_ident()

    def current() -> str:
        frames = traceback.walk_stack(sys._current_frames()[watched])
        is_importing = any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)
        return "Loading libraries" if is_importing else "".join(_doing[-1:])

    def watch() -> None:
        said, last, since = {""}, "", time.monotonic()
        while not done.wait(_PERIOD):
            if (what := current()) != last:
                last, since = what, time.monotonic()
            elif what not in said and time.monotonic() - since >= _PATIENCE:
                said.add(what)
                with contextlib.suppress(OSError):
                    print(f"{what}...", file=sys.stderr, flush=True)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
