"""`Tree`: where a group's responses part ways, and what each branch earned."""

from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple

from markupsafe import Markup

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.views.palette import Scale, in_terminal, on_white
from credit.views.tokens import prompt_texts
from credit.views.view import View, as_written, marked, new_figure, render


class Node(NamedTuple):
    """A run of tokens, from position `start`, that the same responses share. The root is the prompt.

    `value` is those responses' mean reward, and `change` is that less the parent's: TEMPO's temporal difference.
    """

    node: int
    parent: int | None
    depth: int
    start: int
    text: str
    responses: tuple[int, ...]
    value: float
    change: float


class Tree(View):
    """Each node is coloured by its change in value. Unscored responses are left out."""

    title = "Prefix tree"

    def __init__(self, rollouts: Rollouts, group: int | None = None) -> None:
        groups = rollouts.groups.tolist()
        group = groups[0] if group is None else group
        require(group in groups, f"There is no group {group!r}. Choose one of rollouts.groups, such as {groups[0]}.")
        rows = ((rollouts.groups == group) & ~rollouts.rewards.isnan()).nonzero()[:, 0].tolist()
        require(rows, f"No response of group {group} has a reward. Choose another.")
        self.nodes = _grow(rollouts[rows], rows)
        self._scale = Scale(max(abs(node.change) for node in self.nodes) or 1.0)

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.nodes).astype({"parent": "Int64"})

    def figure(self) -> Any:
        heights: dict[int, list[float]] = {}
        parents, leaves = {node.parent for node in self.nodes}, 0
        for node in reversed(self.nodes):  # children come after their parent
            if node.node not in parents:
                heights[node.node], leaves = [leaves], leaves + 1
            heights.setdefault(-1 if node.parent is None else node.parent, []).append(fmean(heights[node.node]))
        depth = max(node.depth for node in self.nodes) + 1
        figure = new_figure(1.55 * depth, 0.42 * leaves + 0.4)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.05, depth - 0.05), ylim=(-0.7, leaves + 0.2))
        axes.set_axis_off()
        for node in self.nodes:
            height = fmean(heights[node.node])
            if node.parent is not None:
                above, left = fmean(heights[node.parent]), node.depth - 0.08
                axes.plot([node.depth - 1, left, left, node.depth], [above, above, height, height], color="0.6", lw=0.8)
            box = {"boxstyle": "round,pad=0.3", "fc": on_white(self._scale.level(node.change)), "ec": "0.6", "lw": 0.6}
            label = f"{_short(node.text, 24)}\nV={node.value:.2f} n={len(node.responses)}"
            axes.text(node.depth, height, label, va="center", size=6.5, color="black", bbox=box, **as_written())
        caption = (
            f"V: mean reward of n responses. Orange: above the parent; blue: below, by up to {self._scale.limit:.2g}."
        )
        axes.text(0, leaves - 0.2, caption, size=6.5, color="0.4")
        return figure

    def fragment(self) -> Markup:
        return render("tree", nodes=self.nodes, scale=self._scale)

    def __str__(self) -> str:
        return "\n".join(
            f"{node.value:7.3f} {len(node.responses):>3}  {'│ ' * node.depth}"
            + in_terminal(_short(node.text, 70), self._scale.level(node.change))
            for node in self.nodes
        )

    def __repr__(self) -> str:
        return f"Tree({len(self.nodes[0].responses)} responses, {len(self.nodes)} nodes)"


def _grow(group: Rollouts, rows: Sequence[int]) -> list[Node]:
    """In depth-first order."""
    ids, tokens, rewards = group.unpad(group.response_ids), group.tokens(), group.rewards.tolist()
    nodes: list[Node] = []
    waiting: list[tuple[list[int], int, Node | None]] = [(list(range(len(rows))), 0, None)]
    while waiting:
        members, start, parent = waiting.pop()
        value, numbers = fmean(rewards[member] for member in members), tuple(rows[member] for member in members)
        if parent is None:
            end, node = 0, Node(0, None, 0, 0, prompt_texts(group[0])[0], numbers, value, 0.0)
        else:
            steps = zip(*(ids[member][start:] for member in members), strict=False)
            end = start + len(list(takewhile(lambda step: len(set(step)) == 1, steps)))
            text = "".join(tokens[members[0]][start:end])
            change = round(value - parent.value, 12)  # or a tied group's rounding would fill the scale
            node = Node(len(nodes), parent.node, parent.depth + 1, start, text, numbers, value, change)
        nodes.append(node)
        branches: dict[int, list[int]] = {}
        for member in (member for member in members if len(ids[member]) > end):
            branches.setdefault(ids[member][end], []).append(member)
        waiting += [(branch, end, node) for branch in reversed(branches.values())]
    return nodes


def _short(text: str, size: int) -> str:
    text = marked(text).replace("\t", "→")
    return text if len(text) <= size else text[: size - 1] + "…"
