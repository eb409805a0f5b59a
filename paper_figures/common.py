"""What the figures share: one style, intervals, verdicts, and text kept as plain data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import credit
from credit.sweeps.intervals import mean_interval
from credit.views.curves import COLOURS
from credit.views.view import new_figure

Data = dict[str, Any]
HOLDS, FAILS, UNTOLD = "holds", "does not hold", "cannot be told at this size"
STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}


class Finding(NamedTuple):
    """A figure's entry in the gallery."""

    claim: str
    ours: str
    measured: str
    verdict: str


class Estimate(NamedTuple):
    """A mean with its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Any) -> "Estimate":
        return cls(*map(float, mean_interval(samples)))

    def __format__(self, form: str) -> str:
        return f"{self.mean:{form}} [{self.low:{form}}, {self.high:{form}}]"


def above_zero(*differences: Estimate) -> str:
    """The verdict on a claim that each of these is above 0."""
    if any(each.high < 0 for each in differences):
        return FAILS
    return HOLDS if all(each.low > 0 for each in differences) else UNTOLD


def panels(rows: int, columns: int, height: float = 2.1, **options: Any) -> tuple[Any, Any]:
    """A figure as wide as a page's text, or narrower for one panel, and its axes as [rows, columns]."""
    figure = new_figure(4.2 if columns == 1 else 6.7, 0.4 + rows * height, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def band(axes: Any, x: Sequence[float], samples: Any, number: int, label: str | None = None) -> None:
    """The mean of [samples, x] in the `number`-th colour, with its interval."""
    mean, low, high = mean_interval(samples)
    axes.plot(x, mean, color=COLOURS[number], label=label, marker="o" if len(x) <= 12 else "")
    axes.fill_between(x, low, high, color=COLOURS[number], alpha=0.15, linewidth=0)


def legend(figure: Any) -> Any:
    """The first panel's, above them all."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 5))
    return figure


def training_curves(conditions: Mapping[str, Data], metrics: Mapping[str, str]) -> Any:
    """A panel for each metric, and a row for each condition. With one metric, the conditions stand side by side."""
    shape = (len(conditions), len(metrics)) if len(metrics) > 1 else (1, len(conditions))
    figure, grid = panels(*shape)
    cells = [(condition, metric) for condition in conditions for metric in metrics]
    for axes, (condition, metric) in zip(grid.flat, cells, strict=True):
        for number, (method, curves) in enumerate(conditions[condition].items()):
            band(axes, curves[metric]["step"], curves[metric]["seeds"], number, method)
        axes.set(xlabel="step", ylabel=metrics[metric], title=condition)
    return legend(figure)


def by_seed(curves: Data, metric: str, last: bool = False) -> np.ndarray:
    """Each seed's mean over training, or its last value."""
    values = np.array(curves[metric]["seeds"])
    return values[:, -1] if last else values.mean(1)


def lead(methods: Data, first: str, second: str, metric: str = "eval/reward", last: bool = False) -> Estimate:
    """Paired by seed."""
    return Estimate.of(by_seed(methods[first], metric, last) - by_seed(methods[second], metric, last))


def as_text(rollouts: credit.Rollouts, **values: Any) -> Data:
    return {
        "prompts": list(rollouts.columns["prompt"]),
        "ids": rollouts.unpad(rollouts.response_ids),
        "tokens": rollouts.tokens(),
        "rewards": [None if np.isnan(reward) else reward for reward in rollouts.rewards.tolist()],
        "values": {name: rollouts.unpad(each) for name, each in values.items()},
    }


def from_text(data: Data) -> credit.Rollouts:
    rollouts = credit.Rollouts.from_lists(data["ids"], data["rewards"], data["prompts"])
    rollouts = rollouts.with_signals(**data["values"]).with_columns(prompt=data["prompts"])
    return dataclasses.replace(rollouts, spelling=tuple(map(tuple, data["tokens"])))
