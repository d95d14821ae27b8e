"""How a column spells its ids, in the two respects that software changes: leading zeros and letter case."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

_CASES: dict[str, tuple[Callable[[str], str], Callable[[pa.Array], pa.Array]]] = {
    "lower": (str.lower, pc.utf8_is_lower),
    "upper": (str.upper, pc.utf8_is_upper),
    "title": (str.title, pc.utf8_is_title),
}
# What a spreadsheet makes of a number: thousands separators, or the marks that keep it as text.
_SEPARATORS = ",.' \N{RIGHT SINGLE QUOTATION MARK}\N{NARROW NO-BREAK SPACE}"
_FORMATTED = f'[1-9][0-9]{{0,2}}([{_SEPARATORS}][0-9]{{3}})+|\'[0-9]+|="[0-9]+"'
_NUMBER = re.compile(f"[0-9]+|{_FORMATTED}")
_WIDEST = 24  # digits that an id is padded to


@dataclass(frozen=True)
class Spelling:
    """Holds no id, so an export may carry that of the users."""

    shortest: int = 0  # digits in the shortest number other than zero, or 0 if there is no number
    padded_widths: tuple[int, ...] = ()  # of the numbers with leading zeros
    padded_ids: int = 0  # a lower bound on the distinct numbers with leading zeros
    zero_widths: tuple[int, ...] = ()  # of the ids that are all zeros. They show no rule, as 0 may be a placeholder
    has_formatted: bool = False  # numbers such as 1,234
    has_letters: bool = False
    has_mixed_case: bool = False  # within one id
    cases: tuple[str, ...] = tuple(_CASES)  # those that all ids with letters are in
    word_lengths: tuple[int, ...] = ()  # of the ids with letters

    @classmethod
    def of(cls, texts: pa.Array | Sequence[str]) -> Self:
        texts = as_array(texts).drop_null()
        is_number = pc.ascii_is_decimal(texts)
        numbers = texts.filter(is_number)
        is_zero = pc.equal(pc.ascii_ltrim(numbers, "0"), "")
        zeros = numbers.filter(is_zero)
        numbers = numbers.filter(pc.invert(is_zero))
        padded = numbers.filter(pc.starts_with(numbers, "0")).unique()
        others = texts.filter(pc.invert(is_number)).unique()
        has_upper = pc.not_equal(pc.utf8_lower(others), others)
        has_lower = pc.not_equal(pc.utf8_upper(others), others)
        lettered = others.filter(pc.or_(has_upper, has_lower))
        return cls(
            shortest=pc.min(pc.binary_length(numbers)).as_py() or 0,
            padded_widths=_lengths(padded),
            padded_ids=len(padded),
            zero_widths=_lengths(zeros),
            has_formatted=bool(pc.any(pc.match_substring_regex(others, f"^({_FORMATTED})$")).as_py()),
            has_letters=len(lettered) > 0,
            has_mixed_case=bool(pc.any(pc.and_(has_upper, has_lower)).as_py()),
            cases=tuple(case for case, (_, is_in) in _CASES.items() if pc.all(is_in(lettered), min_count=0).as_py()),
            word_lengths=_lengths(lettered),
        )

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        tuples: dict[str, Any] = {key: tuple(value) for key, value in content.items() if isinstance(value, list)}
        return cls(**content | tuples)

    def __or__(self, other: "Spelling") -> "Spelling":
        """Returns the spelling of both columns' ids together."""
        return Spelling(
            shortest=min(filter(None, (self.shortest, other.shortest)), default=0),
            padded_widths=tuple(sorted({*self.padded_widths, *other.padded_widths})),
            padded_ids=max(self.padded_ids, other.padded_ids),
            zero_widths=tuple(sorted({*self.zero_widths, *other.zero_widths})),
            has_formatted=self.has_formatted or other.has_formatted,
            has_letters=self.has_letters or other.has_letters,
            has_mixed_case=self.has_mixed_case or other.has_mixed_case,
            cases=tuple(case for case in self.cases if case in other.cases),
            word_lengths=tuple(sorted({*self.word_lengths, *other.word_lengths})),
        )

    @property
    def width(self) -> int | None:
        """The digits that all numbers are padded to, which is 1 for plain ones. None if they follow no one rule."""
        width = max(self.padded_widths, default=1)
        return width if self.shortest >= width and not self.has_formatted else None

    @property
    def case(self) -> str | None:
        """The letter case of all ids, or None if they have no one case."""
        return self.cases[0] if self.has_letters and self.cases else None


def as_array(texts: pa.Array | Sequence[str]) -> pa.Array:
    return texts if isinstance(texts, pa.Array) else pa.array(texts, pa.string())


def merge_spellings(spellings: Iterable[Spelling]) -> Spelling:
    return functools.reduce(Spelling.__or__, spellings, Spelling())


def are_alike(spellings: Sequence[Spelling]) -> bool:
    """Returns False if one of the columns follows a rule that another breaks, as when it has lost its zeros."""
    merged = merge_spellings(spellings)
    differ_in_zeros = merged.width is None and any(spelling.width for spelling in spellings)
    differ_in_case = merged.case is None and any(spelling.case for spelling in spellings)
    differ_in_format = merged.has_formatted and not all(spelling.has_formatted for spelling in spellings)
    return not (differ_in_zeros or differ_in_case or differ_in_format or _may_differ_in_booleans(spellings))


def _may_differ_in_booleans(spellings: Sequence[Spelling]) -> bool:
    """Returns whether one column may have true or false where another has 0 or 1."""
    has_digits = [spelling.shortest == 1 or 1 in spelling.zero_widths for spelling in spellings]
    has_words = [bool({len("true"), len("false")} & set(spelling.word_lengths)) for spelling in spellings]
    return any(has_digits) and any(has_words) and not (all(has_digits) and all(has_words))


def are_numbers(texts: pa.Array) -> pa.Array:
    return pc.match_substring_regex(texts, f"^({_NUMBER.pattern})$")


def plain_number(text: str) -> str | None:
    """Returns the digits of a number without leading zeros or formatting, and None for any other id."""
    if not _NUMBER.fullmatch(text):
        return None
    digits = text if text.isdecimal() else re.sub("[^0-9]", "", text)
    return digits.lstrip("0") or "0"


def in_case(text: str, case: str) -> str:
    return _CASES[case][0](text)


def variants(text: str, spelling: Spelling | None) -> set[str]:
    """Returns the other ways in which a column of that `spelling`, or of any, might write an id."""
    number = plain_number(text)
    if number is None:
        return {in_case(text, case) for case in _CASES} - {text}
    widths = spelling.padded_widths if spelling else range(_WIDEST + 1)
    found = {number, *(number.zfill(width) for width in widths)}
    if len(number) <= _WIDEST and (spelling is None or spelling.has_formatted):
        found.add(f"{int(number):,}")
    return found - {text}


def _lengths(texts: pa.Array) -> tuple[int, ...]:
    return tuple(sorted(pc.utf8_length(texts).unique().to_pylist()))
