"""A table of text, whose first row is its header, for a terminal, Markdown or LaTeX; and a DataFrame as CSV."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from credit.core.errors import unknown
from credit.core.files import atomic
from credit.views.view import DRAWINGS, View, marked, render

TEXTS = (".md", ".tex", ".csv")
Cells = Sequence[Sequence[str]]
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {
    mark: f"\\text{name}{{}}"
    for mark, name in zip("\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True)
}


class Table(View):
    """A DataFrame, `table`, shown as `cells` above `notes`."""

    table: Any
    notes: list[str]

    def cells(self) -> list[list[str]]:
        raise NotImplementedError

    def to_frame(self) -> Any:
        return self.table

    def markdown(self) -> str:
        return markdown(self.cells(), self.notes)

    def latex(self) -> str:
        return latex(self.cells(), self.notes)

    def csv(self) -> str:
        return csv(self.table)

    def fragment(self) -> Markup:
        return render("table", cells=self.cells(), notes=self.notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The table as .md, .tex or .csv; the figure as .pdf, .png or .svg; or a page as .html."""
        suffix = require_report_file(path)
        if suffix in DRAWINGS:
            super().save(path)
        else:
            with atomic(Path(path).expanduser()) as draft:
                text = {".md": self.markdown, ".tex": self.latex, ".csv": self.csv}[suffix]()
                draft.write_text(text, encoding="utf-8", newline="")

    def __str__(self) -> str:
        return plain(self.cells(), self.notes)

    __repr__ = __str__


def require_report_file(path: str | os.PathLike[str]) -> str:
    """Its suffix, if a `Table` can be saved there."""
    suffix = Path(path).suffix.lower()
    if suffix not in (*TEXTS, *DRAWINGS):
        raise unknown("kind of report", suffix, (*TEXTS, *DRAWINGS))
    return suffix


def interval_text(row: Mapping[str, Any], name: str, form: str) -> str:
    """The column `name`, and between brackets NAME_low and NAME_high."""
    value, low, high = (row.get(key, math.nan) for key in (name, f"{name}_low", f"{name}_high"))
    return (
        "" if math.isnan(value) else f"{value:{form}}" + ("" if math.isnan(low) else f" [{low:{form}}, {high:{form}}]")
    )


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
