"""The settings that say how numbers and dates are written. `--help` imports this, so it does without Arrow."""

import dataclasses

from hetero_mmoe.errors import check_choice

WAYS = {"decimal": ("point", "comma"), "dates": ("day_first", "month_first")}


@dataclasses.dataclass(frozen=True)
class Notation:
    """What is known before a cell is read: the user's word, and whether to expect decimal commas."""

    decimal: str | None = None
    dates: str | None = None
    doubt_points: bool = False  # the file has semicolons, or the model's training table had decimal commas

    def __post_init__(self) -> None:
        for setting, ways in WAYS.items():
            if (way := getattr(self, setting)) is not None:
                check_choice(f"`{setting}`", way, ways)

    def over(self, other: "Notation") -> "Notation":
        return dataclasses.replace(other, decimal=self.decimal or other.decimal, dates=self.dates or other.dates)
