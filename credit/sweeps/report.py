"""`Report`: is a method better than the baseline, or did it only change the step size?"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from credit.core.errors import require, require_known, unknown
from credit.planning.provenance import Changes
from credit.sweeps.gains import TO_TARGET, gain, gain_per_flop, geometric_mean, responses_needed
from credit.sweeps.grid import describe
from credit.sweeps.intervals import (
    ROUNDING_ERROR,
    Interval,
    difference_interval,
    mean_interval,
    metric_bounds,
    with_ends,
)
from credit.sweeps.tuning import rank_lrs, scores_by_seed, split_seeds
from credit.sweeps.verdicts import Decision, decide
from credit.views.curves import Curves, Line
from credit.views.figures import Canvas
from credit.views.tables import Bold, Table, format_cell, format_interval, interval_text

# For each choice of x axis, the metrics that add up to it.
_X_METRICS = {"steps": ("step",), "tokens": ("tokens", "extra_tokens"), "seconds": ("seconds",)}
_COSTS = ("extra_samples", "reward_calls")
_STATISTICS = ("mean", "low", "high", "sd")


class Report(Table):
    """A table of paired differences, and curves with their intervals. `Sweep.report` makes one.

    Methods are the values of one key of the grid. They are compared separately under each condition, which is a
    combination of the other keys, except the seed and a learning rate that is tuned.

    Attributes:
        table: a DataFrame with one row per method and condition. docs/sweeps.md explains its columns.
        curves: the reported runs' means, as a view of their own.
        notes: what the table rests on, and what weakens it.
        runs: the names of the reported runs' folders, without those that only chose a learning rate.
    """

    title = "Sweep report"

    def __init__(
        self,
        runs: Any,
        logs: Any,
        keys: Sequence[str],
        *,
        metrics: Sequence[str] = (),
        by: str | None = None,
        baseline: Any = None,
        tune_seeds: int | None = None,
        x: str = "steps",
        lower_is_better: bool = False,
        minimize: Sequence[str] = (),
        spread: str = "interval",
        changes: Mapping[str, Changes] | None = None,
    ) -> None:
        """`runs` and `logs` are a sweep's `to_frame()` and `metrics()`, with a column for each of `keys`.

        `changes` says, by run, how what it was made from differs from what the sweep now names.
        """
        import pandas as pd

        if "seed" not in keys:
            runs = runs.assign(seed=0)
        keys = [key for key in keys if key != "seed"]
        require(keys, "The sweep varies only the seed, so there is nothing to compare. Read its .to_frame().")

        self._metrics = list(dict.fromkeys(metrics)) or [_default_metric(runs)]
        self._metric = self._metrics[0]
        self._method_key = by or default_method_key(keys)
        self._minimized = {TO_TARGET, *minimize, self._metric} if lower_is_better else {TO_TARGET, *minimize}
        self._spread = spread
        logged = [name for name in logs if name in runs and name not in ("run", "seed", *keys)]
        require(self._metric != TO_TARGET or TO_TARGET in runs, "The runs have no target. Set one, as in target: 0.9.")
        require_known("metric", self._metrics, [*logged, TO_TARGET] if self._metric == TO_TARGET else logged)
        require_known("metric to minimize:", minimize, self._metrics)
        require_known("spread", [spread], ("interval", "sd"))
        require_known("key", [self._method_key], keys)
        require_known("x", [x], _X_METRICS)
        methods = list(dict.fromkeys(runs[self._method_key]))
        self._baseline = _find_baseline(baseline, methods)

        can_tune = "lr" in keys and self._method_key != "lr" and runs["lr"].nunique() > 1
        seeds = list(dict.fromkeys(runs["seed"]))
        if tune_seeds is None:
            tune_seeds = max(1, len(seeds) // 3) if can_tune and len(seeds) > 1 else 0
        self._tuning_seeds, self._reported_seeds = split_seeds(seeds, tune_seeds)
        require(can_tune or not tune_seeds, "tune_seeds chooses among learning rates, and the grid has only one.")
        condition_keys = [key for key in keys if key != self._method_key]
        if self._tuning_seeds:
            condition_keys.remove("lr")
        self._condition_keys = condition_keys

        self.notes = [self._describe_basis(can_tune)]
        changes = changes or {}
        self._outdated = [name for name, changed in changes.items() if changed.inputs]
        counts = Counter(change for changed in changes.values() for change in {*changed.inputs, *changed.code})
        for change, count in sorted(counts.items()):
            self.notes.append(f"Since {count} of the {len(runs)} runs began, {change}.")
        self.runs: list[str] = []
        rows = []
        lines: list[Line] = []
        for condition, condition_runs in _split_by(runs, condition_keys):
            if self._metric == TO_TARGET:
                condition_runs = _with_common_budget(condition_runs)
            reported = {method: self._runs_to_report(method, condition, condition_runs) for method in methods}
            for method, method_runs in reported.items():
                rows.append(condition | self._row(method, method_runs, reported[self._baseline]))
                self.runs += list(method_runs["run"])
                method_logs = logs[logs["run"].isin(method_runs["run"])]
                lines += self._lines(method_logs, x, self._label(method, method_runs), describe(condition))
        missing = len(runs) - len(scores_by_seed(runs, self._metric))
        if missing:
            self.notes.append(f"{missing} of {len(runs)} runs have no result: they failed, or have not finished.")
        self.table = pd.DataFrame(rows)
        self.curves = Curves(lines, x)

    def draw(self, canvas: Canvas) -> Any:
        return self.curves.draw(canvas)

    def fragment(self) -> Markup:
        return super().fragment() + self.curves.fragment()

    def cells(self) -> list[list[str]]:
        columns = list(self.table.columns)
        leading = columns[: columns.index("mean")]
        rows = self.table.to_dict("records")
        compared = self._comparison_cells(rows[0])
        cells = [[*leading, self._metric, *compared, "verdict", *self._metrics[1:], "extra samples", "reward calls"]]
        for row in rows:
            labels = [format_cell(row[name]) for name in leading]
            score, *others = (self._score_cell(metric, row, rows) for metric in self._metrics)
            costs = [format_cell(row[name]) for name in _COSTS]
            cells.append([*labels, score, *self._comparison_cells(row).values(), row["verdict"], *others, *costs])
        return cells

    def _comparison_cells(self, row: dict[str, Any]) -> dict[str, str]:
        if self._metric != TO_TARGET:
            return {"difference": interval_text(row, "difference", "+.3f")}
        cells = {"reached": f"{row['reached']} of {row['seeds']}", "gain": interval_text(row, "gain", ".2f")}
        if "relative_flops" in row:
            cells["FLOPs / baseline's"] = interval_text(row, "relative_flops", ".2f")
            cells["gain per FLOP"] = interval_text(row, "gain_per_flop", ".2f")
        return cells

    def _score_cell(self, metric: str, row: dict[str, Any], rows: Sequence[dict[str, Any]]) -> str:
        """Return a mean as text, in bold if no complete row of the same condition has a better mean."""
        mean, low, high, sd = (row[self._column(metric, name)] for name in _STATISTICS)
        spec = ".0f" if metric == TO_TARGET else ".3f"
        text = format_interval(mean, low, high, spec)
        if self._spread == "sd" and not math.isnan(sd):
            text = f"{mean:{spec}} ± {sd:{spec}}"
        rivals = [other for other in rows if all(other[key] == row[key] for key in self._condition_keys)]
        if any(rival["verdict"] == "different inputs" for rival in rivals):
            return text
        complete = [rival for rival in rivals if rival["seeds"] == len(self._reported_seeds)]
        means = [rival[self._column(metric, "mean")] for rival in complete]
        choose = min if metric in self._minimized else max
        best = choose((value for value in means if not math.isnan(value)), default=None)
        return Bold(text) if len(complete) > 1 and row in complete and mean == best else text

    def _column(self, metric: str, statistic: str) -> str:
        return statistic if metric == self._metric else f"{metric}_{statistic}"

    def _runs_to_report(self, method: Any, condition: dict[str, Any], condition_runs: Any) -> Any:
        """Return a method's runs on the reported seeds, at the learning rate that did best on the tuning seeds."""
        runs = condition_runs[condition_runs[self._method_key] == method]
        reported = runs[runs["seed"].isin(self._reported_seeds)]
        if not self._tuning_seeds:
            return reported

        lrs = sorted(set(runs["lr"]))
        if len(lrs) == 1:
            self.notes.append(f"{describe(condition | {self._method_key: method})} ran at one lr only.")
            return reported
        ranked = rank_lrs(runs, self._tuning_seeds, self._metric, lower_is_better=self._metric in self._minimized)
        if not ranked:
            return reported.head(0)
        best_lr = ranked[0]
        if best_lr in (lrs[0], lrs[-1]):
            edge = "lowest" if best_lr == lrs[0] else "highest"
            self.notes.append(f"{describe(condition | {self._method_key: method})} did best at the {edge} lr tried.")
        return reported[reported["lr"] == best_lr]

    def _row(self, method: Any, runs: Any, baseline_runs: Any) -> dict[str, Any]:
        scores = scores_by_seed(runs, self._metric)
        baseline_scores = scores_by_seed(baseline_runs, self._metric)
        lowest, highest = metric_bounds(self._metric)
        if method == self._baseline:
            difference = Interval(math.nan, math.nan, math.nan)
            verdict = "baseline"
        else:
            paired_differences = (scores - baseline_scores).dropna()
            difference = difference_interval(paired_differences, (lowest - highest, highest - lowest))
            verdict = self._verdict(difference, len(paired_differences))
            if any(name in self._outdated for name in (*runs["run"], *baseline_runs["run"])):
                difference = Interval(math.nan, math.nan, math.nan)
                verdict = "different inputs"

        row = {self._method_key: method}
        if self._tuning_seeds:
            row["lr"] = runs["lr"].iloc[0] if len(runs) else math.nan
        row["seeds"] = len(scores)
        mean, low, high = mean_interval(scores, (lowest, highest))
        row |= {"mean": float(mean), "low": float(low), "high": float(high)}
        row |= with_ends("difference", difference)
        row["verdict"] = verdict
        totals = runs.reindex(columns=["responses", *_COSTS]).dropna().sum()
        for name in _COSTS:
            row[name] = totals[name] / totals["responses"] if len(scores) and totals["responses"] else math.nan
        row["sd"] = float(scores.std())
        if self._metric == TO_TARGET:
            row |= _gain_columns(runs, baseline_runs.head(0) if verdict == "different inputs" else baseline_runs)
            if verdict in ("better", "worse", "tie", "too few seeds") and not row["reached"]:
                row["verdict"] = "never reached it"
        for metric in self._metrics[1:]:
            # A mean over fewer seeds than the row states would mislead, so a missing value stays in.
            values = runs.set_index("seed").loc[scores.index, metric].astype(float)
            statistics = (*mean_interval(values, metric_bounds(metric)), values.std(skipna=False))
            for name, value in zip(_STATISTICS, statistics, strict=True):
                row[self._column(metric, name)] = float(value)
        return row

    def _verdict(self, difference: Interval, paired_seeds: int) -> str:
        if paired_seeds < len(self._reported_seeds):
            return "incomplete"  # the runs that are missing may be the ones that diverged
        if math.isnan(difference.low):
            return "too few seeds"
        decision = decide(difference, margin=ROUNDING_ERROR)
        if decision in (Decision.EQUIVALENT, Decision.UNDECIDED):
            return "tie"
        better = Decision.BELOW if self._metric in self._minimized else Decision.ABOVE
        return "better" if decision is better else "worse"

    def _label(self, method: Any, runs: Any) -> str:
        if self._tuning_seeds and len(runs):
            return f"{method}, lr {runs['lr'].iloc[0]:g}"
        return str(method)

    def _lines(self, logs: Any, x: str, label: str, condition: str) -> Iterator[Line]:
        """Yield the metric's mean over seeds; for a held-out metric, the training one as well.

        Against tokens or seconds, each step is drawn at the mean over seeds of what had been spent by then.
        """
        spent = logs.reindex(columns=_X_METRICS[x]).fillna(0).sum(axis=1)
        if x != "steps":
            spent = spent.groupby(logs["run"]).cumsum()
        x_of_step = spent.groupby(logs["step"]).mean()

        drawn = "eval/reward" if self._metric == TO_TARGET else self._metric
        for name in dict.fromkeys([drawn.removeprefix("eval/"), drawn, *self._metrics[1:]]):
            if name not in logs:
                continue
            by_run = logs.pivot(index="step", columns="run", values=name).dropna()  # the steps that every run has
            if len(by_run) == 0:
                continue
            mean, low, high = mean_interval(by_run.T, metric_bounds(name))
            panel = f"{name} ({condition})" if condition else name
            line = Line(panel, label, x=x_of_step[by_run.index].tolist(), y=mean.tolist())
            if len(by_run.columns) > 1:
                line = line._replace(low=low.tolist(), high=high.tolist())
            yield line

    def _describe_basis(self, can_tune: bool) -> str:
        measured = "at the last step" if self._metric.startswith("eval/") else "as Sweep.to_frame gives it"
        if self._metric == TO_TARGET:
            measured = "as a geometric mean, in which a run that missed the target counts with its whole budget"
        if self._tuning_seeds:
            tuning = f"Each lr was chosen on seeds {self._tuning_seeds}."
        elif can_tune or self._method_key == "lr":
            tuning = "No lr was tuned."
        else:
            tuning = "No lr was tuned, so a difference may be one of step size."
        spread = "mean ± sd, and 95% intervals of differences" if self._spread == "sd" else "95% intervals"
        return (
            f"{self._metric} {measured}, on seeds {self._reported_seeds}, with {spread}. Differences are paired "
            f"by seed, and a tie means that they cannot be told from 0. Costs are per response trained on. "
            f"{tuning}"
        )


def _default_metric(runs: Any) -> str:
    if TO_TARGET in runs and runs.dropna(subset="eval/reward")["max_responses"].notna().all():
        return TO_TARGET
    return "eval/reward" if "eval/reward" in runs else "reward"


def _with_common_budget(runs: Any) -> Any:
    """Give every run the largest budget, or else a method could gain by being allowed fewer responses."""
    largest = runs[["max_responses", TO_TARGET]].max().max()
    return runs.assign(max_responses=runs["max_responses"].clip(lower=largest))


def _gain_columns(runs: Any, baseline_runs: Any) -> dict[str, Any]:
    responses = responses_needed(runs.set_index("seed")).dropna()
    mean, low, high = geometric_mean(responses)
    row = {"mean": mean, "low": low, "high": high, "sd": responses.std(), "reached": runs[TO_TARGET].count()}
    row |= gain(responses, responses_needed(baseline_runs.set_index("seed")))
    if "flops_per_response" in runs:
        flops = runs["flops_per_response"].mean()
        baseline_flops = baseline_runs["flops_per_response"].mean()
        row |= {"relative_flops": flops / baseline_flops, **gain_per_flop(row, flops, baseline_flops)}
    return row


def default_method_key(keys: Sequence[str]) -> str:
    """Return the first key that names an estimator or a recipe; or else the first other than lr, if there is one."""
    for key in keys:
        if key in ("estimator", "recipe"):
            return key
    return next((key for key in keys if key != "lr"), "lr")


def _find_baseline(name: Any, methods: Sequence[Any]) -> Any:
    """Return the method that `name` refers to; by default the first."""
    for method in methods:
        if name is None or _same_name(method, name):
            return method
    raise unknown("baseline", name, map(str, methods))


def _same_name(value: Any, name: Any) -> bool:
    """Return whether `name`, which is text if it was typed on the command line, stands for `value`."""
    try:
        return str(value).casefold() == str(name).casefold() or float(value) == float(name)
    except (TypeError, ValueError):
        return False


def _split_by(runs: Any, keys: list[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each combination of the keys' values, with its runs."""
    if not keys:
        yield {}, runs
        return
    for values, matching_runs in runs.groupby(keys, sort=False):
        yield dict(zip(keys, values, strict=True)), matching_runs
