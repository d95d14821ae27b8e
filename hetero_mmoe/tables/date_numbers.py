"""Numbers that may be dates: 202411, 241015, 26042024, a spreadsheet's day number, or an epoch time.

An honest quantity can look like any of them, so a column is dates only where its name and its values agree.
"""

import numpy as np
from jaxtyping import Float

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import column_names

Numbers = Float[np.ndarray, " rows"]

_DAY = 86_400  # in seconds
_SPREADSHEET = "a spreadsheet's day numbers"
_DAYS_BEFORE_1970 = 25_569  # as spreadsheets count
_EPOCHS = {"epoch seconds": 1, "epoch milliseconds": 10**3, "epoch microseconds": 10**6, "epoch nanoseconds": 10**9}
_WITH_CENTURY = ("YYYYMM", "MMYYYY", "YYYYMMDD", "DDMMYYYY", "MMDDYYYY", "YYYYMMDDhh")
_WITHOUT_CENTURY = ("YYMMDD", "DDMMYY", "MMDDYY")
_FORMATS = (*_WITH_CENTURY, *_WITHOUT_CENTURY, _SPREADSHEET, *_EPOCHS)
_ORDERS: dict[str, tuple[str, ...]] = {"day_first": ("DDMMYYYY", "DDMMYY"), "month_first": ("MMDDYYYY", "MMDDYY")}
_GAPS = (0, -1, 999_999, 99_999_999)
_SMALLEST = 10_000  # years, and counts of days, are below it
_FIRST_YEAR = 1940  # of those that two digits can stand for
_MOST_SLIPS, _FEW_VALUES, _MOST_DAYS_BY_CHANCE = 0.02, 10, 20


def find_format(name: str, values: Numbers, order: str | None) -> str | None:
    """Returns the format of a column's dates, or None if it holds quantities. `order` is the setting `dates`."""
    distinct = _distinct(values)
    if not len(distinct) or np.median(distinct) < _SMALLEST:
        return None
    formats = _fitting_formats(distinct)
    opening = f"{name!r} has values such as {distinct[len(distinct) // 2]:.0f}"
    as_numbers = "If they are quantities, name the column under `numeric`, and if they are codes, under `categorical`."
    if not column_names.names_a_date(name):
        if not (formats and column_names.hints_at_a_date(name)):
            return None
        if set(formats) <= {*_WITHOUT_CENTURY, _SPREADSHEET}:  # too many other numbers look like these
            if len(distinct) < _FEW_VALUES:
                return None
            raise InputError(
                f"{opening}, which may be dates, as {formats[0]}. If so, end its name with `_date`. {as_numbers}"
            )
    if not formats:
        raise InputError(
            f"{opening}. It is named like a date, but they are in no known format. "
            f"If they are dates, write them like 2024-04-26. {as_numbers}"
        )
    formats = _likeliest(formats, distinct, _ORDERS.get(order or "", ()))
    if len(formats) > 1:
        orders = [order for order, ordered in _ORDERS.items() if set(ordered) & set(formats)]
        advice = "Write them like 2024-04-26"
        if orders:
            advice += f", or set `dates` to {' or '.join(orders)}"
        raise InputError(f"{opening}, which may be dates as {' or '.join(formats)}. {advice}. {as_numbers}")
    return formats[0]


def find_format_of_known_dates(values: Numbers, usual: str | None, order: str | None) -> str | None:
    """Returns the format of a column that must be dates, or None. Where several fit, the `usual` one is taken."""
    distinct = _distinct(values)
    if not len(distinct):
        return usual
    preferred = _ORDERS.get(order or "", ())
    if usual and not (preferred and usual.startswith(("DDMM", "MMDD"))):
        preferred = (usual,)
    formats = _likeliest(_fitting_formats(distinct, usual), distinct, preferred)
    return formats[0] if len(formats) == 1 else None


def to_seconds(values: Numbers, date_format: str) -> Numbers:
    """Returns seconds since 1970, and NaN for a number that is no date in this format."""
    values = np.where(is_filled(values), values, np.nan).astype(float)
    if date_format == _SPREADSHEET:
        seconds = (values - _DAYS_BEFORE_1970) * _DAY
        return np.where((values > 1000) & (seconds < _start_of(2101)), seconds, np.nan)
    if date_format in _EPOCHS:
        seconds = values / _EPOCHS[date_format]
        return np.where((seconds > _start_of(1973)) & (seconds < _start_of(2101)), seconds, np.nan)
    return _from_digits(values, date_format)


def is_filled(values: Numbers) -> np.ndarray:
    """Returns which cells are neither empty, nor what a column of integers has in place of a gap."""
    return np.isfinite(values) & ~np.isin(values, _GAPS)


def _distinct(values: Numbers) -> Numbers:
    return np.unique(values[is_filled(values)]).astype(float)


def _start_of(year: int) -> int:
    return int(np.datetime64(str(year), "s").astype(int))


def _from_digits(values: Numbers, layout: str) -> Numbers:
    """Reads by arithmetic, so that a date which has lost its leading zero is read too."""
    is_whole = (values > 0) & (values < 10 ** len(layout)) & (values == np.floor(values))
    whole = np.where(is_whole, values, 0).astype(np.int64)

    def field(letter: str, default: int = 0) -> np.ndarray:
        if letter not in layout:
            return np.full(len(whole), default)
        digits_after = len(layout) - 1 - layout.rindex(letter)
        return whole // 10**digits_after % 10 ** layout.count(letter)

    year = field("Y")
    if layout in _WITHOUT_CENTURY:
        year = _FIRST_YEAR + (year - _FIRST_YEAR) % 100
    month = ((year - 1970) * 12 + field("M") - 1).astype("datetime64[M]")
    day = month.astype("datetime64[D]") + (field("D", default=1) - 1) * np.timedelta64(1, "D")
    is_date = is_whole & (year >= 1900) & (year <= 2100) & (field("M") >= 1) & (field("M") <= 12)
    is_date &= (day.astype("datetime64[M]") == month) & (field("h") < 24)
    return np.where(is_date, day.astype(float) * _DAY + field("h") * 3600, np.nan)


def _fitting_formats(distinct: Numbers, usual: str | None = None) -> list[str]:
    """Any number is some day or second, so those formats must also give dates of our time, unless they are usual."""
    found = []
    for date_format in _FORMATS:
        seconds = to_seconds(distinct, date_format)
        dates = seconds[~np.isnan(seconds)]
        slips = len(distinct) - len(dates)
        if not len(dates) or slips > max(_MOST_SLIPS * len(dates), len(dates) >= _FEW_VALUES):
            continue
        is_count = date_format == _SPREADSHEET or date_format in _EPOCHS
        if is_count and date_format != usual and not _are_of_our_time(dates):
            continue
        found.append(date_format)
    return found


def _are_of_our_time(seconds: Numbers) -> bool:
    early, middle, late = np.quantile(seconds, [_MOST_SLIPS, 0.5, 1 - _MOST_SLIPS])
    return early > _start_of(1925) and _start_of(1965) < middle < _start_of(2040) and late < _start_of(2060)


def _likeliest(formats: list[str], distinct: Numbers, preferred: tuple[str, ...]) -> list[str]:
    """Dates fall on all days of the month. Read the wrong way round, they have only as many days as they had years."""
    days = {x: _count_days_of_month(to_seconds(distinct, x)) for x in formats if "DD" in x}
    most = max(days.values(), default=0)
    if most > _MOST_DAYS_BY_CHANCE:
        formats = [x for x in formats if days.get(x, most) > most * 2 / 3]
    for choices in (preferred, _WITH_CENTURY):
        formats = [x for x in formats if x in choices] or formats
    return formats


def _count_days_of_month(seconds: Numbers) -> int:
    days = (seconds[~np.isnan(seconds)] // _DAY).astype("datetime64[D]")
    return len(np.unique(days - days.astype("datetime64[M]")))
