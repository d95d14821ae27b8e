"""Finds a table's header below its title, in a text file or a sheet."""

import itertools
from collections.abc import Sequence, Set
from typing import NamedTuple

SAMPLE_ROWS = 200


def folded(name: str) -> str:
    """Names match whatever their case and outer spaces."""
    return name.strip().casefold()


class Header(NamedTuple):
    """A row that may be the header, with the signs of that. The fields are in order of weight, so the greatest wins."""

    names_held: int
    fits: bool  # the rows below have as many cells
    has_columns: bool
    fills_a_second_cell: bool  # as a title does not
    height: int  # minus its position


def find(rows: Sequence[Sequence[str]], expected: Set[str]) -> Header:
    """The first row that holds the most of the `expected` names, unless it has the shape of a title."""

    def judged(at: int) -> Header:
        row, below = rows[at], rows[at + 1 : at + 21]
        fits = 2 * sum(len(other) == len(row) for other in below) >= len(below)
        return Header(held[at], fits, len(row) > 1, any(cell.strip() for cell in row[1:]), -at)

    most = max(held := [len(expected & set(map(folded, row))) for row in rows])
    candidates, again = itertools.tee(judged(at) for at in range(len(rows)) if held[at] == most)
    return next((found for found in candidates if all(found[1:-1])), None) or max(again)
