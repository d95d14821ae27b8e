"""A table as Markdown, LaTeX and CSV. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hetero_mmoe.studies.summary import Row
from hetero_mmoe.tables.formulas import FormulaGuard

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line's end, it would be taken for an argument
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "\N{MINUS SIGN}": "$-$",
}


class Marked(str):
    """A cell in bold."""


@dataclass(frozen=True)
class ResultTable:
    name: str  # of its CSV file
    caption: str
    rows: list[Row]
    columns: dict[str, Callable[[Row], str]]  # how a row is shown, by header
    labels: int  # how many of the first columns are text
    note: str

    def cells(self) -> list[list[str]]:
        """The header first. A column with nothing in it is left out."""
        columns = [[header, *map(show, self.rows)] for header, show in self.columns.items()]
        kept = [column for i, column in enumerate(columns) if i < self.labels or any(column[1:])]
        return [list(row) for row in zip(*kept, strict=True)]


def markdown(table: ResultTable) -> str:
    def cell(text: str) -> str:
        return f"**{markdown_text(text)}**" if isinstance(text, Marked) else markdown_text(text)

    header, *rows = ([cell(text) for text in row] for row in table.cells())
    rule = ["---" if i < table.labels else "--:" for i in range(len(header))]
    lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
    return f"## {markdown_text(table.caption)}\n\n{lines}\n{markdown_text(table.note)}\n"


def markdown_text(text: str) -> str:
    """Returns text with its markup escaped. An underscore inside a word is none, nor are plain brackets."""
    return re.sub(r"[\\`*<>|$&~#]|\b_|_\b|(?<=\])[(\[:]", r"\\\g<0>", " ".join(text.split()))


def latex(table: ResultTable) -> str:
    """Returns the table as LaTeX, which needs the packages booktabs and adjustbox."""

    def line(row: list[str]) -> str:
        cells = (rf"\textbf{{{_latex(text)}}}" if isinstance(text, Marked) else _latex(text) for text in row)
        return " & ".join(cells) + r" \\"

    def body() -> Iterator[str]:
        for i, (row, before) in enumerate(zip(rows, [None, *rows], strict=False)):
            if before and table.labels > 1 and row[0] != before[0] and table.rows[i].get("task") == row[0]:
                yield r"\midrule"
            yield line(row)

    header, *rows = table.cells()
    lines = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{_latex(table.caption)}}}"]
    lines += [r"\begin{adjustbox}{max width=\linewidth}"]
    lines += [rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(header) - table.labels)}}}"]
    lines += [r"\toprule", line(header), r"\midrule", *body(), r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}"]
    lines += [rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {_latex(table.note)}}}", r"\end{table}", ""]
    return "\n".join(lines)


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def spreadsheet_columns(table: ResultTable) -> list[str]:
    return list(dict.fromkeys(key for row in table.rows for key in row))


def spreadsheet(table: ResultTable, notify: Callable[[str], object] = print) -> str:
    """Returns the table as CSV, with the numbers in full."""
    guard = FormulaGuard()

    def as_cell(value: Any) -> Any:
        return guard.disarm([value])[0] if isinstance(value, str) else value

    keys = spreadsheet_columns(table)
    rows: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in table.rows)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_cell, row) for row in rows)
    guard.report(f"{table.name}.csv", "results.json has them as they are.", notify)
    return text.getvalue()
