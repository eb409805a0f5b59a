"""`Curves`: lines against position or step, in small panels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.views.tokens import pick
from credit.views.view import View, as_written, marked, new_figure, printable, render

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#8c6d31")
_BARS, _TERMINAL_WIDTH, _MOST_LABELS = "▁▂▃▄▅▆▇█", 60, 60


class Line(NamedTuple):
    """Lines with the same `panel` share axes. `low` and `high` bound an interval around `y`."""

    panel: str
    label: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()


class Curves(View):
    """`tokens` names each value of x, where x is a position."""

    def __init__(self, lines: Sequence[Line], x_name: str, tokens: Sequence[str] = ()) -> None:
        self.lines, self.x_name, self.tokens = lines, x_name, tokens
        labels = list(dict.fromkeys(line.label for line in lines))
        self._colours = {label: COLOURS[place % len(COLOURS)] for place, label in enumerate(labels)}
        self._panels: dict[str, list[Line]] = {}
        for line in lines:
            self._panels.setdefault(line.panel, []).append(line)

    def to_frame(self) -> Any:
        import pandas as pd

        def part(line: Line) -> Any:
            columns = {"name": line.panel, "line": line.label, self.x_name: line.x, "value": line.y}
            columns |= {"token": [self.tokens[int(x)] for x in line.x]} if self.tokens else {}
            return pd.DataFrame(columns | ({"low": line.low, "high": line.high} if len(line.low) else {}))

        return pd.concat(map(part, self.lines), ignore_index=True)

    def figure(self) -> Any:
        across = 1 if self.tokens else min(len(self._panels), 3)
        down, literal = math.ceil(len(self._panels) / across), as_written() | {"family": "DejaVu Sans", "size": 8}
        figure = new_figure(
            6.7, 0.7 + (3 if len(self._panels) == 1 and not self.tokens else 1.5) * down, layout="constrained"
        )
        handles = {}
        for place, (name, lines) in enumerate(self._panels.items(), 1):
            axes = figure.add_subplot(down, across, place, sharex=figure.axes[0] if figure.axes else None)
            for line in lines:
                colour, marker = self._colours[line.label], "." if len(line.x) <= 30 else ""
                (handles[line.label],) = axes.plot(line.x, line.y, color=colour, marker=marker, ms=4, linewidth=1.1)
                if len(line.low):
                    axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.18, linewidth=0)
            axes.set_ylabel(printable(name), **literal)
            axes.tick_params(labelsize=7, labelbottom=(bottom := place > len(self._panels) - across) or not self.tokens)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_xlabel(self.x_name if bottom else "", **literal)
        if 0 < len(self.tokens) <= _MOST_LABELS:
            names = list(map(marked, self.tokens))
            figure.axes[-1].set_xticks(range(len(names)), names, rotation=90, **as_written())
        if len(handles) > 1:
            legend = figure.legend(
                handles.values(), map(printable, handles), loc="outside upper center", ncols=2, frameon=False
            )
            for text in legend.get_texts():
                text.set(**literal)
        return figure

    def fragment(self) -> Markup:
        panels = [self._laid_out(name, lines) for name, lines in self._panels.items()]
        legend = self._colours if len(self._colours) > 1 else {}
        return render("curves", panels=panels, legend=legend, x_name=self.x_name, wide=bool(self.tokens))

    def __str__(self) -> str:
        rows = []
        for line in self.lines:
            y = np.asarray(line.y, dtype=float)
            means = np.array([part.mean() for part in np.array_split(y, min(len(y), _TERMINAL_WIDTH))])
            heights = np.nan_to_num((means - y.min()) / (np.ptp(y) or 1)) * (len(_BARS) - 1)
            colour = ";".join(map(str, bytes.fromhex(self._colours[line.label][1:])))
            bars = f"\x1b[38;2;{colour}m{''.join(_BARS[round(height)] for height in heights)}\x1b[0m"
            rows.append((printable(f"{line.panel} {line.label}"), f"{bars}  {y.min():.3g} to {y.max():.3g}"))
        return "\n".join(f"{name:<{max(len(each) for each, _ in rows)}}  {drawn}" for name, drawn in rows)

    def __repr__(self) -> str:
        return f"Curves({list(self._panels)} against {self.x_name})"

    def _laid_out(self, name: str, lines: Sequence[Line]) -> dict[str, Any]:
        """In a box of 100 by 100. Drawn as plain SVG, so that it follows a page's theme and shows values on hover."""
        xs = np.concatenate([line.x for line in self.lines])
        ys = np.concatenate([part for line in lines for part in (line.y, line.low, line.high)])
        low, high = (ys.min(), ys.max()) if np.ptp(ys) else (ys[0] - 0.5, ys[0] + 0.5)

        def placed(x: Sequence[float], y: Sequence[float]) -> list[tuple[float, float]]:
            across, down = (np.asarray(x) - xs.min()) / (np.ptp(xs) or 1), (high - np.asarray(y)) / (high - low)
            return list(zip((100 * across).round(2).tolist(), (100 * down).round(2).tolist(), strict=True))

        drawn = []
        for line in lines:
            points, every = placed(line.x, line.y), math.ceil(len(line.x) / 400)
            names = [repr(self.tokens[int(x)]) if self.tokens else f"{self.x_name} {x:g}" for x in line.x]
            tips = [
                (*point, f"{line.label} {at}: {y:.4g}".strip())
                for point, at, y in zip(points, names, line.y, strict=True)
            ]
            band = placed([*line.x, *line.x[::-1]], [*line.low, *line.high[::-1]]) if len(line.low) else []
            drawn.append({"colour": self._colours[line.label], "points": points, "band": band, "tips": tips[::every]})
        return {"name": name, "lines": drawn, "x": (xs.min(), xs.max()), "y": (low, high)}


def by_position(rollouts: Rollouts, available: Mapping[str, Tensor], names: Sequence[str], response: int) -> Curves:
    require(-len(rollouts) <= response < len(rollouts), f"There is no response {response} among {len(rollouts)}.")
    lines = []
    for name, values in pick(available, names).items():
        positions = (rollouts.action_mask[response].cpu() & values[response].isfinite()).nonzero()[:, 0]
        require(len(positions), f"Response {response} has no {name} to draw. Choose another with response=.")
        lines.append(Line(name, "", positions.tolist(), values[response, positions].tolist()))
    return Curves(lines, "position", rollouts[response].tokens()[0])
