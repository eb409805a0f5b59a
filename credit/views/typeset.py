"""Sets a page of a heat map as a matplotlib figure, on a grid of fixed-width characters."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from credit.views.heatmap import Response
from credit.views.palette import STEPS, Scale, on_white
from credit.views.view import as_written, marked, new_figure, printable

COLUMNS, POINTS = 100, 8
# In inches. A character of DejaVu Sans Mono is 0.602 of the font's size wide.
_COLUMN, _ROW = POINTS * 0.602 / 72, POINTS * 1.55 / 72
_GREY = "0.45"


def typeset(responses: Sequence[Response], legends: Sequence[tuple[str, Scale]]) -> Any:
    from matplotlib.patches import Rectangle

    figure = new_figure(COLUMNS * _COLUMN, 1)
    axes = figure.add_axes((0, 0, 1, 1))

    def write(column: float, row: float, text: str, **options: Any) -> None:
        options = {"color": "black", "size": POINTS} | as_written() | options
        axes.text(column, row + 0.72, text, va="baseline", **options)

    def shade(column: float, row: float, width: float, level: int) -> None:
        if level:
            axes.add_artist(Rectangle((column, row + 0.06), width, 0.88, facecolor=on_white(level), linewidth=0))

    row = 0.3
    for name, scale in legends:
        write(COLUMNS - STEPS * 2 - 13, row, f"{printable(name)}  {scale.ends[0]} ", ha="right", color=_GREY)
        for place, level in enumerate(scale.levels):
            width = (2 * STEPS + 1) / len(scale.levels)
            shade(COLUMNS - STEPS * 2 - 13 + place * width, row, width, level)
        write(COLUMNS - 11, row, scale.ends[1], color=_GREY)
        row += 1
    labels = [name for response in responses[:1] for name, _ in response.lines]
    margin = min(max(map(len, labels)) + 2, COLUMNS // 3) if len(labels) > 1 else 0
    for response in responses:
        if response.prompt is not None:
            row += 0.5
            for _, text, column, line in _flow(_words(response.prompt), COLUMNS):
                write(column, row + line, text, weight="bold")
                last = line
            row += last + 1 if response.prompt else 0
        write(0, row + 0.15, f"#{response.number}  {response.verdict}", color=_GREY, size=POINTS - 1)
        row += 1.1
        for name, cells in response.lines:
            if margin:
                write(0, row, name if len(name) < margin else name[: margin - 2] + "…", color=_GREY)
            last = 0
            for index, text, column, last in _flow([cell.text for cell in cells], COLUMNS - margin):
                cell, width = cells[index], _width(text) / len(cells[index].levels)
                for place, level in enumerate(cell.levels):
                    shade(margin + column + place * width, row + last, width, level)
                write(margin + column, row + last, text, **({} if cell.action else {"color": _GREY, "style": "italic"}))
            row += last + 1
    axes.set(xlim=(0, COLUMNS), ylim=(row + 0.3, 0))
    axes.set_axis_off()
    figure.set_figheight((row + 0.3) * _ROW)
    return figure


def _words(text: str) -> list[str]:
    return [word + " " for word in text.split(" ")]


def _flow(texts: Sequence[str], columns: int) -> Iterator[tuple[int, str, int, int]]:
    """Each piece to draw: which text it is of, its characters, its column and its line."""
    column = line = 0
    for index, text in enumerate(texts):
        for part in marked(text, "\n").replace("\t", "→   ").split("\n"):
            size = columns if part.isascii() else columns // 2
            for piece in (part[start : start + size] for start in range(0, len(part), size)):
                if column + _width(piece) > columns:
                    column, line = 0, line + 1
                yield index, piece, column, line
                column += _width(piece)
            if part.endswith("↵") and "\n" in text:
                column, line = 0, line + 1


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
