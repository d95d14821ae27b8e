"""Finds a table's header below its title, in a text file or a sheet."""

from collections.abc import Sequence, Set

SAMPLE_ROWS = 200


def folded(name: str) -> str:
    """Names match whatever their case and outer spaces."""
    return name.strip().casefold()


def merit(rows: Sequence[Sequence[str]], at: int, expected: Set[str]) -> tuple[int, bool, bool, bool]:
    """How much a row is like the header: by the `expected` names in it, then by its shape. The highest is best."""
    row, below = rows[at], rows[at + 1 : at + 21]
    fits = 2 * sum(len(other) == len(row) for other in below) >= len(below)
    is_title = not any(cell.strip() for cell in row[1:])
    return len(expected & set(map(folded, row))), fits, len(row) > 1, not is_title
