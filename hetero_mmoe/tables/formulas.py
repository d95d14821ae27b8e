"""The one guard for CSV files: no cell may call anything when a spreadsheet opens it.

An apostrophe disarms a cell, but then it no longer joins to its source. So only cells that need one get one.
"""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe.tables.cells import is_text

_STARTS_A_FORMULA = r"^[\pZ\pC]*[-+@=\x{FF0D}\x{FF0B}\x{FF20}\x{FF1D}]"  # also in their full-width forms
# A formula calls a function with a bracket, and another program or file with `|`, `!` or a quote.
_HARMLESS_FORMS = (
    r"[-+@][-+@=/_.,;:%$~ \pL\pM\pN]*",  # an id, a handle, words
    r"[-+0-9eE.,;%| ]+",  # numbers, or a list of them
    r"[-+0-9.() ]+",  # a telephone number
)
_HARMLESS = f"^ *(?:{'|'.join(_HARMLESS_FORMS)})$"


class FormulaGuard:
    """Disarms the cells of one file, and counts them."""

    def __init__(self) -> None:
        self._changed = 0

    def disarm_column(self, column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_string_view(column.type):
            column = column.cast(pa.string())
        if not is_text(column):
            return column
        is_formula = pc.match_substring_regex(column, _STARTS_A_FORMULA)
        if not is_formula.true_count:
            return column
        is_harmful = pc.and_not(is_formula, pc.match_substring_regex(column, _HARMLESS))
        self._changed += is_harmful.true_count
        return pc.if_else(is_harmful, pc.utf8_replace_slice(column, 0, 0, "'"), column)

    def disarm(self, texts: Iterable[str]) -> list[str]:
        return self.disarm_column(pa.array(texts, pa.string())).to_pylist()

    def report(self, file: str, remedy: str, notify: Callable[[str], object]) -> None:
        """Tells `notify` how many cells were changed, if any. The `remedy` says where they can be had unchanged."""
        if self._changed:
            notify(
                f"A spreadsheet would run {self._changed:,} of the cells in {file} as formulas, so each has an "
                f"apostrophe in front, and no longer matches its source. {remedy}"
            )
