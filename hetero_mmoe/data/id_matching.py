"""Compares a column's new ids with the known ones, and tells a changed spelling from ids that are really new.

A table is judged as a whole by `match_ids`. A request is too short for that, and an id must mean the same in every
request, so `KnownColumn.respell` judges each id by itself. docs/reference/files.md gives the reasons.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from hetero_mmoe.data.ids import fingerprint, positions
from hetero_mmoe.data.spelling import Spelling, are_numbers, as_array, in_case, plain_number, variants
from hetero_mmoe.errors import InputError

_ENOUGH_IDS = 3  # to show a rule. Fewer may be a coincidence
_LONG_ID = 6  # characters. Two ids of this length do not differ only in spelling by coincidence
_IDS_AT_A_TIME = 1 << 14
_HEXADECIMAL = re.compile(r"[-0-9a-fA-F]{16,}")  # such as a UUID, in which letter case means nothing
_TOKEN = re.compile(r"[-_0-9a-zA-Z]+")  # may be in base 62 or 64, where letter case tells ids apart
_BOOLEAN_SPELLINGS = (("false", "true"), ("0", "1"))


@dataclass(frozen=True)
class KnownColumn:
    """The ids that training met in one column."""

    ids: np.ndarray | None  # sorted, as `encode` gives them. None if they were not kept, as an export's users
    spelling: Spelling | None = None  # None if an older release did not record it
    is_user: bool = False
    names: Callable[[], pa.Array | Sequence[str]] = tuple  # gives the text of those ids whose text was kept
    encode: Callable[[pa.Array], np.ndarray] = fingerprint

    def has(self, texts: pa.Array | Sequence[str]) -> Bool[np.ndarray, " ids"]:
        if self.ids is None or not len(self.ids):
            return np.zeros(len(texts), bool)
        return positions(self.ids, self.encode(as_array(texts))) >= 0

    @functools.cached_property
    def boolean_renames(self) -> dict[str, str]:
        """If all known ids are booleans in one spelling: the way there from the other. Otherwise it is empty."""
        if self.ids is None or self.is_user or not 0 < len(self.ids) <= 2:
            return {}
        for spelling, other in itertools.permutations(_BOOLEAN_SPELLINGS):
            if self.has(spelling).sum() == len(self.ids):
                return dict(zip(other, spelling, strict=True))
        return {}

    def respell(self, texts: pa.Array) -> pa.Array:
        """Returns a request's ids, with those that break the rule of all known ids spelled by that rule."""
        if self.boolean_renames:
            texts = pa.array([self.boolean_renames.get(cell, cell) for cell in texts.to_pylist()], texts.type)
        if self.spelling is None:
            return texts
        cells = texts.to_pylist()
        renames = self.renames_by_rule(list(set(cells) - {None}), self.spelling)
        # 1.234 may be a grouped number, but then 1.000 was read as 1.
        renames = {old: new for old, new in renames.items() if not _has_points(old)}
        if not renames:
            return texts
        is_known = self.has(list(renames.values()))
        renames = {
            old: new for (old, new), known in zip(renames.items(), is_known, strict=True) if known or self.is_safe(old)
        }
        return pa.array([renames.get(cell, cell) for cell in cells], texts.type)

    def renames_by_rule(self, texts: Sequence[str], spelling: Spelling) -> dict[str, str]:
        """Returns the unknown ids that break the rules of `spelling`, each with its spelling by those rules."""
        width = spelling.width
        case = spelling.case
        if self.is_user and 0 < spelling.padded_ids < _ENOUGH_IDS:
            width = None
        if _keep_rules(texts, width, case):
            return {}
        renames = {}
        for text in texts:
            number = plain_number(text)
            if number is not None:
                renames[text] = number.zfill(width) if width else text
            elif case and len(text) >= self.shortest_word:
                renames[text] = in_case(text, case)
        changed = [old for old, new in renames.items() if old != new]
        if not changed:
            return {}
        return {old: renames[old] for old, is_known in zip(changed, self.has(changed), strict=True) if not is_known}

    @property
    def shortest_word(self) -> int:
        """The length from which on an id may change case. A counter of users in base 62 goes on from z to A."""
        return 2 if self.is_user else 1

    def is_safe(self, text: str) -> bool:
        """Returns whether to respell an id although no known id confirms it, so that a new user has one history.

        It holds for every id that a known one could confirm. So an export, which lacks them, agrees with its workdir.
        """
        if not (self.is_user or self.ids is None):
            return False
        spelling = self.spelling or Spelling()
        number = plain_number(text)
        if number == "0":
            return spelling.width in spelling.zero_widths and len(text) not in spelling.zero_widths
        if number is not None:
            return not _has_points(text)
        if _HEXADECIMAL.fullmatch(text) or not _TOKEN.fullmatch(text):
            return True
        return len(text) in spelling.word_lengths  # a token of another length is of a new scheme


class Match(NamedTuple):
    renames: dict[str, str]  # from the table's spelling to the known one
    notices: list[str]


def match_ids(texts: pa.Array | Sequence[str], known: KnownColumn, place: str, reference: str, overrule: str) -> Match:
    """Matches the distinct ids of a table's column to the known ones, or refuses them if that would be a guess.

    For the messages, `place` names the column and its file, and `reference` where the known ids are from.
    `overrule` says what to write to have the ids taken as they are.
    """
    texts = as_array(texts)
    has_letters = pc.not_equal(pc.utf8_lower(texts), pc.utf8_upper(texts))
    words = texts.filter(pc.and_(has_letters, pc.greater_equal(pc.utf8_length(texts), known.shortest_word)))
    match = _match_booleans(texts, known, place, reference)
    for kind in filter(len, (texts.filter(are_numbers(texts)), words)):
        comparison = _Comparison(kind, known, reference)
        try:
            renames = comparison.renames()
        except _Ambiguous as ambiguous:
            raise InputError(
                f"{place}: {ambiguous} Export the column again as text, spelled as in {reference}. "
                f"If these are other ids, {overrule}."
            ) from None
        match.renames.update(renames)
        match.notices.extend(f"{place}: {notice}" for notice in comparison.notices(renames))
    return match


def _match_booleans(texts: pa.Array, known: KnownColumn, place: str, reference: str) -> Match:
    """Matches 0 and 1 to false and true, or the reverse."""
    renames = {old: new for old, new in known.boolean_renames.items() if pc.index(texts, old).as_py() >= 0}
    if not renames:
        return Match({}, [])
    pairs = " and ".join(f"{old!r} for {new!r}" for old, new in renames.items())
    return Match(renames, [f"{place}: booleans are written unlike in {reference} ({pairs}). They are matched."])


class _Ambiguous(Exception):
    pass


class _Comparison:
    """A table's distinct ids of one kind, numbers or words, beside the known ones.

    An unknown id's readings are the known ids that differ from it only in spelling.
    """

    def __init__(self, texts: pa.Array, known: KnownColumn, reference: str) -> None:
        self._known = known
        self._reference = reference
        self._are_numbers = plain_number(texts[0].as_py()) is not None
        spelling = Spelling.of(texts)
        self._is_uniform = bool(spelling.width if self._are_numbers else spelling.case)
        is_known = np.concatenate([known.has(batch) for batch in _batches(texts)])
        self._texts = texts
        self._met = texts.filter(is_known)
        self._new = texts.filter(~is_known)
        self._readings = self._find_readings(self._new)

    def renames(self) -> dict[str, str]:
        spelling = self._known.spelling or self._infer_spelling()
        by_rule: dict[str, str] = {}
        for batch in _batches(self._new):
            by_rule |= self._known.renames_by_rule(batch.to_pylist(), spelling)
        renames = self._follow_rule(by_rule) if by_rule else self._follow_evidence()
        with_points = {old: new for old, new in renames.items() if _has_points(old)}
        if with_points:
            raise _Ambiguous(f"{self._name_change(with_points)}, and with points 1.000 cannot be told from 1.")
        return renames

    def notices(self, renames: dict[str, str]) -> list[str]:
        """A store keeps these, so they quote no user."""
        notices = []
        if renames:
            change = self._name_change(renames, with_example=not self._known.is_user)
            notices.append(f"{change}. They are matched to that spelling.")
        left = len(self._readings.keys() - renames.keys())
        if left:
            respect = "leading zeros" if self._are_numbers else "letter case"
            notices.append(
                f"ids that differ only in {respect} from those of {self._reference} count as new ({left:,} distinct), "
                "since the column as a whole shows no such change."
            )
        return notices

    def _follow_rule(self, renames: dict[str, str]) -> dict[str, str]:
        """Decides on the ids that break a rule which all known ids follow."""
        if renames.keys().isdisjoint(self._readings):
            renames = {old: new for old, new in renames.items() if self._known.is_safe(old)}
        if self._is_uniform:
            return renames
        doubtful = {old: new for old, new in renames.items() if self._may_be_coincidence(old)}
        if len(doubtful) < _ENOUGH_IDS:
            return {old: new for old, new in renames.items() if old not in doubtful}
        if pc.any(pc.is_in(self._texts, as_array(list(doubtful.values())))).as_py():
            raise _Ambiguous(f"{self._name_change(doubtful)}, but the column also has some in both spellings.")
        return renames

    def _follow_evidence(self) -> dict[str, str]:
        """Decides where the known ids follow no rule. A conversion leaves a column in one spelling, and hits many."""
        is_formatted = self._are_numbers and not all(map(str.isdecimal, self._readings))
        if not (self._is_uniform or is_formatted):
            return {}
        renames = {old: readings[0] for old, readings in self._readings.items()}
        several = {old: readings for old, readings in self._readings.items() if len(readings) > 1}
        if not several and len(renames) < _ENOUGH_IDS:
            return {}
        several |= {text: [text, *others] for text, others in self._find_readings(self._met).items()}
        if several:
            text, readings = next(iter(several.items()))
            raise _Ambiguous(f"{self._name_change(renames)}, and {text!r} could be {' or '.join(map(repr, readings))}.")
        if self._known.is_user and len(renames) <= len(self._met) and not is_formatted:
            raise _Ambiguous(f"{self._name_change(renames)}, or else they are new users.")
        return renames

    def _find_readings(self, texts: pa.Array) -> dict[str, list[str]]:
        """Looks up each id's variants by their fingerprints. A mix of cases can be found only among the names."""
        by_lower_case = defaultdict(set)
        if len(texts) and not self._are_numbers:
            names = as_array(self._known.names())
            for name in names.filter(pc.is_in(pc.utf8_lower(names), pc.utf8_lower(texts))).to_pylist():
                by_lower_case[name.lower()].add(name)
        readings = defaultdict(list)
        for batch in _batches(texts):
            pairs = []
            for text in batch.to_pylist():
                others = variants(text, self._known.spelling) | by_lower_case.get(text.lower(), set())
                pairs += [(text, other) for other in sorted(others - {text})]
            for found in np.flatnonzero(self._known.has([other for _, other in pairs])):
                text, reading = pairs[found]
                readings[text].append(reading)
        return dict(readings)

    def _infer_spelling(self) -> Spelling:
        """Returns the spelling of the known ids that the table's lead to. It has no rule if those are too few."""
        if len(self._readings) < _ENOUGH_IDS:
            return Spelling()
        return Spelling.of(self._met) | Spelling.of([text for texts in self._readings.values() for text in texts])

    def _may_be_coincidence(self, text: str) -> bool:
        means_the_same = not text.isdecimal() if self._are_numbers else _HEXADECIMAL.fullmatch(text)
        return not means_the_same and (self._known.is_user or len(plain_number(text) or text) < _LONG_ID)

    def _name_change(self, renames: dict[str, str], with_example: bool = True) -> str:
        old = min(renames.keys() & self._readings.keys() or renames)
        new = renames[old]
        if not self._are_numbers:
            change = "have another letter case than in"
        elif not (old + new).isdecimal():
            change = "have other thousands separators or marks than in"
        elif len(old) < len(new):
            change = "have lost the leading zeros that they have in"
        else:
            change = "have leading zeros that they lack in"
        example = f", such as {old!r} for {new!r}" if with_example else ""
        return f"ids {change} {self._reference} ({len(renames):,} distinct{example})"


def _batches(texts: pa.Array) -> Iterator[pa.Array]:
    return (texts[start : start + _IDS_AT_A_TIME] for start in range(0, len(texts), _IDS_AT_A_TIME))


def _keep_rules(texts: Sequence[str], width: int | None, case: str | None) -> bool:
    """Returns True if no id can need another spelling. It spares the usual request a look at each id."""
    lines = "\n".join(["", *texts, ""])
    if case and in_case(lines, case) != lines:
        return False
    return not (width and _find_irregular_number(width).search(lines))


@functools.cache
def _find_irregular_number(width: int) -> re.Pattern[str]:
    """Matches a line that may be a number, unless that is plain digits which are padded to just `width`."""
    regular = f"[0-9]{{{width}}}|[1-9][0-9]{{{width},}}"
    return re.compile(f"\n(?!(?:{regular})\n)[^a-zA-Z\n]+(?=\n)")


def _has_points(text: str) -> bool:
    return "." in text and plain_number(text) is not None
