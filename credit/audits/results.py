"""`Audit`: the table of an audit, and its file."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from credit.core.credit import Credit
from credit.core.errors import require, wrap_errors
from credit.interop.tables import read_table
from credit.views.comparison import Comparison
from credit.views.tables import Table, interval_text
from credit.views.view import as_written, marked, new_figure

FORMAT_VERSION = 1
Row = dict[str, Any]
# Any other column is text, a user's own notes among them.
_NUMBERS = (
    r"(\w+_cosine|over_grpo|correlation|auroc|responses|gain)(_low|_high)?|\w+_reliability|format_version|seeds"
    r"|(training_)?seconds|(reward|training)_calls|extra_samples|lr|lr_at_edge|arrived|last_reward"
)
_COSINES = ("batch_cosine", "mean_cosine", "limit_cosine")


class Audit(Table):
    """Estimators against the truth, beside the controls. `credit.audit` makes one.

    Attributes:
        table: a DataFrame with a row an estimator. docs/audit.md explains its columns.
        credits: by name, each newly screened estimator's `Credit` of the first batch.
    """

    title = "Audit"

    def __init__(self, rows: Sequence[Row], credits: Mapping[str, Credit]) -> None:
        import pandas as pd

        self.table, self.credits = pd.DataFrame(rows), dict(credits)
        self.notes = _notes(rows)

    def compare(self, *names: str) -> Comparison:
        """The first batch under the oracle and the named estimators, by default all, each on its own scale."""
        for name in names:
            require(name in self.credits, f"{name!r} is not among those just screened: {list(self.credits)}.")
        credits = {name: self.credits[name] for name in ("oracle", *(names or self.credits))}
        return Comparison(credits, dict.fromkeys(credits, math.nan), shared=False)

    def cells(self) -> list[list[str]]:
        rows, trained = self.table.to_dict("records"), "training" in self.table
        columns = ("batch_cosine", "over_grpo", "mean_cosine", "limit_cosine", "correlation", "auroc")
        header = ["estimator", *(name.replace("_", " ") for name in columns), "ms", "extra samples", "reward calls"]
        cells = [header + ["lr", "responses", "gain"] * trained]
        for row in rows:
            costs = [f"{cost:.3g}" for cost in (1000 * row["seconds"], row["extra_samples"], row["reward_calls"])]
            figures = [interval_text(row, name, "+.2f" if name == "over_grpo" else ".2f") for name in columns]
            cells.append([row["estimator"], *figures, *costs, *(training_cells(row) if trained else [])])
        return cells

    def figure(self) -> Any:
        """Each measure with its interval, a row an estimator."""
        names = [name for name in (*_COSINES, "gain") if name in self.table and self.table[name].notna().any()]
        figure = new_figure(2 + 2.4 * len(names), 1 + 0.25 * len(self.table), layout="constrained")
        places = range(len(self.table))
        for name, axes in zip(names, figure.subplots(1, len(names), sharey=True), strict=True):
            axes.hlines(places, self.table[f"{name}_low"], self.table[f"{name}_high"])
            axes.plot(self.table[name], places, "o", markersize=4)
            axes.axvline(self.table.set_index("estimator").loc["grpo", name], color="grey", linewidth=0.6)
            axes.set(xlabel=name.replace("_", " "), xscale="log" if name == "gain" else "linear")
            axes.set_ylim(len(places) - 0.5, -0.5)
        figure.axes[0].set_yticks(places, map(marked, self.table["estimator"]), **as_written())
        return figure


def training_cells(row: Row) -> list[str]:
    """The learning rate, the responses needed, and the gain over GRPO."""
    if not isinstance(row.get("training"), str):
        return ["", "", ""]
    if math.isnan(row.get("responses", math.nan)):
        return [f"{row['lr']:g}", f"never (ends at {row['last_reward']:.2f})", ""]
    late = "" if row["arrived"] == row["seeds"] else f"; {row['arrived']:.0f} of {row['seeds']:.0f} arrived"
    return [f"{row['lr']:g}", interval_text(row, "responses", ".0f") + late, interval_text(row, "gain", ".1f")]


def read_rows(path: str | os.PathLike[str]) -> list[Row]:
    """What `Audit.save` wrote as CSV."""
    table, rows = read_table(path, ["estimator"], "a file that an audit wrote"), []
    for index, cells in enumerate(table.rows):
        needed = {"format_version", "task", "estimator", "chain", "batch_cosine", "seconds"}
        require(
            needed <= {name for name, cell in cells.items() if cell},
            f"{table.place(index)} is not a row of an audit, which has {sorted(needed)}. Name another file.",
        )
        row: Row = {}
        for name, cell in cells.items():
            if re.fullmatch(_NUMBERS, name):
                with wrap_errors(
                    f"{table.place(index)}: {name} is not a plain number", "Correct it, or remove the row."
                ):
                    row[name] = float(cell or "nan")
            elif cell:
                row[name] = cell.removeprefix("'")
        require(row["format_version"] <= FORMAT_VERSION, f"Upgrade token-credit to read {path}.")
        rows.append(row | {"format_version": FORMAT_VERSION})
    return rows


def write_rows(rows: Sequence[Row], path: Path) -> None:
    """To five figures, so that a row reads back as it was written."""
    rounded = [{k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in row.items()} for row in rows]
    Audit(rounded, {}).save(path)


def _notes(rows: Sequence[Row]) -> list[str]:
    first = rows[0]
    notes = [
        f"{first['task']} ({first['settings']}), with 95% intervals. Costs are for each response.",
        f"The true gradient's two halves agree at {first['gradient_reliability']:.3f}. Noise lowers the batch cosine, "
        "and bias the limit cosine; the mean cosine has some of both.",
        "Correlation and AUROC mislead: read them beside reward_blind, which never sees the reward.",
    ]
    if not math.isnan(first.get("oracle_reliability", math.nan)):
        notes.append(f"The oracle is sampled, and {first['oracle_reliability']:.0%} of its variance is not noise.")
    if training := next((row["training"] for row in rows if "training" in row), None):
        notes.append(
            f"Training: {training}, for tuning and reporting. Responses and gains are geometric means; a run that did "
            "not arrive counts as max_responses. Never: no tuning run arrived."
        )
    if edges := [row["estimator"] for row in rows if row.get("lr_at_edge") == 1]:
        notes.append(f"The best lr was the highest or the lowest tried for: {', '.join(edges)}.")
    return notes
