"""`HeatMap`: responses as text, each token coloured by a value."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from markupsafe import Markup
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.views.cells import Layer, LayerCells, Legend, Response, cells_as_html, cells_for_terminal, make_cells
from credit.views.palette import Scale, in_terminal
from credit.views.tokens import pick_values, prompt_texts, token_frame
from credit.views.typeset import typeset
from credit.views.view import View, document, mark_line_breaks, printable, render

PAGE_RESPONSES = 16
PAGE_TOKENS = 20_000
MAX_FILE_TOKENS = 5_000_000


class HeatMap(View):
    """Shows a page of responses at a time, group by group. A saved .html file holds every page."""

    def __init__(self, rollouts: Rollouts, layers: Sequence[Layer]) -> None:
        self.rollouts = rollouts.to("cpu")
        self.layers = layers
        self._page_rows = _paginate(self.rollouts, range(len(rollouts)), len(layers))
        self._page_index = 0

    @property
    def pages(self) -> int:
        return len(self._page_rows)

    def page(self, number: int) -> Self:
        """The same view at another page, counting from 1."""
        require(1 <= number <= self.pages, f"There is no page {number}. Choose from 1 to {self.pages}.")
        view = copy.copy(self)
        view._page_index = number - 1
        return view

    def only(self, rows: Sequence[int]) -> Self:
        """The same view, on the same scale, drawing just these responses."""
        require(len(rows) and all(0 <= row < len(self.rollouts) for row in rows), "Give the numbers of some responses.")
        view = copy.copy(self)
        view._page_rows = _paginate(self.rollouts, list(map(int, rows)), len(self.layers))
        view._page_index = 0
        return view

    def to_frame(self) -> Any:
        """A row for each token of every page, and a column for each value drawn."""
        frame = token_frame(self.rollouts, {layer.name: layer.values for layer in self.layers})
        return frame[frame["response"].isin(self._all_rows)]

    def figure(self) -> Any:
        return typeset(list(self._responses(self._page_index)), self._legends())

    def fragment(self) -> Markup:
        return self._render(pages=[])

    def html(self) -> str:
        token_count = int(self.rollouts.response_lengths[self._all_rows].sum()) * len(self.layers)
        require(
            token_count <= MAX_FILE_TOKENS,
            f"A page of {token_count:,} tokens is over the limit of {MAX_FILE_TOKENS:,}. Draw a part, as in "
            "result.show().only(range(1000)), or save the numbers as .parquet.",
        )
        pages = [self._render_page(index) for index in range(self.pages)] if self.pages > 1 else []
        return document(self.title, self._render(pages))

    def __str__(self) -> str:
        lines = []
        for name, scale in self._legends():
            bar = "".join(in_terminal(" ", level) for level in scale.levels)
            lines.append(f"{scale.low_label} {bar} {scale.high_label}  {printable(name)}")
        for response in self._responses(self._page_index):
            if response.prompt is not None:
                prompt = mark_line_breaks(response.prompt, "\n")
                lines += ["", f"\x1b[1m{prompt}\x1b[0m"]  # bold
            lines.append(f"#{response.number}  {response.outcome}")
            name_width = max(len(layer.name) for layer in response.layers)
            for name, cells in response.layers:
                label = f"  {name:<{name_width}} │" if len(self.layers) > 1 else ""
                lines.append(f"{label} {cells_for_terminal(cells)}")
        return "\n".join([*lines, "", *self._notes(has_page_buttons=False)])

    def __repr__(self) -> str:
        return f"HeatMap({[layer.name for layer in self.layers]}, page {self._page_index + 1} of {self.pages})"

    @property
    def _all_rows(self) -> list[int]:
        return [row for rows in self._page_rows for row in rows]

    def _render(self, pages: list[Markup]) -> Markup:
        """The current page; and, if the rendered `pages` are given, buttons that turn to them."""
        return render(
            "heatmap",
            count=len(self._all_rows),
            legends=self._legends(),
            notes=self._notes(has_page_buttons=bool(pages)),
            shown=self._render_page(self._page_index),
            pages=pages,
            page=self._page_index,
        )

    def _render_page(self, index: int) -> Markup:
        return render("responses", responses=self._responses(index), labelled=len(self.layers) > 1, spans=cells_as_html)

    def _legends(self) -> list[Legend]:
        scales = {layer.scale for layer in self.layers}
        if len(self.layers) > 1 and len(scales) == 1:
            return [Legend("every row", scales.pop())]
        return [Legend(layer.name, layer.scale) for layer in self.layers]

    def _notes(self, has_page_buttons: bool) -> list[str]:
        notes = []
        if self.pages > 1 and not has_page_buttons:
            shown = len(self._page_rows[self._page_index])
            notes.append(
                f"Page {self._page_index + 1} of {self.pages:,}: {shown} of {len(self._all_rows):,} responses. "
                "See more with .show().page(N), or save as .html."
            )
        if self.rollouts.retokenized:
            notes.append("Re-tokenised from text: these may not be the tokens that were sampled.")
        if self.rollouts.tokenizer is None and self.rollouts.spelling is None:
            notes.append("These are token ids. To see text, pass tokenizer=.")
        return notes

    def _responses(self, page_index: int) -> Iterator[Response]:
        rows = self._page_rows[page_index]
        batch = self.rollouts[rows]
        prompts = prompt_texts(batch)
        tokens = batch.tokens()
        previous_heading = None
        for index, row in enumerate(rows):
            heading = (int(batch.groups[index]), prompts[index])
            prompt = None if heading == previous_heading else printable(prompts[index])
            previous_heading = heading

            action_mask = batch.action_mask[index].tolist()
            turns = batch.signals["turn"][index].tolist() if "turn" in batch.signals else None
            layers = [
                LayerCells(printable(layer.name), make_cells(layer, row, tokens[index], action_mask, turns))
                for layer in self.layers
            ]
            outcome = _describe_outcome(float(batch.rewards[index]), bool(batch.truncated[index]))
            yield Response(row, prompt, outcome, layers)


def heat_map(rollouts: Rollouts, available: Mapping[str, Tensor], names: Sequence[str], limit: float | None) -> HeatMap:
    """Each of `names` on a scale of its own. With none, plain text, or the advantages if the batch has them."""
    if not names and "advantages" in available:
        names = ["advantages"]
    picked = pick_values(available, names) if names else {"text": torch.zeros(rollouts.response_ids.shape)}
    layers = []
    for name, values in picked.items():
        loss_mask = None
        if name == "advantages" and "loss_mask" in available:
            loss_mask = available["loss_mask"].cpu()
        layers.append(Layer(name, values, scale_of([values], rollouts, limit), loss_mask))
    return HeatMap(rollouts, layers)


def scale_of(tensors: Sequence[Tensor], rollouts: Rollouts, limit: float | None) -> Scale:
    """One scale for [B, T] tensors. It ends at `limit`, or else at the largest finite magnitude on an action."""
    require(limit is None or 0 < limit < math.inf, f"limit must be a number above 0, not {limit}.")
    action_mask = rollouts.action_mask.cpu()
    on_actions = [tensor[action_mask] for tensor in tensors]
    values = torch.cat([torch.zeros(1), *on_actions])  # with a 0, since there may be no actions
    largest = float(values.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
    return Scale(
        limit=limit or largest or 1.0,
        signed=bool((values < 0).any()),
        clipped=limit is not None and largest > limit,
    )


def _describe_outcome(reward: float, truncated: bool) -> str:
    outcome = "unscored" if math.isnan(reward) else f"reward {reward:.3g}"
    return f"{outcome}, cut off" if truncated else outcome


def _paginate(rollouts: Rollouts, rows: Sequence[int], layer_count: int) -> list[list[int]]:
    """Each page's rows. Groups come in order of first appearance, and are split only if too large for a page."""
    group_of_row = rollouts.groups.tolist()
    groups: dict[int, list[int]] = {}
    for row in rows:
        groups.setdefault(group_of_row[row], []).append(row)

    token_counts = (rollouts.response_lengths * layer_count).tolist()
    pages: list[list[int]] = [[]]
    page_tokens = 0
    for group in groups.values():
        for index, row in enumerate(group):
            # A group's first row asks for room for the whole group.
            incoming = group if index == 0 else [row]
            incoming_tokens = sum(token_counts[member] for member in incoming)
            fits = len(pages[-1]) + len(incoming) <= PAGE_RESPONSES and page_tokens + incoming_tokens <= PAGE_TOKENS
            if pages[-1] and not fits:
                pages.append([])
                page_tokens = 0
            pages[-1].append(row)
            page_tokens += token_counts[row]
    return pages
