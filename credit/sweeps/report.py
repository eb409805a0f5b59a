"""`Report`: is a method better than the baseline, or did it only change the step size?"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from markupsafe import Markup

from credit.core.errors import require, unknown
from credit.sweeps.grid import describe
from credit.sweeps.intervals import mean_interval
from credit.views.curves import Curves, Line
from credit.views.tables import Table

_AXES = {"steps": ("step",), "tokens": ("tokens", "extra_tokens"), "seconds": ("seconds",)}
_SAME = 1e-9  # a difference that rounding alone could make


class Report(Table):
    """A table of paired differences, and curves with their intervals. `Sweep.report` makes one.

    Attributes:
        table: a DataFrame with a row a method. docs/sweeps.md explains its columns.
        curves: the reported runs' means, as a view of their own.
        notes: what the table rests on, and what weakens it.
    """

    title = "Sweep report"

    def __init__(
        self,
        runs: Any,
        logs: Any,
        keys: Sequence[str],
        metric: str | None,
        by: str | None,
        baseline: Any,
        tune_seeds: int | None,
        x: str,
        lower_is_better: bool,
    ) -> None:
        import pandas as pd

        runs, keys = runs if "seed" in keys else runs.assign(seed=0), [key for key in keys if key != "seed"]
        require(keys, "The sweep varies only the seed, so there is nothing to compare. Read its .to_frame().")
        self._metric = metric or ("eval/reward" if "eval/reward" in runs else "reward")
        self._by = by or min(keys, key=lambda key: (key not in ("estimator", "recipe"), key == "lr"))
        measured = [name for name in logs if name in runs and name not in ("run", "seed", *keys)]
        for what, name, known in (("metric", self._metric, measured), ("key", self._by, keys), ("x", x, _AXES)):
            if name not in known:
                raise unknown(what, name, known)
        methods = list(dict.fromkeys(runs[self._by]))
        found = [each for each in methods if baseline is None or _same_name(each, baseline)]
        if not found:
            raise unknown("baseline", baseline, map(str, methods))
        self._baseline, self._sign = found[0], -1 if lower_is_better else 1

        seeds = list(dict.fromkeys(runs["seed"]))
        tunable = "lr" in keys and self._by != "lr" and runs["lr"].nunique() > 1
        held = (max(1, len(seeds) // 3) if tunable and len(seeds) > 1 else 0) if tune_seeds is None else tune_seeds
        require(0 <= held < len(seeds), f"tune_seeds must be from 0 to {len(seeds) - 1}, to leave a seed to report on.")
        require(tunable or not held, "tune_seeds chooses among learning rates, and the grid has none to choose among.")
        self._tuning, self._seeds = seeds[:held], seeds[held:]
        self._conditions = [key for key in keys if key != self._by and not (key == "lr" and held)]

        self.notes = [self._basis(tunable, x)]
        rows, lines = [], list[Line]()
        parts = runs.groupby(self._conditions, sort=False) if self._conditions else [((), runs)]
        for values, part in parts:
            condition = dict(zip(self._conditions, values, strict=True))
            chosen = {method: self._choose(part[part[self._by] == method], condition) for method in methods}
            for method, own in chosen.items():
                rows.append(condition | self._row(method, own, chosen[self._baseline]))
                label = str(method) + (f", lr {own['lr'].iloc[0]:g}" if held and len(own) else "")
                lines += self._lines(logs[logs["run"].isin(own["run"])], x, label, describe(condition))
        if missing := int(runs[self._metric].isna().sum()):
            self.notes.append(f"{missing} of {len(runs)} runs have no result: they failed, or have not finished.")
        self.table, self.curves = pd.DataFrame(rows), Curves(lines, x)

    def figure(self) -> Any:
        return self.curves.figure()

    def fragment(self) -> Markup:
        return super().fragment() + self.curves.fragment()

    def _choose(self, runs: Any, condition: dict[str, Any]) -> Any:
        """A method's runs to report. A learning rate at which a tuning run has no result cannot be chosen."""
        reported = runs[runs["seed"].isin(self._seeds)]
        if not self._tuning:
            return reported
        tuning = runs[runs["seed"].isin(self._tuning)].groupby("lr")[self._metric]
        scores = (self._sign * tuning.mean())[tuning.count() == len(self._tuning)]
        if scores.empty:
            return reported[:0]
        best, rates = scores.idxmax(), sorted(set(runs["lr"]))
        if best in (rates[0], rates[-1]):
            who = describe(condition | {self._by: runs[self._by].iloc[0]})
            self.notes.append(f"{who} did best at the {'lowest' if best == rates[0] else 'highest'} lr tried.")
        return reported[reported["lr"] == best]

    def _row(self, method: Any, own: Any, baseline: Any) -> dict[str, Any]:
        scores, theirs = (runs.set_index("seed")[self._metric].dropna() for runs in (own, baseline))
        paired = (scores - theirs).dropna()
        difference, low, high = mean_interval(paired)
        if method == self._baseline:
            verdict, difference, low, high = "baseline", math.nan, math.nan, math.nan
        elif len(paired) < len(self._seeds):
            verdict = "incomplete"  # the runs that are missing may be the ones that diverged
        elif len(paired) < 2:
            verdict = "too few seeds"
        else:
            verdict = "tie" if low <= _SAME and high >= -_SAME else "better" if self._sign * difference > 0 else "worse"
        spent = own.reindex(columns=["responses", "extra_samples", "reward_calls"]).dropna().sum()
        return {
            self._by: method,
            **({"lr": own["lr"].iloc[0] if len(own) else math.nan} if self._tuning else {}),
            "seeds": len(scores),
            **dict(zip(("mean", "low", "high"), map(float, mean_interval(scores)), strict=True)),
            **{"difference": float(difference), "difference_low": float(low), "difference_high": float(high)},
            "verdict": verdict,
            **{name: spent[name] / spent["responses"] if len(scores) else math.nan for name in spent.index[1:]},
        }

    def _lines(self, logs: Any, x: str, label: str, condition: str) -> Iterator[Line]:
        """Against tokens or seconds, each step is drawn at the mean over seeds of what had been spent by then."""
        spent = logs.reindex(columns=_AXES[x]).fillna(0).sum(axis=1)
        logs = logs.assign(spent=spent if x == "steps" else spent.groupby(logs["run"]).cumsum())
        places = logs.groupby("step")["spent"].mean()
        for name in dict.fromkeys([self._metric.removeprefix("eval/"), self._metric]):
            if name in logs and len(values := logs.pivot(index="step", columns="run", values=name).dropna()):
                mean, low, high = mean_interval(values.T)
                band = (low.tolist(), high.tolist()) if values.shape[1] > 1 else ()
                panel = f"{name} ({condition})" if condition else name
                yield Line(panel, label, places[values.index].tolist(), mean.tolist(), *band)

    def _basis(self, tunable: bool, x: str) -> str:
        what = "at the last step" if self._metric.startswith("eval/") else "as Sweep.to_frame gives it"
        tuned = f"Each lr was chosen on seeds {self._tuning}." if self._tuning else "No lr was tuned"
        tuned += (
            "" if self._tuning else "." if tunable or self._by == "lr" else ", so a difference may be one of step size."
        )
        return (
            f"{self._metric} {what}, on seeds {self._seeds}, with 95% intervals. Differences are paired by seed, and a "
            f"tie means that they cannot be told from 0. Costs are for each response trained on. {tuned}"
        )

    def cells(self) -> list[list[str]]:
        def shown(row: Any, names: Sequence[str], sign: str) -> str:
            value, *ends = ("" if math.isnan(row[name]) else f"{row[name]:{sign}.3f}" for name in names)
            return f"{value} [{ends[0]}, {ends[1]}]" if ends[0] else value

        def plain(value: Any) -> str:
            return ("" if math.isnan(value) else f"{value:.4g}") if isinstance(value, float) else str(value)

        first = list(self.table.columns[: self.table.columns.get_loc("mean")])
        rows = [
            [
                *(plain(row[name]) for name in first),
                shown(row, ("mean", "low", "high"), ""),
                shown(row, ("difference", "difference_low", "difference_high"), "+"),
                *(plain(row[name]) for name in ("verdict", "extra_samples", "reward_calls")),
            ]
            for row in self.table.to_dict("records")
        ]
        return [[*first, self._metric, "difference", "verdict", "extra samples", "reward calls"], *rows]


def _same_name(value: Any, name: Any) -> bool:
    """A name typed on the command line is text, whatever the value was."""
    try:
        return str(value).casefold() == str(name).casefold() or float(value) == float(name)
    except (TypeError, ValueError):
        return False
