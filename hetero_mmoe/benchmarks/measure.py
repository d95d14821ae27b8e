"""Timing. JAX is not imported here."""

import statistics
import time
from collections.abc import Callable, Sequence

FORMAT_VERSION = 1


def timed(call: Callable[[], object], seconds: float) -> dict[str, float]:
    """The median and quartiles of a blocking `call`. After a warm-up, it runs 5 times, and for `seconds` at least."""
    call()
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return quartiles(times)


def estimate(seconds: float) -> str:
    minutes = f"{seconds / 60:,.0f} minutes" if seconds >= 90 else "a minute"
    return f"On two CPU cores, this takes about {minutes}. If it is interrupted, what it has measured is kept."


def quartiles(times: Sequence[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return {"median_s": median, "q1_s": low, "q3_s": high, "repeats": len(times)}


def spread(timing: dict[str, float]) -> str:
    """Half the distance between the quartiles, as a share of the median."""
    return f"±{(timing['q3_s'] - timing['q1_s']) / 2 / timing['median_s']:.0%}"
