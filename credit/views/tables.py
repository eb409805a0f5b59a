"""A table of text, whose first row is its header, for a terminal, Markdown or LaTeX; and a DataFrame as CSV."""

import re
from collections.abc import Sequence
from typing import Any

from credit.views.view import marked

Cells = Sequence[Sequence[str]]
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {
    mark: f"\\text{name}{{}}"
    for mark, name in zip("\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True)
}


def plain(cells: Cells, notes: Sequence[str]) -> str:
    cells = [list(map(marked, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([*rows, "", *map(marked, notes)])


def markdown(cells: Cells, notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        # An underscore inside a word and a bracket that starts no link are plain text already.
        return re.sub(r"[\\|*`<&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", lambda match: f"\\{match[0]}", marked(text))

    rows = [f"| {' | '.join(map(escaped, row))} |" for row in cells]
    return "\n".join(
        [rows[0], "|" + "---|" * len(cells[0]), *rows[1:], "", *(f"- {escaped(note)}" for note in notes), ""]
    )


def latex(cells: Cells, notes: Sequence[str]) -> str:
    """Needs the booktabs package. The notes are comments."""
    header, *rows = (
        " & ".join(marked(cell).translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in cells
    )
    opening = [*(f"% {marked(note)}" for note in notes), rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", r"\toprule"]
    return "\n".join([*opening, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def csv(frame: Any) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return frame.map(inert).rename(columns=inert).to_csv(index=False)
