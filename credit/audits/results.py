"""`Audit`: the table of an audit, and its file."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from credit.audits.verdicts import MIN_MIXED_GROUPS
from credit.core.credit import Credit
from credit.core.errors import require, require_known_version, wrap_errors
from credit.interop.tables import read_table
from credit.views.comparison import Comparison
from credit.views.figures import Canvas
from credit.views.tables import Table, interval_text
from credit.views.view import mark_line_breaks

FORMAT_VERSION = 1
Row = dict[str, Any]
# Any other column is text, a user's own notes among them.
_NUMERIC_COLUMN = re.compile(
    r"(\w+_cosine|(score_)?over_grpo|within|score|correlation|auroc|responses|gain(_per_flop)?)(_low|_high)?"
    r"|\w+_reliability|format_version|seeds|(within_)?more_batches|mixed_groups|training_flops"
    r"|(training_)?seconds|(reward|training)_calls|extra_(samples|tokens)|lr|lr_at_edge|arrived|last_reward"
)
_REQUIRED_COLUMNS = {"format_version", "task", "estimator", "chain", "reward_calls"}
_UNRELIABLE = 0.5  # below this agreement of its halves, the true gradient is mostly noise
_PLOTTED = ("within", "score", "batch_cosine", "mean_cosine", "limit_cosine", "gain")
# The measures that the printed table shows after `within`, with their intervals, and the format of each.
_PRINTED = {
    "score": ".2f",
    "score_over_grpo": "+.2f",
    "batch_cosine": ".2f",
    "over_grpo": "+.2f",
    "mean_cosine": ".2f",
    "limit_cosine": ".2f",
}


class Audit(Table):
    """Estimators against the ground truth, beside the controls. `credit.audit` makes one.

    Attributes:
        table: a DataFrame with one row per estimator. docs/audit.md explains its main columns. Training also adds `lr`;
            `lr_at_edge`, whether that is the lowest or the highest tried; `by_seed`, each reported seed's responses;
            `arrived`, how many runs reached the target; `last_reward`, the mean of their last held-out rewards;
            `training_flops` and `training_calls`, per response at the starting policy; and `training_seconds` per run.
        credits: by name, the `Credit` of the first batch, for each estimator whose gradients were just audited.
    """

    title = "Audit"

    def __init__(self, rows: Sequence[Row], credits: Mapping[str, Credit], notes: Sequence[str] = ()) -> None:
        import pandas as pd

        self.table = pd.DataFrame(rows)
        self.credits = dict(credits)
        self.notes = [*notes, *(_notes(rows) if rows else ())]

    def compare(self, *names: str) -> Comparison:
        """Return the first batch under the oracle and the named estimators, by default all, each on its own scale."""
        for name in names:
            require(name in self.credits, f"{name!r} is not among those just audited: {list(self.credits)}.")
        credits = {name: self.credits[name] for name in ("oracle", *(names or self.credits))}
        return Comparison(credits, seconds=dict.fromkeys(credits, math.nan), shared=False)

    def cells(self) -> list[list[str]]:
        """Return the table as text. A measure that no row has is left out."""
        table = self.table
        measures = {name: spec for name, spec in _PRINTED.items() if name in table and table[name].notna().any()}
        header = ["estimator", "within", "within's verdict", *(name.replace("_", " ") for name in measures)]
        header += ["score's verdict", "ms", "extra samples", "reward calls"]
        if "training" in table:
            header += ["lr", "responses", "gain", "gain per FLOP"]
        cells = [header]
        for row in table.to_dict("records"):
            line = [row["estimator"], interval_text(row, "within", ".2f"), verdict_cell(row, "within_")]
            line += [*(interval_text(row, name, spec) for name, spec in measures.items()), verdict_cell(row)]
            costs = (1000 * row["seconds"], row["extra_samples"], row["reward_calls"])
            line += ["" if math.isnan(cost) else f"{cost:.3g}" for cost in costs]
            if "training" in table:
                line += [*training_cells(row), interval_text(row, "gain_per_flop", ".1f")]
            cells.append(line)
        return cells

    def __str__(self) -> str:
        return super().__str__() if len(self.table) else "\n".join(self.notes)

    def draw(self, canvas: Canvas) -> Any:
        """Draw a panel per measure, with each estimator's interval, and a line at GRPO's value."""
        table = self.table
        measures = [name for name in _PLOTTED if name in table and table[name].notna().any()]
        grpo = table.set_index("estimator").loc["grpo"]
        count = len(measures)
        panels = canvas.panels(count, count, width=2 + 2.4 * count, height=1 + 0.2 * len(table), sharey=True)
        positions = range(len(table))
        for name, axes in zip(measures, panels, strict=True):
            axes.hlines(positions, table[f"{name}_low"], table[f"{name}_high"])
            axes.plot(table[name], positions, "o", markersize=4)
            axes.axvline(grpo[name], color="grey", linewidth=0.6)
            axes.set_xlabel(name.replace("_", " "), **canvas.text)
            axes.set_xscale("log" if name == "gain" else "linear")
            axes.set_ylim(len(table) - 0.5, -0.5)
        panels[0].set_yticks(positions, map(mark_line_breaks, table["estimator"]), **canvas.token_text)
        return panels[0].figure


def verdict_cell(row: Row, prefix: str = "") -> str:
    """Return the verdict whose columns begin with `prefix` as the table prints it, or nothing if the row has none."""
    verdict = row.get(f"{prefix}verdict")
    if verdict == "inconclusive":
        rounded = float(format(row[f"{prefix}more_batches"], ".2g"))
        return f"inconclusive: about {rounded:,.0f} more {'batch' if rounded == 1 else 'batches'}"
    return verdict if isinstance(verdict, str) else ""


def training_cells(row: Row) -> list[str]:
    """Return the learning rate, the responses needed, and the gain over GRPO."""
    if not isinstance(row.get("training"), str):
        return ["", "", ""]
    lr = f"{row['lr']:g}"
    if math.isnan(row.get("responses", math.nan)):
        return [lr, f"never (ends at {row['last_reward']:.2f})", ""]
    responses = interval_text(row, "responses", ".0f")
    if row["arrived"] != row["seeds"]:
        responses += f"; {row['arrived']:.0f} of {row['seeds']:.0f} reached the target"
    return [lr, responses, interval_text(row, "gain", ".1f")]


def read_rows(path: str | os.PathLike[str]) -> list[Row]:
    """Return what `Audit.save` wrote as CSV."""
    table = read_table(path, ["estimator"], option="a file that an audit wrote")
    rows = []
    for index, cells in enumerate(table.rows):
        row = _parse_row(cells, table.location(index))
        require_known_version(row["format_version"], FORMAT_VERSION, path)
        rows.append(row | {"format_version": FORMAT_VERSION})
    return rows


def write_rows(rows: Sequence[Row], path: Path) -> None:
    """Write the rows to five significant figures, so that a row reads back as it was written."""
    rounded = [{name: _round(value) for name, value in row.items()} for row in rows]
    Audit(rounded, credits={}).save(path)


def _parse_row(cells: Mapping[str, str], location: str) -> Row:
    require(
        all(cells.get(name) for name in _REQUIRED_COLUMNS),
        f"{location} is not a row of an audit, which has {sorted(_REQUIRED_COLUMNS)}. Name another file.",
    )
    row: Row = {}
    for name, cell in cells.items():
        if _NUMERIC_COLUMN.fullmatch(name):
            with wrap_errors(f"{location}: {name} is not a plain number", "Correct it, or remove the row."):
                row[name] = float(cell) if cell else math.nan
        elif cell:
            row[name] = cell.removeprefix("'")  # which is written before text that looks like a formula
    return row


def _round(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _notes(rows: Sequence[Row]) -> list[str]:
    first = rows[0]
    notes = [
        f"{first['task']} ({first['settings']}), with 95% intervals. Costs are for each response.",
        "Within is the correlation with the true credit inside each response, beyond what surprise_share and fluency "
        "explain. It is 0 for GRPO, and for any rule that gives all of a response's tokens the same.",
        "The score also rewards how whole responses are weighted, so read it beside surprise_share. Each verdict "
        "compares with GRPO at this policy, and does not say how training will go.",
    ]
    mixed_groups = first.get("mixed_groups", math.nan)
    if mixed_groups < MIN_MIXED_GROUPS:
        which = f"All but {mixed_groups:.0f} of the groups" if mixed_groups else "All the groups"
        notes.append(
            f"{which} tie: their responses earn the same, so GRPO gives them no credit, and no verdict can be reached. "
            "Raise batches or group_size, or use prompts on which the model sometimes does better and sometimes worse."
        )
    agreement = first["gradient_reliability"]
    if agreement < _UNRELIABLE:
        notes.append(f"The cosines are inconclusive: the true gradient's two halves agree at only {agreement:.3f}.")
    elif not math.isnan(agreement):
        notes.append(
            f"The true gradient's two halves agree at {agreement:.3f}. Noise lowers the batch cosine, and bias the "
            "limit cosine; the mean cosine has some of both."
        )
    if not math.isnan(first.get("oracle_reliability", math.nan)):
        notes.append(f"The oracle is sampled, and {first['oracle_reliability']:.0%} of its variance is not noise.")
        if any(row["estimator"] == "oracle" and math.isnan(row.get("score", 0)) for row in rows):
            notes[-1] += " It is the ground truth itself, so its own row has no score."
    training = next((row["training"] for row in rows if "training" in row), None)
    if training:
        notes.append(
            f"Training: {training}, for tuning and reporting. Responses and gains are geometric means; a run that did "
            "not reach the target counts as max_responses. Never: no tuning run reached it."
        )
    at_edge = [row["estimator"] for row in rows if row.get("lr_at_edge") == 1]
    if at_edge:
        notes.append(f"The best lr was the highest or the lowest tried for: {', '.join(at_edge)}.")
    return notes
