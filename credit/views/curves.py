"""`Curves`: lines against position or step, in small panels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.views.tokens import pick_values
from credit.views.view import View, literal_text_options, mark_line_breaks, new_figure, printable, render

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#8c6d31")
_BARS = "▁▂▃▄▅▆▇█"
_MAX_BARS = 60  # per line in a terminal
_MAX_TOKEN_LABELS = 60  # on a figure's x axis
_MAX_MARKERS = 30  # a figure's line with more points has none
_MAX_TOOLTIPS = 400  # per line on a page


class Line(NamedTuple):
    """Lines with the same `panel` share axes. `low` and `high` bound an interval around `y`."""

    panel: str
    label: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()


class _Limits(NamedTuple):
    """The range of a panel's axes."""

    x_min: float
    x_max: float
    y_min: float
    y_max: float

    def to_svg(self, x: Sequence[float], y: Sequence[float]) -> list[tuple[float, float]]:
        """Points in a box of 100 by 100, measured from its top left corner."""
        x_range = (self.x_max - self.x_min) or 1
        from_left = (np.asarray(x) - self.x_min) / x_range
        from_top = (self.y_max - np.asarray(y)) / (self.y_max - self.y_min)
        lefts = (100 * from_left).round(2).tolist()
        tops = (100 * from_top).round(2).tolist()
        return list(zip(lefts, tops, strict=True))


class Curves(View):
    """`tokens` names each value of x, where x is a position."""

    def __init__(self, lines: Sequence[Line], x_name: str, tokens: Sequence[str] = ()) -> None:
        self.lines = lines
        self.x_name = x_name
        self.tokens = tokens
        labels = list(dict.fromkeys(line.label for line in lines))
        self._colours = {label: COLOURS[index % len(COLOURS)] for index, label in enumerate(labels)}
        self._panels: dict[str, list[Line]] = {}
        for line in lines:
            self._panels.setdefault(line.panel, []).append(line)

    def to_frame(self) -> Any:
        import pandas as pd

        frames = []
        for line in self.lines:
            columns = {"name": line.panel, "line": line.label, self.x_name: line.x, "value": line.y}
            if self.tokens:
                columns["token"] = [self.tokens[int(x)] for x in line.x]
            if len(line.low):
                columns["low"] = line.low
                columns["high"] = line.high
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def figure(self) -> Any:
        panel_count = len(self._panels)
        ncols = 1 if self.tokens else min(panel_count, 3)
        nrows = math.ceil(panel_count / ncols)
        panel_height = 3 if panel_count == 1 and not self.tokens else 1.5
        figure = new_figure(width=6.7, height=0.7 + panel_height * nrows, layout="constrained")
        text_options = literal_text_options() | {"family": "DejaVu Sans", "size": 8}

        handles = {}
        for number, (name, lines) in enumerate(self._panels.items(), start=1):
            first_axes = figure.axes[0] if figure.axes else None
            axes = figure.add_subplot(nrows, ncols, number, sharex=first_axes)
            for line in lines:
                handles[line.label] = self._plot_line(axes, line)
            at_bottom = number > panel_count - ncols
            axes.set_ylabel(printable(name), **text_options)
            axes.tick_params(labelsize=7, labelbottom=at_bottom or not self.tokens)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_xlabel(self.x_name if at_bottom else "", **text_options)

        if 0 < len(self.tokens) <= _MAX_TOKEN_LABELS:
            labels = [mark_line_breaks(token) for token in self.tokens]
            figure.axes[-1].set_xticks(range(len(labels)), labels, rotation=90, **literal_text_options())
        if len(handles) > 1:
            labels = [printable(label) for label in handles]
            legend = figure.legend(handles.values(), labels, loc="outside upper center", ncols=2, frameon=False)
            for text in legend.get_texts():
                text.set(**text_options)
        return figure

    def fragment(self) -> Markup:
        """Plain SVG, so that it follows a page's theme and shows values on hover."""
        panels = [self._svg_panel(name, lines) for name, lines in self._panels.items()]
        legend = self._colours if len(self._colours) > 1 else {}
        return render("curves", panels=panels, legend=legend, x_name=self.x_name, wide=bool(self.tokens))

    def __str__(self) -> str:
        names = [printable(f"{line.panel} {line.label}") for line in self.lines]
        width = max(map(len, names), default=0)
        rows = []
        for name, line in zip(names, self.lines, strict=True):
            rows.append(f"{name:<{width}}  {_sparkline(line.y, self._colours[line.label])}")
        return "\n".join(rows)

    def __repr__(self) -> str:
        return f"Curves({list(self._panels)} against {self.x_name})"

    def _plot_line(self, axes: Any, line: Line) -> Any:
        """Returns the line's handle, for a legend."""
        colour = self._colours[line.label]
        marker = "." if len(line.x) <= _MAX_MARKERS else ""
        (handle,) = axes.plot(line.x, line.y, color=colour, marker=marker, markersize=4, linewidth=1.1)
        if len(line.low):
            axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.18, linewidth=0)
        return handle

    def _svg_panel(self, name: str, lines: Sequence[Line]) -> dict[str, Any]:
        """What templates/curves.html reads of one panel. All panels share the range of x."""
        xs = np.concatenate([line.x for line in self.lines])
        ys = np.concatenate([series for line in lines for series in (line.y, line.low, line.high)])
        limits = _Limits(x_min=xs.min(), x_max=xs.max(), y_min=ys.min(), y_max=ys.max())
        if np.ptp(ys) == 0:  # a constant is drawn in the middle
            limits = limits._replace(y_min=limits.y_min - 0.5, y_max=limits.y_max + 0.5)
        return {"name": name, "lines": [self._svg_line(line, limits) for line in lines], **limits._asdict()}

    def _svg_line(self, line: Line, limits: _Limits) -> dict[str, Any]:
        points = limits.to_svg(line.x, line.y)
        tooltips = []
        for (left, top), x, y in zip(points, line.x, line.y, strict=True):
            where = repr(self.tokens[int(x)]) if self.tokens else f"{self.x_name} {x:g}"
            tooltips.append((left, top, f"{line.label} {where}: {y:.4g}".strip()))
        stride = math.ceil(len(line.x) / _MAX_TOOLTIPS)
        band = []
        if len(line.low):  # a polygon: out along the lower edge, and back along the upper
            band = limits.to_svg([*line.x, *reversed(line.x)], [*line.low, *reversed(line.high)])
        return {"colour": self._colours[line.label], "points": points, "band": band, "tooltips": tooltips[::stride]}


def _sparkline(values: Sequence[float], hex_colour: str) -> str:
    """For a terminal: a bar for the mean of each stretch of values, and then their range."""
    y = np.asarray(values, dtype=float)
    stretches = np.array_split(y, min(len(y), _MAX_BARS))
    means = np.array([stretch.mean() for stretch in stretches])
    fractions = np.nan_to_num((means - y.min()) / (np.ptp(y) or 1))
    bars = "".join(_BARS[round(height)] for height in fractions * (len(_BARS) - 1))
    red, green, blue = bytes.fromhex(hex_colour.removeprefix("#"))
    return f"\x1b[38;2;{red};{green};{blue}m{bars}\x1b[0m  {y.min():.3g} to {y.max():.3g}"


def by_position(rollouts: Rollouts, available: Mapping[str, Tensor], names: Sequence[str], response: int) -> Curves:
    """A panel for each of `names`, with its values on the actions of one response."""
    require(-len(rollouts) <= response < len(rollouts), f"There is no response {response} among {len(rollouts)}.")
    lines = []
    for name, values in pick_values(available, names).items():
        drawable = rollouts.action_mask[response].cpu() & values[response].isfinite()
        positions = drawable.nonzero()[:, 0]
        require(len(positions), f"Response {response} has no {name} to draw. Choose another with response=.")
        lines.append(Line(panel=name, label="", x=positions.tolist(), y=values[response, positions].tolist()))
    (tokens,) = rollouts[response].tokens()
    return Curves(lines, "position", tokens)
