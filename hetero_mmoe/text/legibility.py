"""Tells the texts that a model cannot read, from what its tokenizer makes of them.

A model that never learned a script has only the unknown token for its words, or spells them letter by letter.
"""

import functools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Bool, UInt64

_CHARACTERS_JUDGED = 500  # of each text
_FEWEST_WORDS = 200
_DROPPED = ("M", "Z", "Cc", "Cf")  # categories of Unicode


class Legibility:
    def __init__(self, tokenizer: Any, vocabulary: dict[str, Any]) -> None:
        """`vocabulary` is the `model` of tokenizer.json, which names the unknown token by its text or its id."""
        self._tokenizer = tokenizer
        unknown = vocabulary.get("unk_token")
        self._unknown_id = tokenizer.token_to_id(unknown) if unknown else vocabulary.get("unk_id")
        self._vocabulary = vocabulary.get("vocab", ())
        self._letters_read_in = functools.cache(self._count_letters_read)

    def is_unread(self, texts: Sequence[str]) -> Bool[np.ndarray, " texts"]:
        """Returns whether the model reads at most half of each text's letters."""
        starts = [text[:_CHARACTERS_JUDGED] for text in texts]
        encodings = self._tokenizer.encode_batch(starts, add_special_tokens=False, truncation=None)
        read = np.array([sum(map(self._letters_read_in, encoding.ids)) for encoding in encodings])
        letters = np.array([len(_letters(text)) for text in starts])
        return (letters > 0) & (2 * read <= letters)

    def hash_readings(self, texts: Sequence[str]) -> UInt64[np.ndarray, "texts 2"]:
        """Returns a hash of each text's tokens and one of its characters. Both are 0 unless a token is unknown."""
        hashes = np.zeros((len(texts), 2), np.uint64)
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False, truncation=None)
        for row, encoding in enumerate(encodings):
            if self._unknown_id in encoding.ids:
                hashes[row, 0] = xxhash.xxh3_64_intdigest(np.array(encoding.ids).tobytes())
                hashes[row, 1] = xxhash.xxh3_64_intdigest(_bare(texts[row]).encode())
        return hashes

    def _count_letters_read(self, token_id: int) -> int:
        if token_id == self._unknown_id:
            return 0
        token = self._tokenizer.decode([token_id]).removeprefix("##").strip()
        letters = _letters(token)
        is_spelled = len(unicodedata.normalize("NFKD", token)) == len(letters) == 1
        if is_spelled and not _stands_alone(letters[0]) and _script(letters[0]) not in self._learned_scripts:
            return 0
        return len(letters)

    @functools.cached_property
    def _learned_scripts(self) -> set[str]:
        """The scripts in which the model knows many words. It spells a rare word there too, as it does in English."""
        tokens = (entry if isinstance(entry, str) else entry[0] for entry in self._vocabulary)  # Unigram has scores
        pieces = (token.lstrip("#\N{LOWER ONE EIGHTH BLOCK}") for token in tokens)
        counts = Counter(_script(piece[0]) for piece in pieces if len(piece) > 1 and not piece[0].isascii())
        return {script for script, count in counts.items() if count >= _FEWEST_WORDS}


def are_confused(hashes: UInt64[np.ndarray, "texts 2"]) -> Bool[np.ndarray, " texts"]:
    """Returns whether each text has the tokens of one with other characters, given `Legibility.hash_readings`."""
    tokens, meanings = np.unique(np.unique(hashes, axis=0)[:, 0], return_counts=True)
    return np.isin(hashes[:, 0], tokens[meanings > 1])


def _bare(text: str) -> str:
    """Returns a text without what tokenizers drop on purpose: letter case, accents, spaces and control characters."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(character for character in decomposed if not unicodedata.category(character).startswith(_DROPPED))


def _letters(text: str) -> list[str]:
    """Emoji count as letters. Korean syllables are taken apart, since some tokenizers do that."""
    decomposed = unicodedata.normalize("NFKD", text).replace("\N{REPLACEMENT CHARACTER}", "")
    return [character for character in decomposed if character.isalpha() or unicodedata.category(character) == "So"]


def _script(letter: str) -> str:
    return unicodedata.name(letter, "").replace("-", " ").partition(" ")[0]


def _stands_alone(letter: str) -> bool:
    """Whether a letter means something as a token of its own: in a code such as X7, as an ideograph or as an emoji."""
    return letter.isascii() or not letter.isalpha() or unicodedata.name(letter, "").startswith("CJK")
