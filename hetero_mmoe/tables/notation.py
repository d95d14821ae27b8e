"""The settings that say how a table is written. `--help` imports this, so it does without Arrow."""

import dataclasses
import fnmatch
from collections.abc import Sequence

from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.tables.header import folded

WAYS = {"decimal": ("point", "comma"), "dates": ("day_first", "month_first")}
SETTINGS = (*WAYS, "encoding", "separator", "missing")  # those that every command takes
MISSING = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "\\N")
LIST_SEPARATORS = ",|;\x02"  # the last is Hive's
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "\\x01": "\x01", "\\001": "\x01", "\\u0001": "\x01"}


class BadSetting(InputError):
    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(f"`{setting}` {problem}")
        self.setting, self.problem = setting, problem


@dataclasses.dataclass(frozen=True)
class Notation:
    """What is known before a cell is read. None leaves a setting to the file. See docs/reference/files.md."""

    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None
    separator: str | None = None
    missing: Sequence[str] | None = None
    list_separator: str | None = None
    time_format: str | None = None
    timezone: str | None = None
    exact_ids: Sequence[str] | None = None  # the columns whose ids are never matched to another spelling
    doubt_points: bool = False  # the file has semicolons, or the model's training table had decimal commas
    numeric: tuple[str, ...] | None = None  # names or patterns of quantities, though they look like dates or codes

    def __post_init__(self) -> None:
        for setting in (setting for setting in WAYS if getattr(self, setting) is not None):
            check_choice(f"`{setting}`", getattr(self, setting), WAYS[setting])
        for setting in ("separator", "list_separator"):
            object.__setattr__(self, setting, _SEPARATOR_NAMES.get(value := getattr(self, setting), value))
        if self.missing is not None:
            spellings = self.missing if isinstance(self.missing, list | tuple | set) else [self.missing]
            object.__setattr__(self, "missing", tuple(str(spelling).strip() for spelling in spellings))
        if self.exact_ids is not None:
            columns = [self.exact_ids] if isinstance(self.exact_ids, str) else self.exact_ids
            object.__setattr__(self, "exact_ids", tuple(columns))
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n\0'):
            raise BadSetting("separator", f"cannot be {self.separator!r}. It takes one character, `tab` or `space`.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise BadSetting("encoding", f"cannot be {self.encoding!r}. It takes a name such as cp1252.") from None

    @property
    def gaps(self) -> tuple[str, ...]:
        """The spellings of a missing number, date or label: the usual ones, and those under `missing`."""
        return (*MISSING, *(self.missing or ()))

    def has_exact_ids(self, column: str) -> bool:
        return folded(column) in map(folded, self.exact_ids or ())

    def is_numeric(self, column: str) -> bool:
        name = folded(column)
        return any(
            name == pattern or name.startswith(f"{pattern}.") or fnmatch.fnmatchcase(name, pattern)
            for pattern in map(folded, self.numeric or ())
        )

    def over(self, other: "Notation") -> "Notation":
        """Returns these settings, and those of `other` wherever these have none."""
        return dataclasses.replace(other, **{key: x for key, x in vars(self).items() if x not in (None, False)})
