"""Finds a table's header below its title, in a text file or a sheet."""

import re
import statistics
from collections.abc import Sequence

SAMPLE_ROWS = 200
_NUMBER = r"(?!(19|20)\d\d$)[-+]?[\d.,]+"  # but not a year, which is a usual name for a column


def position(rows: Sequence[Sequence[str]]) -> int:
    """A title has one cell. Or, above a row with no numbers, it ends short of the table's width or is half empty."""
    ends = [max((i for i, cell in enumerate(row, 1) if cell.strip()), default=0) for row in rows]
    first = next((i for i, end in enumerate(ends) if end > 1), 0)
    usual = statistics.median_high(ends[first:])
    wide = next((i for i in range(first, len(rows)) if ends[i] >= usual and _filled(rows[i]) > usual / 2), first)
    return first if any(re.fullmatch(_NUMBER, cell.strip()) for cell in rows[wide]) else wide


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def names(cells: Sequence[str]) -> list[str]:
    """Without outer spaces, unless only those tell two apart. Several blank ones are named by their position."""
    trimmed = [cell.strip() for cell in cells]
    if trimmed.count("") > 1:
        return names([cell if cell.strip() else f"column {i}" for i, cell in enumerate(cells, 1)])
    return trimmed if len(set(trimmed)) == len(set(cells)) else list(cells)
