"""A table of texts, for the terminal, Markdown, HTML or LaTeX. In each of them, a user's text stays text."""

import html
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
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
    """A cell that stands out: in bold, or in the terminal after a star."""


class Markdown(str):
    """A cell that the program itself wrote in Markdown, which is therefore not escaped there. Never a user's text."""


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int | None = None  # how many of the first columns are text, or None for all. The rest are numbers

    def is_label(self, column: int) -> bool:
        """Text is aligned to the left, and numbers to the right."""
        return self.labels is None or column < self.labels


def print_table(table: TextTable, width: int = 120) -> None:
    """Takes at least `width` characters if it needs them, since a wrapped line is better than a cut number."""
    from rich import box, console  # slow to import
    from rich.table import Table

    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column, title in enumerate(table.header):
        drawn.add_column(title, justify="left" if table.is_label(column) else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(f"* {cell}" if isinstance(cell, Marked) else cell for cell in row))
    terminal = console.Console(markup=False, emoji=False, highlight=False)
    terminal.width = max(terminal.width, width)
    terminal.print(drawn)


def to_markdown(table: TextTable) -> str:
    rule = ["---" if table.is_label(column) else "--:" for column in range(len(table.header))]
    return "".join(map(to_markdown_row, [table.header, rule, *table.rows]))


def to_markdown_row(cells: Sequence[str]) -> str:
    """Returns one line, for a table that is printed as its rows come."""
    texts = []
    for cell in cells:
        text = cell if isinstance(cell, Markdown) else escape_markdown(cell)
        texts.append(f"**{text}**" if isinstance(cell, Marked) else text)
    return f"| {' | '.join(texts)} |\n"


def escape_markdown(text: str) -> str:
    """An underscore inside a word is no markup, and nor are plain brackets, so those stay as they are."""
    return re.sub(r"[\\`*<>|$&~#]|\b_|_\b|(?<=\])[(\[:]", r"\\\g<0>", _join_lines(text))


def to_html(table: TextTable, titles: bool = False) -> str:
    """With `titles`, each number has its column's name as its title, which a style sheet can show beside it."""
    attributes = []
    for column, name in enumerate(table.header):
        if table.is_label(column):
            attributes.append(' class="label"')
        else:
            attributes.append(f' title="{html.escape(name)}"' if titles else "")

    def format_row(tag: str, cells: Sequence[str]) -> str:
        elements = []
        for attribute, cell in zip(attributes, cells, strict=True):
            text = f"<strong>{html.escape(cell)}</strong>" if isinstance(cell, Marked) else html.escape(cell)
            elements.append(f"<{tag}{attribute}>{text}</{tag}>")
        return f"<tr>{''.join(elements)}</tr>"

    return "\n".join(
        ["<table>", format_row("th", table.header), *(format_row("td", row) for row in table.rows), "</table>"]
    )


def to_latex(table: TextTable, rules_above: Collection[int] = ()) -> str:
    """Returns a `tabular` for the package booktabs. The rows at the positions `rules_above` start a section."""
    alignment = "".join("l" if table.is_label(column) else "r" for column in range(len(table.header)))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", _to_latex_row(table.header), r"\midrule"]
    for position, row in enumerate(table.rows):
        if position in rules_above:
            lines.append(r"\midrule")
        lines.append(_to_latex_row(row))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _to_latex_row(cells: Sequence[str]) -> str:
    texts = (rf"\textbf{{{escape_latex(cell)}}}" if isinstance(cell, Marked) else escape_latex(cell) for cell in cells)
    return " & ".join(texts) + r" \\"


def escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in _join_lines(text))


def _join_lines(text: str) -> str:
    return " ".join(text.split())
