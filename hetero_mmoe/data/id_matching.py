"""Compares a column's new ids with the known ones, and tells a changed spelling from ids that are really new.

docs/ids.md has the rules. A table is judged as a whole by `match_ids`. A request is too short for that, and an id
must mean the same in every request, so `KnownColumn.respell` judges each id by itself.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool

from hetero_mmoe.data.ids import fingerprint, positions
from hetero_mmoe.data.spelling import Spelling, in_case, plain_number, variants
from hetero_mmoe.errors import InputError

_ENOUGH_IDS = 3  # to show a rule. Fewer may be a coincidence
_LONG_ID = 6  # characters. Two ids of this length do not differ only in spelling by coincidence
_IDS_AT_A_TIME = 1 << 14
_HEXADECIMAL = re.compile(r"[-0-9a-fA-F]{16,}")  # such as a UUID, in which letter case means nothing


@dataclass(frozen=True)
class KnownColumn:
    """The ids that training met in one column."""

    ids: np.ndarray | None  # sorted, as `encode` gives them. None if they were not kept, as an export's users
    spelling: Spelling | None = None  # None if an older release did not record it
    is_user: bool = False
    names: Callable[[], Sequence[str]] = tuple  # gives the text of those ids whose text was kept
    encode: Callable[[pa.Array], np.ndarray] = fingerprint

    def has(self, texts: pa.Array | Sequence[str]) -> Bool[np.ndarray, " ids"]:
        if self.ids is None or not len(self.ids):
            return np.zeros(len(texts), bool)
        texts = texts if isinstance(texts, pa.Array) else pa.array(texts, pa.string())
        return positions(self.ids, self.encode(texts)) >= 0

    def respell(self, texts: pa.Array) -> pa.Array:
        """Returns a request's ids, with those that break the rule of all known ids spelled by that rule."""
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
        renames = {}
        for text in texts:
            number = plain_number(text)
            if number is not None:
                renames[text] = number.zfill(width) if width else text
            elif case and self.may_change_case(text):
                renames[text] = in_case(text, case)
        changed = [old for old, new in renames.items() if old != new]
        if not changed:
            return {}
        return {old: renames[old] for old, is_known in zip(changed, self.has(changed), strict=True) if not is_known}

    def may_change_case(self, text: str) -> bool:
        """A user of one letter keeps its case, since a counter in base 62 goes on from z to A."""
        return text.lower() != text.upper() and (len(text) > 1 or not self.is_user)

    def is_safe(self, text: str) -> bool:
        """Returns whether to respell an id although no known id confirms it, so that a new user has one history."""
        if not (self.is_user or self.ids is None):
            return False
        number = plain_number(text)
        if number is not None:
            return number != "0" and not _has_points(text)
        has_one_case = text.isupper() or text.islower()
        return bool(_HEXADECIMAL.fullmatch(text)) or (self.ids is None and has_one_case)


class Match(NamedTuple):
    renames: dict[str, str]  # from the table's spelling to the known one
    notices: list[str]


def match_ids(texts: Sequence[str], known: KnownColumn, place: str, reference: str, overrule: str) -> Match:
    """Matches the distinct ids of a table's column to the known ones, or refuses them if that would be a guess.

    For the messages, `place` names the column and its file, and `reference` where the known ids are from.
    `overrule` says what to write to have the ids taken as they are.
    """
    numbers = [text for text in texts if plain_number(text) is not None]
    words = [text for text in texts if known.may_change_case(text)]
    match = Match({}, [])
    for kind in filter(None, (numbers, words)):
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


class _Ambiguous(Exception):
    pass


class _Comparison:
    """A table's distinct ids of one kind, numbers or words, beside the known ones."""

    def __init__(self, texts: list[str], known: KnownColumn, reference: str) -> None:
        self._texts = texts
        self._known = known
        self._reference = reference
        self._are_numbers = plain_number(texts[0]) is not None
        is_known = known.has(texts)
        self._met = [text for text, met in zip(texts, is_known, strict=True) if met]
        self._new = [text for text, met in zip(texts, is_known, strict=True) if not met]
        self._readings = self._known_variants(self._new)

    def renames(self) -> dict[str, str]:
        spelling = self._known.spelling or self._inferred_spelling()
        by_rule = self._known.renames_by_rule(self._new, spelling) if spelling else {}
        renames = self._follow_rule(by_rule) if by_rule else self._follow_evidence()
        with_points = [old for old in renames if _has_points(old)]
        if with_points:
            raise _Ambiguous(f"{self._change(renames, with_points)}, and with points 1.000 cannot be told from 1.")
        return renames

    def notices(self, renames: dict[str, str]) -> list[str]:
        notices = []
        if renames:
            notices.append(f"{self._change(renames, list(renames), stored=True)}, and are read as they are there.")
        left = {old: readings[0] for old, readings in self._readings.items() if old not in renames}
        if left:
            respect = "leading zeros" if self._are_numbers else "letter case"
            notices.append(f"{len(left):,} ids count as new, though {self._reference} has them but for {respect}.")
        return notices

    def _follow_rule(self, renames: dict[str, str]) -> dict[str, str]:
        """Decides on the ids that break a rule which all known ids follow."""
        if not any(new in self._readings.get(old, ()) for old, new in renames.items()):
            renames = {old: new for old, new in renames.items() if self._known.is_safe(old)}
        doubtful = [old for old in renames if not self._is_no_coincidence(old)]
        if not self._is_uniform():
            if len(doubtful) < _ENOUGH_IDS:
                return {old: new for old, new in renames.items() if old not in doubtful}
            present = set(self._texts)
            twins = [old for old in doubtful if renames[old] in present]
            if twins:
                raise _Ambiguous(f"{self._change(renames, twins)}, but the column has them in both spellings.")
        return renames

    def _follow_evidence(self) -> dict[str, str]:
        """Decides where the known ids follow no rule. A conversion leaves a column in one spelling, and hits many."""
        is_formatted = self._are_numbers and not all(map(str.isdecimal, self._readings))
        if not (self._is_uniform() or is_formatted):
            return {}
        renames = {old: readings[0] for old, readings in self._readings.items()}
        several = {old: readings for old, readings in self._readings.items() if len(readings) > 1}
        if not several and len(renames) < _ENOUGH_IDS:
            return {}
        several |= {text: [text, *others] for text, others in self._known_variants(self._met).items()}
        if several:
            text, readings = next(iter(several.items()))
            raise _Ambiguous(
                f"{self._change(renames, list(renames))}, and {text!r} could be {' or '.join(map(repr, readings))}."
            )
        if self._known.is_user and len(renames) <= len(self._met) and not is_formatted:
            raise _Ambiguous(f"{self._change(renames, list(renames))}, or else they are new users.")
        return renames

    def _known_variants(self, texts: list[str]) -> dict[str, list[str]]:
        """Returns the ids that differ from known ones only in spelling, each with those."""
        named = defaultdict(set)
        if texts and not self._are_numbers:  # a mix of cases cannot be guessed
            for name in self._known.names():
                named[name.lower()].add(name)
        found = defaultdict(list)
        for start in range(0, len(texts), _IDS_AT_A_TIME):
            pairs = [
                (text, variant)
                for text in texts[start : start + _IDS_AT_A_TIME]
                for variant in sorted(variants(text, self._known.spelling) | (named[text.lower()] - {text}))
            ]
            for pair in np.flatnonzero(self._known.has([variant for _, variant in pairs])):
                text, variant = pairs[pair]
                found[text].append(variant)
        return dict(found)

    def _inferred_spelling(self) -> Spelling | None:
        """Returns the spelling of the known ids that the table's lead to, if those are enough to go by."""
        if len(self._readings) < _ENOUGH_IDS:
            return None
        return Spelling.of([*self._met, *(text for readings in self._readings.values() for text in readings)])

    def _is_uniform(self) -> bool:
        spelling = Spelling.of(self._texts)
        return bool(spelling.width if self._are_numbers else spelling.case)

    def _is_no_coincidence(self, text: str) -> bool:
        if self._are_numbers and not text.isdecimal():
            return True
        if not self._are_numbers and _HEXADECIMAL.fullmatch(text):
            return True
        return not self._known.is_user and len(plain_number(text) or text) >= _LONG_ID

    def _change(self, renames: dict[str, str], among: list[str], stored: bool = False) -> str:
        """Names the change of spelling. A notice may be `stored`, so it quotes no user."""
        old = next((text for text in among if text in self._readings), among[0])
        new = renames[old]
        if not self._are_numbers:
            change = "have another letter case than in"
        elif not (old + new).isdecimal():
            change = "have other thousands separators or marks than in"
        elif len(old) < len(new):
            change = "have lost the leading zeros that they have in"
        else:
            change = "have leading zeros that they lack in"
        example = "" if stored and self._known.is_user else f" ({old!r} for {new!r})"
        return f"{len(among):,} ids {change} {self._reference}{example}"


def _has_points(text: str) -> bool:
    return "." in text and plain_number(text) is not None
