"""Sets a page of a heat map as a matplotlib figure, on a grid of fixed-width characters.

The axes count characters: x is the column, and y the row, from the top.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from credit.views.cells import Cell, Legend, Response
from credit.views.palette import MAX_LEVEL, on_white
from credit.views.view import literal_text_options, mark_line_breaks, new_figure, printable

COLUMNS = 100
FONT_SIZE = 8  # in points, of which an inch has 72
_COLUMN_INCHES = FONT_SIZE * 0.602 / 72  # a character of DejaVu Sans Mono is 0.602 of the font's size wide
_ROW_INCHES = FONT_SIZE * 1.55 / 72
_GREY = "0.45"
# The legend's colour bar, in columns.
_BAR_WIDTH = 2 * MAX_LEVEL + 1
_BAR_START = COLUMNS - _BAR_WIDTH - 12


class _Piece(NamedTuple):
    """Characters that stay on one line. `source` is the index of the text that they come from."""

    source: int
    text: str
    column: int
    line: int


def typeset(responses: Sequence[Response], legends: Sequence[Legend]) -> Any:
    figure = new_figure(width=COLUMNS * _COLUMN_INCHES, height=1)
    axes = figure.add_axes((0, 0, 1, 1))
    row = 0.3
    for legend in legends:
        _draw_legend(axes, row, legend)
        row += 1

    margin = _name_margin(responses)
    for response in responses:
        if response.prompt is not None:
            row += 0.5
            line_count = _draw_prompt(axes, row, response.prompt)
            if response.prompt:
                row += line_count
        _write(axes, 0, row + 0.15, f"#{response.number}  {response.outcome}", color=_GREY, size=FONT_SIZE - 1)
        row += 1.1
        for name, cells in response.layers:
            if margin:
                label = name if len(name) < margin else name[: margin - 2] + "…"
                _write(axes, 0, row, label, color=_GREY)
            row += _draw_cells(axes, margin, row, cells)

    bottom = row + 0.3
    axes.set(xlim=(0, COLUMNS), ylim=(bottom, 0))
    axes.set_axis_off()
    figure.set_figheight(bottom * _ROW_INCHES)
    return figure


def _name_margin(responses: Sequence[Response]) -> int:
    """The columns on the left that are kept for the layers' names. A single layer needs none."""
    if not responses or len(responses[0].layers) < 2:
        return 0
    longest = max(len(layer.name) for layer in responses[0].layers)
    return min(longest + 2, COLUMNS // 3)


def _draw_legend(axes: Any, row: float, legend: Legend) -> None:
    scale = legend.scale
    _write(axes, _BAR_START, row, f"{printable(legend.name)}  {scale.low_label} ", ha="right", color=_GREY)
    level_width = _BAR_WIDTH / len(scale.levels)
    for index, level in enumerate(scale.levels):
        _shade(axes, _BAR_START + index * level_width, row, level_width, level)
    _write(axes, _BAR_START + _BAR_WIDTH + 1, row, scale.high_label, color=_GREY)


def _draw_prompt(axes: Any, row: float, prompt: str) -> int:
    """Returns how many lines it took."""
    words = [word + " " for word in prompt.split(" ")]
    last_line = 0
    for piece in _wrap(words, COLUMNS):
        _write(axes, piece.column, row + piece.line, piece.text, weight="bold")
        last_line = piece.line
    return last_line + 1


def _draw_cells(axes: Any, margin: int, row: float, cells: Sequence[Cell]) -> int:
    """Returns how many lines they took."""
    last_line = 0
    for piece in _wrap([cell.text for cell in cells], COLUMNS - margin):
        cell = cells[piece.source]
        column = margin + piece.column
        stripe_width = _display_width(piece.text) / len(cell.levels)
        for index, level in enumerate(cell.levels):
            _shade(axes, column + index * stripe_width, row + piece.line, stripe_width, level)
        style = {} if cell.is_action else {"color": _GREY, "style": "italic"}
        _write(axes, column, row + piece.line, piece.text, **style)
        last_line = piece.line
    return last_line + 1


def _write(axes: Any, column: float, row: float, text: str, **options: Any) -> None:
    options = {"color": "black", "size": FONT_SIZE, **literal_text_options(), **options}
    axes.text(column, row + 0.72, text, va="baseline", **options)


def _shade(axes: Any, column: float, row: float, width: float, level: int) -> None:
    from matplotlib.patches import Rectangle

    if level:
        axes.add_artist(Rectangle((column, row + 0.06), width, height=0.88, facecolor=on_white(level), linewidth=0))


def _wrap(texts: Sequence[str], columns: int) -> Iterator[_Piece]:
    """Lay the texts end to end in lines of `columns`. One is split only at a line break, or if it is too long."""
    column = 0
    line = 0
    for source, text in enumerate(texts):
        visible = mark_line_breaks(text, "\n").replace("\t", "→   ")
        for segment in visible.split("\n"):
            max_length = columns if segment.isascii() else columns // 2  # other characters may be two columns wide
            for start in range(0, len(segment), max_length):
                characters = segment[start : start + max_length]
                width = _display_width(characters)
                if column + width > columns:
                    column = 0
                    line += 1
                yield _Piece(source, characters, column, line)
                column += width
            if segment.endswith("↵") and "\n" in text:
                column = 0
                line += 1


def _display_width(text: str) -> int:
    """In columns: an East Asian wide character takes two, and a combining accent none."""
    width = 0
    for character in text:
        if not unicodedata.combining(character):
            width += 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
    return width
