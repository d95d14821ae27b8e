"""Stable 64-bit fingerprints of ids."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import xxhash
from jaxtyping import Int64, UInt32, UInt64

from hetero_mmoe.tables.cells import as_id

MISSING = 0
_FEW = 1000  # texts, as in a request. Python makes those distinct sooner than Arrow does


class IdTexts(dict[int, str]):
    """The texts of ids, by fingerprint. A reader of rows fills it, if it is given `add` as its `on_names`."""

    def add(self, fingerprints: UInt64[np.ndarray, " ids"], texts: pa.Array) -> None:
        self.update(zip(fingerprints.tolist(), texts.to_pylist(), strict=True))


def fingerprint(texts: pa.Array) -> UInt64[np.ndarray, " rows"]:
    """XXH3 of each canonical text: the same in every process and release. A null gives MISSING."""
    if len(texts) <= _FEW:
        cells = texts.to_pylist()
        hashes = {x: MISSING if x is None else xxhash.xxh3_64_intdigest(x.encode()) or 1 for x in set(cells)}
        return np.fromiter(map(hashes.__getitem__, cells), np.uint64, len(cells))
    coded = texts.dictionary_encode()
    distinct = coded.dictionary.cast(pa.large_binary()).to_pylist()
    return decode(coded, np.array([xxhash.xxh3_64_intdigest(text) or 1 for text in distinct], np.uint64))


def decode(coded: pa.DictionaryArray, distinct: UInt64[np.ndarray, " ids"]) -> UInt64[np.ndarray, " rows"]:
    """Returns each row's fingerprint, given those of the dictionary."""
    return np.append(distinct, np.uint64(MISSING))[coded.indices.fill_null(len(distinct)).to_numpy()]


def of_texts(texts: Sequence[str]) -> UInt64[np.ndarray, " ids"]:
    """Returns the fingerprints of ids as a description spells them."""
    return fingerprint(as_id(pa.array(texts, pa.string())))


def positions(known: UInt64[np.ndarray, " ids"], wanted: UInt64[np.ndarray, "*shape"]) -> Int64[np.ndarray, "*shape"]:
    """Returns where each id is among the sorted `known` ones, or -1 if it is not there."""
    at = known.searchsorted(wanted)
    return np.where(known.take(at, mode="clip") == wanted, at, -1)


def halves(fingerprints: UInt64[np.ndarray, "*shape"]) -> UInt32[np.ndarray, "*shape 2"]:
    """The low and the high half, because devices have no 64-bit integers."""
    return np.ascontiguousarray(fingerprints, "<u8")[..., None].view("<u4")
