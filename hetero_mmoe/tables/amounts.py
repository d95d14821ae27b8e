"""Numbers with a currency, a percent sign or a unit: $1,200.50, (35) €, 36.6%, 735 days."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float64

_CODES = (
    "aed ars aud bgn brl cad chf clp cop czk dkk egp hkd huf idr ils isk kes kwd mxn myr ngn nok nzd pen php pkr "
    "pln qar ron rub sar sek sgd thb twd uah vnd zar kr zł kč ft lei tl rp rm fr r s/ руб грн"  # noqa: RUF001
)
_CURRENCIES = {
    "$": "usd us$ dollar",
    "€": "eur euro",
    "£": "gbp",
    "¥": "jpy cny rmb 円 元",
    "₹": "inr rs",
    "₩": "krw 원",
}
_CURRENCIES |= dict.fromkeys(_CODES.split(), "")
_MEASURES = {
    "%": "percent pct",
    "seconds": "s sec",
    "minutes": "min",
    "hours": "h hr stunde std heure hora",
    "days": "d tag jour día dia giorno giorni dag dagar dzień dni день дня дней 日 天",
    "weeks": "w wk woche semaine semana",
    "months": "mo mth monat mois mes meses mês mese mesi",
    "years": "y yr jahr an año ano anno anni",
} | dict.fromkeys(["kg", "g", "lb", "oz", "km", "m", "cm", "mm", "mi", "mile", "l", "ml", "kb", "mb", "gb", "tb"], "")
_SCALES = {"k": 1e3, "m": 1e6, "mn": 1e6, "mio": 1e6, "b": 1e9, "bn": 1e9}

_WORDS = "|".join(re.escape(word) for name, others in _CURRENCIES.items() for word in (name, *others.split()))
_SIGN = r"[-+\x{2212}\x{2013}]?"
AMOUNT = (
    rf"(?i)^(?P<sign>\(?{_SIGN})\pZ?(?P<before>[a-z]{{0,3}}\p{{Sc}}|%|(?:{_WORDS})\.?)?\pZ*(?P<inner>\(?{_SIGN})"
    r"(?P<digits>[.,]?\d(?:[\d.,'\x{2019}\pZ]*\d)?(?:e[-+]?\d+)?)(?:[.,]-+)?[)+]?\pZ?(?P<scale>(?:k|mn?|mio\.?|bn?)\b)?"
    r"\pZ?(?P<after>\p{Sc}|%|°\pL?|(?:sq\.? )?\pL[\pL/]*[23\p{Sc}]?\.?)?(?:\(s\))?"
    r"(?:(?:\pZ?/\pZ?| (?:per|pro|par|por) )(?P<per>\pL+)\.?| ago| 00:00:00)?(?P<end>[-)]?)$"
)
_ONE_NUMBER = r"^(?P<before>\D*)(?P<number>\d(?:[\d.,' ]*\d)?)(?P<after>\D*)$"
_FEW_FORMS = 16
_DIGITS_TO_ONES = bytes.maketrans(b"0123456789", b"1" * 10)


class Amounts(NamedTuple):
    """Both arrays are null where a cell is no amount."""

    digits: pa.Array  # with their marks as written, and no sign
    units: pa.Array  # by their usual names; empty for a bare number
    factors: Float64[np.ndarray, " rows"]  # of the sign, the percent sign, and a K or an M


def split(text: pa.Array) -> Amounts:
    numbers, forms = _separate_numbers(text)
    parts = _match(forms.dictionary)
    around = [pc.struct_field(parts, name) for name in ("sign", "before", "inner", "scale", "after", "per", "end")]
    wordings = pc.binary_join_element_wise(*around, "|").dictionary_encode()
    meanings = [_meaning(*wording.split("|")) for wording in wordings.dictionary.to_pylist()]
    meaning_of_cell = wordings.indices.take(forms.indices)
    units = pa.array([unit for unit, _ in meanings], pa.string()).take(meaning_of_cell)
    factors = pa.array([factor for _, factor in meanings], pa.float64()).take(meaning_of_cell)

    of_form = pc.struct_field(parts, "digits")
    leading_marks = pc.utf8_rtrim(of_form, "1").take(forms.indices)  # as in $.50
    digits = pc.coalesce(pc.binary_join_element_wise(leading_marks, numbers, ""), of_form.take(forms.indices))
    return Amounts(pc.if_else(units.is_valid(), digits, None), units, factors.to_numpy(zero_copy_only=False))


def measure_share(text: pa.Array) -> float:
    """Returns the share of the cells that are written like amounts. None may be null."""
    _, forms = _separate_numbers(text)
    return pc.mean(_match(forms.dictionary).is_valid().take(forms.indices)).as_py()


def _separate_numbers(text: pa.Array) -> tuple[pa.Array, pa.DictionaryArray]:
    """Returns each cell's number, and its form: the cell with a 1 in that place. So a column has few forms.

    A cell with no number, or with several, is its own form.
    """
    text = text.cast(pa.string())
    shapes = _replace_digits(text).dictionary_encode()  # a pattern is slow, and cells of one shape match it alike
    before, _, after = pc.extract_regex(shapes.dictionary, _ONE_NUMBER).flatten()
    forms = pc.binary_join_element_wise(before, after, "1")
    around = set("".join(forms.unique().drop_null().to_pylist())) - {"1"}
    forms = forms.take(shapes.indices)
    numbers = pc.if_else(forms.is_valid(), pc.utf8_trim(text, "".join(around)), None)
    return numbers, pc.coalesce(forms, text).dictionary_encode()


def _replace_digits(text: pa.Array) -> pa.Array:
    """Returns the cells with a 1 for each digit."""
    validity, offsets, data = text.buffers()
    ones = pa.py_buffer((data.to_pybytes() if data else b"").translate(_DIGITS_TO_ONES))
    return pa.Array.from_buffers(text.type, len(text), [validity, offsets, ones], offset=text.offset)


def _match(forms: pa.Array) -> pa.StructArray:
    """Arrow compiles `AMOUNT` anew in each call, which takes 10 ms. So the usual few forms are matched only once."""
    if len(forms) > _FEW_FORMS:
        return pc.extract_regex(forms, AMOUNT)
    return _match_few(tuple(forms.to_pylist()))


@functools.lru_cache(maxsize=1024)
def _match_few(forms: tuple[str, ...]) -> pa.StructArray:
    return pc.extract_regex(pa.array(forms, pa.string()), AMOUNT)


def _meaning(
    sign: str, before: str, inner: str, scale: str, after: str, per: str, end: str
) -> tuple[str | None, float]:
    """Returns the unit and the factor. A small m is millions only beside a currency: alone, it is metres."""
    is_scale = scale in ("", "k", "K", "M")
    first, second, scale, per = (word.rstrip(".").lower() for word in (before, after, scale, per))
    if not (is_scale or first or second):
        second, scale = scale, ""
    names = [_name(word) for word in (first, second) if word]
    if len(set(names)) > 1 and not all(map(is_currency, names)):
        return None, np.nan
    unit, is_negative = names[-1] if names else "", (sign + inner).strip("+") or end == "-"
    factor = (-1 if is_negative else 1) * _SCALES.get(scale, 1) / (100 if unit == "%" else 1)
    if not per:
        return unit, factor
    return f"{unit}/{_name(per).removesuffix('s')}" if unit else None, factor


def _name(word: str) -> str:
    """Gbps are no pounds."""
    found = _NAMES.get(_stem(word), word)
    return word if len(word) == 4 and word.endswith("ps") else found


def _stem(word: str) -> str:
    return re.sub(r"(?<=\w\w)s$|(?<=\w{3})(es|en|e)$", "", word)


_NAMES = {_stem(word): name for name, others in (_CURRENCIES | _MEASURES).items() for word in (name, *others.split())}


def is_currency(unit: str) -> bool:
    return unit in _CURRENCIES or pc.match_substring_regex(unit, r"\p{Sc}").as_py()


def is_known(unit: str) -> bool:
    return unit in _MEASURES or is_currency(unit)


def distinct_units(units: Iterable[str]) -> list[str]:
    """Returns the units that differ by more than a plural. A bare number has its column's unit, unless that scales."""
    found = {_stem(unit): unit for unit in sorted(units)}
    if not found.keys() & {"%", *_SCALES}:
        found.pop("", None)
    return [unit or "plain numbers" for unit in found.values()]


def usual_decimal(units: Iterable[str], digits: pa.Array) -> str | None:
    """Returns how to read $1,200 or 1.200 € where no cell shows it: money seldom has three decimals."""
    if not (money := [unit for unit in units if is_currency(unit)]):
        return None
    has_commas = pc.any(pc.match_substring(digits, ",")).as_py()
    is_price_of_fuel = money[0][0] in "$£¥₹" and pc.all(pc.match_substring_regex(digits, r"^\d\b")).as_py()
    return "point" if has_commas or is_price_of_fuel else "comma"
