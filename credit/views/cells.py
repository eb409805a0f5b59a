"""The content of a heat map, as coloured cells of text; and cells as HTML or for a terminal."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from markupsafe import Markup, escape
from torch import Tensor

from credit.views.palette import CSS_COLOURS, Scale, in_terminal
from credit.views.view import mark_line_breaks, printable

TURN_MARKER = -1  # the position of a cell that shows a turn's number, and is no token


class Layer(NamedTuple):
    """One quantity to colour the text by: [B, T] values and their scale."""

    name: str
    values: Tensor
    scale: Scale
    loss_mask: Tensor | None = None


class Legend(NamedTuple):
    name: str
    scale: Scale


class Cell(NamedTuple):
    """A token; or, with several values and colour levels, the tokens that make up one character."""

    text: str
    position: int
    values: list[float]
    levels: list[int]
    is_action: bool
    in_loss: bool


class LayerCells(NamedTuple):
    """One response, coloured by one layer."""

    name: str
    cells: list[Cell]


class Response(NamedTuple):
    """`prompt` is None where it is the same as the one before. `outcome` is as in "reward 1, cut off"."""

    number: int
    prompt: str | None
    outcome: str
    layers: list[LayerCells]


def make_cells(
    layer: Layer, row: int, tokens: Sequence[str], action_mask: Sequence[bool], turns: Sequence[float] | None
) -> list[Cell]:
    """The cells of response `row`. In an episode, `turns` has each token's turn."""
    values = layer.values[row].tolist()
    loss_mask = action_mask if layer.loss_mask is None else layer.loss_mask[row].tolist()
    cells: list[Cell] = []
    current_turn = None
    turn_count = 0
    for position, (text, value) in enumerate(zip(tokens, values, strict=False)):  # the values are padded
        is_action = action_mask[position]
        if turns and is_action and turns[position] != current_turn:
            current_turn = turns[position]
            turn_count += 1
            label = f" [{turn_count}]" if cells else f"[{turn_count}]"
            cells.append(Cell(label, TURN_MARKER, values=[0], levels=[0], is_action=False, in_loss=False))

        level = layer.scale.level(value) if is_action else 0
        # A character of several tokens stands under the first, and the others have no text.
        continues_character = not text and cells and cells[-1].position != TURN_MARKER
        if continues_character:
            cells[-1].values.append(value)
            cells[-1].levels.append(level)
        else:
            cells.append(Cell(printable(text), position, [value], [level], is_action, loss_mask[position]))
    return cells


def cells_as_html(cells: Sequence[Cell]) -> Markup:
    """Not in the template, which takes several times as long for each token."""
    spans = []
    for cell in cells:
        if cell.position == TURN_MARKER:
            attributes = 'class="turn" title="a turn begins"'
        elif not cell.is_action:
            attributes = 'class="foreign" title="not written by the policy"'
        else:
            attributes = _action_attributes(cell)
        spans.append(f"<span {attributes}>{_escape_html(cell.text)}</span>")
    return Markup("".join(spans))


def cells_for_terminal(cells: Sequence[Cell]) -> str:
    return "".join(map(_terminal_text, cells))


def _action_attributes(cell: Cell) -> str:
    classes = f"l{cell.levels[0]}"
    numbers = ", ".join([f"{value:.4g}" for value in cell.values])
    tooltip = f"token {cell.position}: {numbers}"
    if not cell.in_loss:
        classes += " dropped"
        tooltip += " (not in the loss)"
    attributes = f'class="{classes}" title="{tooltip}"'
    if len(cell.levels) > 1:
        attributes += f' style="background: {_stripes(cell.levels)}"'
    return attributes


def _stripes(levels: Sequence[int]) -> str:
    """A CSS background with an equal stripe for each level."""
    stops = []
    for number, level in enumerate(levels, start=1):
        end_percent = 100 * number // len(levels)
        stops.append(f"{CSS_COLOURS[level]} 0 {end_percent}%")
    return f"linear-gradient(90deg, {', '.join(stops)})"


@lru_cache(maxsize=2**16)
def _escape_html(text: str) -> str:
    return str(escape(text)).replace("\n", '<i class="break"></i>\n')


def _terminal_text(cell: Cell) -> str:
    """A terminal has no stripes, so a cell of several tokens takes the strongest colour."""
    lines = mark_line_breaks(cell.text, "\n").split("\n")
    if cell.is_action:
        level = max(cell.levels, key=abs)
        styled = [in_terminal(line, level) for line in lines]
    else:
        styled = [f"\x1b[2;3m{line}\x1b[0m" for line in lines]  # faint italics
    return "\n   ".join(styled)
