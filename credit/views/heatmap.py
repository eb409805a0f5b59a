"""`HeatMap`: responses as text, each token coloured by a value."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from markupsafe import Markup, escape
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.views.palette import CLASSES, Scale, in_terminal
from credit.views.tokens import pick, prompt_texts, token_frame
from credit.views.view import View, document, marked, printable, render

PAGE_RESPONSES, PAGE_TOKENS = 16, 20_000
MAX_FILE_TOKENS = 5_000_000


class Layer(NamedTuple):
    """[B, T] values and their scale. Where `counted` is false, a token is out of the loss."""

    name: str
    values: Tensor
    scale: Scale
    counted: Tensor | None = None


class Cell(NamedTuple):
    """A token; or, with several values, the tokens that make up one character. At -1, a turn's number."""

    text: str
    position: int
    values: list[float]
    levels: list[int]
    action: bool
    counted: bool

    @property
    def level(self) -> int:
        return max(self.levels, key=abs)


class Response(NamedTuple):
    """`prompt` is None where it is the same as the one before."""

    number: int
    prompt: str | None
    verdict: str
    lines: list[tuple[str, list[Cell]]]


class HeatMap(View):
    """Shows a page of responses at a time, group by group. A saved .html file holds every page."""

    def __init__(self, rollouts: Rollouts, layers: Sequence[Layer]) -> None:
        self.rollouts, self.layers, self._page = rollouts.to("cpu"), layers, 0
        self._pages = _paginate(self.rollouts, range(len(rollouts)), len(layers))

    @property
    def pages(self) -> int:
        return len(self._pages)

    def page(self, number: int) -> Self:
        """The same view at another page, counting from 1."""
        require(1 <= number <= self.pages, f"There is no page {number}. Choose from 1 to {self.pages}.")
        other = copy.copy(self)
        other._page = number - 1
        return other

    def only(self, rows: Sequence[int]) -> Self:
        """The same view, on the same scale, drawing just these responses."""
        require(len(rows) and all(0 <= row < len(self.rollouts) for row in rows), "Give the numbers of some responses.")
        other = copy.copy(self)
        other._page, other._pages = 0, _paginate(self.rollouts, list(map(int, rows)), len(self.layers))
        return other

    def to_frame(self) -> Any:
        """A row for each token of every page, and a column for each value drawn."""
        frame = token_frame(self.rollouts, {layer.name: layer.values for layer in self.layers})
        return frame[frame["response"].isin(self._rows)]

    def figure(self) -> Any:
        from credit.views.typeset import typeset

        return typeset(list(self._responses(self._page)), self._legends())

    def fragment(self) -> Markup:
        return self._render(pages=[])

    def html(self) -> str:
        drawn = int(self.rollouts.response_lengths[self._rows].sum()) * len(self.layers)
        require(
            drawn <= MAX_FILE_TOKENS,
            f"A page of {drawn:,} tokens is over the limit of {MAX_FILE_TOKENS:,}. Draw a part, as in "
            "result.show().only(range(1000)), or save the numbers as .parquet.",
        )
        pages = [self._render_page(page) for page in range(self.pages)] if self.pages > 1 else []
        return document(self.title, self._render(pages))

    def __str__(self) -> str:
        lines = []
        for name, scale in self._legends():
            bar = "".join(in_terminal(" ", level) for level in scale.levels)
            lines.append(f"{scale.ends[0]} {bar} {scale.ends[1]}  {printable(name)}")
        for response in self._responses(self._page):
            lines += [] if response.prompt is None else ["", "\x1b[1m" + marked(response.prompt, "\n") + "\x1b[0m"]
            lines.append(f"#{response.number}  {response.verdict}")
            width = max(len(name) for name, _ in response.lines)
            for name, cells in response.lines:
                lines.append(f"  {name:<{width}} │" * (len(self.layers) > 1) + " " + "".join(map(_coloured, cells)))
        return "\n".join([*lines, "", *self._notes()])

    def __repr__(self) -> str:
        return f"HeatMap({[layer.name for layer in self.layers]}, page {self._page + 1} of {self.pages})"

    @property
    def _rows(self) -> list[int]:
        return [row for page in self._pages for row in page]

    def _render(self, pages: list[Markup]) -> Markup:
        shown, notes = self._render_page(self._page), self._notes(paged=bool(pages))
        return render(
            "heatmap",
            count=len(self._rows),
            legends=self._legends(),
            notes=notes,
            shown=shown,
            pages=pages,
            page=self._page,
        )

    def _render_page(self, page: int) -> Markup:
        return render("responses", responses=self._responses(page), labelled=len(self.layers) > 1, spans=_spans)

    def _legends(self) -> list[tuple[str, Scale]]:
        if len({layer.scale for layer in self.layers}) == 1 and len(self.layers) > 1:
            return [("every row", self.layers[0].scale)]
        return [(layer.name, layer.scale) for layer in self.layers]

    def _notes(self, paged: bool = False) -> list[str]:
        rollouts, notes = self.rollouts, []
        if self.pages > 1 and not paged:
            shown = f"{len(self._pages[self._page])} of {len(self._rows):,} responses"
            notes.append(
                f"Page {self._page + 1} of {self.pages:,}: {shown}. See more with .show().page(N), or save as .html."
            )
        if rollouts.retokenized:
            notes.append("Re-tokenised from text: these may not be the tokens that were sampled.")
        if rollouts.tokenizer is None and rollouts.spelling is None:
            notes.append("These are token ids. To see text, pass tokenizer=.")
        return notes

    def _responses(self, page: int) -> Iterator[Response]:
        rows = self._pages[page]
        part, last = self.rollouts[rows], None
        for place, (row, prompt, tokens) in enumerate(zip(rows, prompt_texts(part), part.tokens(), strict=True)):
            reward, heading = float(part.rewards[place]), (int(part.groups[place]), prompt)
            verdict = ("no verdict" if math.isnan(reward) else f"reward {reward:.3g}") + ", cut off" * bool(
                part.truncated[place]
            )
            actions = part.action_mask[place].tolist()
            turns = part.signals["turn"][place].tolist() if "turn" in part.signals else None
            lines = [(printable(layer.name), _cells(tokens, actions, turns, layer, row)) for layer in self.layers]
            yield Response(row, None if heading == last else printable(prompt), verdict, lines)
            last = heading


def heat_map(rollouts: Rollouts, available: Mapping[str, Tensor], names: Sequence[str], limit: float | None) -> HeatMap:
    """Each of `names` on a scale of its own. With none, plain text, or the advantages if the batch has them."""
    names = names or [name for name in ("advantages",) if name in available]
    picked = pick(available, names) or {"text": torch.zeros(rollouts.response_ids.shape)}
    counted = {"advantages": available["loss_mask"].cpu()} if "loss_mask" in available else {}
    layers = [
        Layer(name, values, scale_of([values], rollouts, limit), counted.get(name)) for name, values in picked.items()
    ]
    return HeatMap(rollouts, layers)


def scale_of(tensors: Sequence[Tensor], rollouts: Rollouts, limit: float | None) -> Scale:
    require(limit is None or 0 < limit < math.inf, f"limit must be a number above 0, not {limit}.")
    values = torch.cat([torch.zeros(1), *(tensor[rollouts.action_mask.cpu()] for tensor in tensors)])
    largest = float(values.nan_to_num(0, 0, 0).abs().max())
    return Scale(limit or largest or 1.0, bool((values < 0).any()), limit is not None and largest > limit)


def _cells(tokens: Sequence[str], actions: Sequence[bool], turns: Any, layer: Layer, row: int) -> list[Cell]:
    cells, begun = list[Cell](), list[Any]()
    counted = actions if layer.counted is None else layer.counted[row].tolist()
    for position, (text, value) in enumerate(zip(tokens, layer.values[row].tolist(), strict=False)):
        if turns and actions[position] and begun[-1:] != [turns[position]]:
            begun.append(turns[position])
            cells.append(Cell(f"{' ' * bool(cells)}[{len(begun)}]", -1, [0], [0], False, False))
        if text or not cells or cells[-1].position < 0:
            cells.append(Cell(printable(text), position, [], [], actions[position], counted[position]))
        cells[-1].values.append(value)
        cells[-1].levels.append(layer.scale.level(value) if actions[position] else 0)
    return cells


def _spans(cells: Sequence[Cell]) -> Markup:
    """Not in the template, which takes several times as long for each token."""
    parts = []
    for text, position, values, levels, action, counted in cells:
        if position < 0:
            opening = 'class="turn" title="a turn begins"'
        elif not action:
            opening = 'class="foreign" title="not written by the policy"'
        else:
            kind, note = ("", "") if counted else (" dropped", " (not in the loss)")
            numbers = ", ".join([f"{value:.4g}" for value in values])
            opening = f'class="l{levels[0]}{kind}" title="token {position}: {numbers}{note}"'
            if len(levels) > 1:
                stripes = (f"{CLASSES[f'l{each}']} 0 {100 * n // len(levels)}%" for n, each in enumerate(levels, 1))
                opening += f' style="background: linear-gradient(90deg, {", ".join(stripes)})"'
        parts.append(f"<span {opening}>{_escaped(text)}</span>")
    return Markup("".join(parts))


@lru_cache(maxsize=2**16)
def _escaped(text: str) -> str:
    return str(escape(text)).replace("\n", '<i class="break"></i>\n')


def _coloured(cell: Cell) -> str:
    parts = marked(cell.text, "\n").split("\n")
    return "\n   ".join(in_terminal(part, cell.level) if cell.action else f"\x1b[2;3m{part}\x1b[0m" for part in parts)


def _paginate(rollouts: Rollouts, chosen: Sequence[int], layers: int) -> list[list[int]]:
    """Groups in the order in which they first appear. One is split only if it does not fit a page alone."""
    groups: dict[int, list[int]] = {}
    labels = rollouts.groups.tolist()
    for row in chosen:
        groups.setdefault(labels[row], []).append(row)
    sizes, pages, tokens = (rollouts.response_lengths * layers).tolist(), [list[int]()], 0
    for rows in groups.values():
        for place, row in enumerate(rows):
            coming = rows if place == 0 else [row]
            full = len(pages[-1]) + len(coming) > PAGE_RESPONSES or tokens + sum(sizes[r] for r in coming) > PAGE_TOKENS
            if full and pages[-1]:
                tokens = 0
                pages.append([])
            pages[-1].append(row)
            tokens += sizes[row]
    return pages
