"""Numbers and dates as people write them, rewritten for the casts: 1.234,5 as 1234.5, and 25/03/2024 as 2024-03-25.

A cell such as 1,234 or 03/04/2024 can be read in two ways. A setting settles that, or else the rest of its column.
"""

import datetime
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float64

from hetero_mmoe.tables import amounts
from hetero_mmoe.tables.cells import BadCell, as_number, as_text, each_distinct, has_any, is_text, refuse
from hetero_mmoe.tables.notation import WAYS, Notation

_GROUPING = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_NUMBER = r"^[-+]?((\d+|[1-9]\d{{0,2}}([{0}]\d{{2,3}})*[{0}]\d{{3}})([{1}]\d*)?|[{1}]\d+)([eE][-+]?\d+)?$"
_DAY, _MONTH = r"(0?[1-9]|[12]\d|3[01])[-/.]", r"(0?[1-9]|1[0-2])[-/.]"
_PATTERNS = {  # for each value of a setting, the cells that can be read in that way
    "decimal": {"point": _NUMBER.format(f",{_GROUPING}", "."), "comma": _NUMBER.format(f".{_GROUPING}", ",")},
    "dates": {"day_first": rf"^{_DAY}{_MONTH}\d{{4}}", "month_first": rf"^{_MONTH}{_DAY}\d{{4}}"},
}
_DOUBTS = {"decimal": "may have decimals or thousands", "dates": "may start with the day or with the month"}
_PLAIN_FRACTION = r"-?(\d*\.(\d\d?|\d{4,})|(0|\d{4,})\.\d+)"  # which cannot be thousands
ANY_NUMBER = "|".join([*_PATTERNS["decimal"].values(), r"^[-+]?(?i:inf|infinity)$"])

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_NAME = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_ISO, NUMBERED_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?", r"\d\d?[-/.]\d\d?[-/.]\d{4}"
_NAMED = rf"\d\d?[- ]{_NAME}[- ]\d{{4}}|{_NAME} \d\d?,? \d{{4}}"
ANY_DATE = rf"(?i)^(?P<date>{_ISO}|{NUMBERED_DATE}|{_NAMED})(?:,?[ T](?P<time>\d.*))?$"


class Place(NamedTuple):
    file: str
    column: str
    is_typed: bool  # its text may have been stored as numbers, which always have a decimal point
    notation: Notation


class NoSuchDay(BadCell):
    pass


class Survey:
    """What one table has shown. `whole` gives all its rows, and is called only if a file does not settle itself."""

    def __init__(self, whole: Callable[[list[str]], Iterable[dict[str, pa.Array]]] = lambda _: ()) -> None:
        self._whole, self._columns = whole, set[str]()
        self._shown: dict[tuple[Place, str], tuple[str, str]] = {}  # the way of a setting, and a cell that showed it
        self._ways: dict[tuple[str, str], set[str]] = {}  # in the whole table, by setting and column
        self.units: dict[str, set[str]] = {}  # of the declared numbers, by column

    @property
    def met_decimal_commas(self) -> bool:
        return any(way == "comma" for way, _ in self._shown.values())

    @property
    def date_orders(self) -> frozenset[str]:
        """The ways, `day_first` or `month_first`, in which dates have proved to be written."""
        return frozenset(way for (_, setting), (way, _) in self._shown.items() if setting == "dates")

    def expect(self, columns: Iterable[str]) -> None:
        """Notes columns that may be numbers or dates, so that one look at the whole table covers them all."""
        self._columns.update(columns)

    def is_plain(self, text: pa.Array, place: Place) -> bool:
        """Whether numbers need no rewriting. Most columns show that in their bytes and first cells."""
        if has_any(text, f",{_GROUPING}"):
            return False
        if place.is_typed or not has_any(text, "."):
            return True
        cell = next((cell for cell in text[:8].tolist() if re.fullmatch(_PLAIN_FRACTION, cell or "")), None)
        if cell is None or place.notation.decimal == "comma":
            return False
        return self._shown.setdefault((place, "decimal"), ("point", cell))[0] == "point"

    def numbers(self, text: pa.Array, place: Place, usual: str | None = None) -> pa.Array:
        """`usual` is the decimal mark to assume where nothing shows it."""
        if self.is_plain(text, place):
            return text
        has_comma, has_point = (pc.match_substring(text, mark) for mark in ",.")
        if place.is_typed and not pc.any(has_comma).as_py():
            way: str | None = "point"
        else:
            way = self._way(text, place, "decimal", pc.or_(has_comma, has_point), usual)
        if way == "comma" and place.is_typed:
            refuse(pc.and_not(has_point, has_comma), "stands among decimal commas. Store the whole column as numbers.")
        bare = text
        for mark in f"{'.' if way == 'comma' else ','}{_GROUPING}":
            if has_any(text, mark):
                bare = pc.replace_substring(bare, mark, "")
        fits = pc.match_substring_regex(text, _PATTERNS["decimal"][way or "point"])
        return pc.if_else(fits, pc.replace_substring(bare, ",", ".") if way == "comma" else bare, text)

    def amount_values(self, parts: amounts.Amounts, place: Place) -> Float64[np.ndarray, " rows"]:
        """Returns their values. A cell with a unit was typed as text, whatever the file."""
        units = set(parts.units.unique().drop_null().to_pylist()) - {""}
        place = place._replace(is_typed=place.is_typed and not (units and has_any(parts.digits, ",")))
        return as_number(self.numbers(parts.digits, place, amounts.usual_decimal(units, parts.digits))) * parts.factors

    def declared_numbers(self, text: pa.Array, place: Place) -> Float64[np.ndarray, " rows"]:
        """Returns a column that must be numbers throughout, bare or in one known unit."""
        try:
            return as_number(self.numbers(text, place))
        except BadCell:
            parts = amounts.split(text)
            units = [unit for unit in parts.units.unique().drop_null().to_pylist() if unit]
            is_whole = parts.digits.null_count == text.null_count and all(map(amounts.is_known, units))
            if not (is_whole and (units or pc.any(pc.match_substring_regex(text, r"^[(\x{2212}]")).as_py())):
                raise
        values, seen = self.amount_values(parts, place), self.units.setdefault(place.column, set())
        seen.update(parts.units.filter(values != 0).unique().drop_null().to_pylist())
        if len(mixed := amounts.distinct_units(seen)) > 1:
            rarest = min(units, key=lambda unit: pc.sum(pc.equal(parts.units, unit)).as_py())
            refuse(pc.equal(parts.units, rarest), f"is in a column that mixes {' and '.join(mixed)}. Use one unit.")
        return values

    def dates(self, text: pa.Array, place: Place) -> pa.Array:
        if pc.all(pc.match_substring_regex(text, r"^(\d{4}-\d\d-\d\d[^Mm]*|[\d,]*\.?\d*)$"), min_count=0).as_py():
            return text
        text = text.cast(pa.string())
        if place.is_typed:
            _refuse_half_converted(text)
        way, parts = self._way(text, place, "dates", text.is_valid()), pc.extract_regex(text, ANY_DATE)
        days = each_distinct(pc.struct_field(parts, "date"), lambda date: _iso_date(date, way))
        if (row := pc.index(pc.and_(parts.is_valid(), days.is_null()), True).as_py()) >= 0:
            raise NoSuchDay(row, "is no day of the calendar. Mend the cell.")
        times = each_distinct(pc.struct_field(parts, "time"), _iso_time)
        return pc.coalesce(pc.binary_join_element_wise(days, times, ""), text)

    def _way(
        self, text: pa.Array, place: Place, setting: str, matters: pa.Array, usual: str | None = None
    ) -> str | None:
        """Returns how a column is written: by the setting, else by its file, else by the table.

        None if it is no matter.
        """
        (shown, either), given = _evidence(text, setting), getattr(place.notation, setting)
        for way, row in sorted(shown.items(), key=lambda item: item[1]):
            if given and way != given:
                raise BadCell(row, f"does not fit the setting `{setting}`, which is {given}. Mend one of them.")
            known, cell = self._shown.setdefault((place, setting), (way, text[row].as_py()))
            if way != known:
                raise BadCell(row, f"is not written like {cell!r} above it. Write the column in one way.")
        if given or (place, setting) in self._shown:
            return given or self._shown[place, setting][0]
        if not pc.any(doubtful := pc.and_(either, matters)).as_py():
            return None
        if len(ways := self._in_whole_table(setting, place)) == 1:
            return next(iter(ways))
        if usual and not ways:
            return usual
        has_commas = (
            place.notation.doubt_points or self.met_decimal_commas or "comma" in set().union(*self._ways.values())
        )
        if setting == "decimal" and not (has_commas or pc.any(pc.match_substring(text, ",")).as_py()):
            return "point"
        choices = " or ".join(WAYS[setting])
        problem = f"{_DOUBTS[setting]}, and no other value shows which. Set `{setting}` to {choices}."
        raise BadCell(pc.index(doubtful, True).as_py(), problem)

    def _in_whole_table(self, setting: str, place: Place) -> set[str]:
        column, missing = place.column, place.notation.gaps
        if (setting, column) not in self._ways:
            found: dict[str, set[str]] = {name: set() for name in (column, *self._columns)}
            for cells in self._whole(list(found)):
                for name in (name for name in cells if is_text(cells[name])):
                    first, pattern = as_text(cells[name][:8], missing), ANY_NUMBER if setting == "decimal" else ANY_DATE
                    if _all_fit(first, pattern) or name == column:
                        found[name].update(_evidence(as_text(cells[name]), setting)[0])
                    if setting == "decimal" and not _all_fit(first, pattern) and _all_fit(first, amounts.AMOUNT):
                        found[name].update(_evidence(amounts.split(as_text(cells[name])).digits, setting)[0])
            self._ways |= {(setting, name): ways for name, ways in found.items()}
        return self._ways[setting, column]


def _all_fit(text: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(text, pattern), min_count=0).as_py()


def _refuse_half_converted(text: pa.Array) -> None:
    """A spreadsheet that expects the other order stores days up to the 12th as months, and leaves the rest as text."""
    stored, swappable = (pc.match_substring_regex(text, rf"^\d{{4}}-\d\d-{day}") for day in ("", "(0\\d|1[0-2])"))
    if pc.any(stored).as_py() and stored.equals(swappable):
        problem = "stands among stored dates, whose day and month may be swapped. Import the column again, as text."
        refuse(pc.match_substring_regex(text, f"^{NUMBERED_DATE}"), problem)


def _evidence(text: pa.Array, setting: str) -> tuple[dict[str, int], pa.Array]:
    """Returns, for each way, the first row that can be read in no other; and the cells that can be read in both."""
    fits = {way: pc.match_substring_regex(text, pattern) for way, pattern in _PATTERNS[setting].items()}
    either = pc.and_(*fits.values())
    rows = {way: pc.index(pc.and_not(own, either), True).as_py() for way, own in fits.items()}
    return {way: row for way, row in rows.items() if row >= 0}, either


def is_day(date: str) -> bool:
    """Whether the date of an `ANY_DATE` is in the calendar, read in one way or the other."""
    return any(_iso_date(date, way) for way in WAYS["dates"])


def _iso_date(date: str, way: str | None) -> str | None:
    words = re.findall(r"\w+", date.lower())
    first, second, third = (int(word) if word.isdigit() else _MONTHS.index(word[:3]) + 1 for word in words)
    if words[0].isdigit() and len(words[0]) == 4:
        parts = first, second, third
    else:
        month_first = not words[0].isdigit() or (words[1].isdigit() and way == "month_first")
        parts = (third, first, second) if month_first else (third, second, first)
    try:
        return datetime.date(*parts).isoformat()
    except ValueError:
        return None


def _iso_time(time: str) -> str:
    """Returns a time of day on the 24-hour clock, with a space before it."""
    if found := re.fullmatch(r"(?i)(0?[1-9]|1[0-2])(:[\d:.]+)?\s?([ap])m\b(.*)", time):
        time = f"{int(found[1]) % 12 + 12 * (found[3].lower() == 'p'):02}{found[2] or ''}{found[4]}"
    return time and f" {time}"
