"""The mRMR loop: the most relevant column, then again and again the best by relevance against mean redundancy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Values = Float[np.ndarray, " columns"]
Between = Callable[[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]], Float[np.ndarray, " pairs"]]
_FIRST_LOOK = 8
_RUNNERS_UP = 4
_TIE = 1e-9  # relative: far above what the order of a sum can change, and below any real difference


class Redundancy(NamedTuple):
    """`between(picks, others)` takes pairs, with the most promising others first."""

    between: Between
    lazy: bool  # whether fewer pairs are less work


class Step(NamedTuple):
    column: int
    redundancy: float
    score: float


def pick(
    relevance: Values,
    redundancy: Redundancy | None,
    combine: Callable[[Values, Values], Values],
    floor: float,
    candidates: Int[np.ndarray, " candidates"],
    kept: Sequence[int],
    count: int,
) -> list[Step]:
    """Returns mRMR's picks in order, with `kept` first. Of tied candidates, the earliest wins.

    A lazy redundancy is asked only about candidates that could still win if all their unknown pairs were at
    the `floor`. That bound is built anew in each round, since a mean can fall.
    """
    steps: list[Step] = []
    total, seen, scores = np.zeros(len(relevance)), np.zeros(len(relevance), int), relevance.copy()

    def mean(columns: np.ndarray) -> Values:
        return (total[columns] + floor * (len(steps) - seen[columns])) / len(steps)

    def complete(columns: np.ndarray) -> None:
        if redundancy and (lacking := len(steps) - seen[columns]).any():
            picks = np.array([step.column for step in steps])
            if (lacking == 1).all():
                picks, others = picks[-1:].repeat(len(columns)), columns
            else:  # each column with the latest picks that it lacks
                others = columns.repeat(lacking)
                picks = picks[np.arange(len(others)) - lacking.cumsum().repeat(lacking)]
            found = redundancy.between(picks, others)
            total[:] += np.bincount(others, np.maximum(found, floor), len(total))
            seen[columns], scores[columns] = len(steps), combine(relevance[columns], total[columns] / len(steps))

    while len(steps) < count and len(candidates):
        running = np.array([kept[len(steps)]]) if len(steps) < len(kept) else candidates
        if steps and redundancy and redundancy.lazy:
            scores[running] = combine(relevance[running], mean(running))
            # The highest bounds may be loose. Those of the last round's runners-up are tight, and set a high bar.
            runners_up = running[seen[running] == len(steps) - 1]
            leaders = np.union1d(_find_top(scores, running, _FIRST_LOOK), _find_top(scores, runners_up, _RUNNERS_UP))
            complete(leaders)
            running = running[scores[running] >= _tied_with(scores[leaders].max())]
        complete(running[np.argsort(-scores[running])])
        best = find_best(scores, running)
        steps.append(Step(best, float(total[best] / max(len(steps), 1)), float(scores[best])))
        candidates = candidates[candidates != best]
    return steps


def find_best(scores: Values, candidates: Int[np.ndarray, " candidates"]) -> int:
    """Returns the candidate with the highest score. Of tied ones, the earliest wins."""
    return int(candidates[scores[candidates] >= _tied_with(scores[candidates].max())].min())


def _find_top(scores: Values, columns: Int[np.ndarray, " columns"], count: int) -> Int[np.ndarray, " top"]:
    return columns[np.argsort(-scores[columns])[:count]]


def _tied_with(score: float) -> float:
    return score - _TIE * abs(score) - 1e-13
