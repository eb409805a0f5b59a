"""Fills the tables of `better_credit` and `candidates_synthetic` from their records.

python -m experiments.better_credit_table
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from credit.sweeps.gains import TO_TARGET, gain, gain_per_flop, geometric_mean, responses_needed
from credit.views.tables import interval_text, markdown
from experiments import better_credit, candidates_synthetic, control_variate
from experiments.candidates import TRAINED
from experiments.measuring import fill_tables
from experiments.records import Record, read_records
from experiments.tuned_training import GAIN_HEADER, run_cells, runs_frame

PAGE = better_credit.RESULTS / "README.md"


class Runs(NamedTuple):
    """One estimator on one task. `frame` has its reported runs by seed. `flops` is per fresh response, or NaN."""

    frame: pd.DataFrame
    flops: float


def compare(runs: Runs, grpo: Runs) -> Record | None:
    """Return an estimator's gains on the seeds that it and GRPO have finished, or None if those are too few."""
    seeds = runs.frame.index.intersection(grpo.frame.index)
    if len(seeds) < 2:
        return None
    reported = runs.frame.loc[seeds]
    responses = responses_needed(reported)
    row = gain(responses, responses_needed(grpo.frame.loc[seeds]))
    row |= gain_per_flop(row, runs.flops, grpo.flops)
    return row | {
        "lr": reported["lr"].iloc[0],
        "relative_flops": runs.flops / grpo.flops,
        "responses": geometric_mean(responses).value,
        "reached": reported[TO_TARGET].notna().sum(),
        "seeds": len(seeds),
    }


def _runs(records: Sequence[Record], task: str, estimator: str, settings: Any, seeds: Sequence[int]) -> Runs | None:
    own = [record for record in records if (record["task"], record["estimator"]) == (task, estimator)]
    reported = [record for record in own if record.get("seed") in seeds]
    flops = next((record["flops"] for record in own if "flops" in record), math.nan)
    return Runs(runs_frame(reported, settings).set_index("seed"), flops) if reported else None


def _task_rows(records: Sequence[Record], task: str, settings: Any, seeds: Sequence[int]) -> list[Record]:
    grpo = _runs(records, task, "grpo", settings, seeds)
    rows = []
    for name in ("grpo", "oracle", "surprise_share", "probe", *TRAINED):
        runs = _runs(records, task, name, settings, seeds)
        if runs and grpo and (row := compare(runs, grpo)):
            rows.append({"task": task, "estimator": name, **row})
    return rows


def pretrained_rows() -> list[Record]:
    records = read_records(better_credit.FILE)
    rows = []
    for task, design in better_credit.DESIGNS.items():
        rows += _task_rows(records, task, design.settings, design.seeds)
    return rows


def synthetic_rows() -> list[Record]:
    """Return the candidates' rows, against GRPO's recorded runs at its best learning rate."""
    records = read_records(candidates_synthetic.FILE)
    rows = []
    for task, experiment in control_variate.EXPERIMENTS.items():
        lr = experiment.tuned_lr("grpo")
        grpo = [run for run in read_records(experiment.file) if (run["estimator"], run.get("lr")) == ("grpo", lr)]
        with_grpo = records + [{"task": task, **run} for run in grpo]
        rows += _task_rows(with_grpo, task, experiment.settings, candidates_synthetic.SEEDS)
    return [row for row in rows if row["estimator"] != "grpo"]


def table(rows: Sequence[Record]) -> str:
    cells = [["task", "estimator", "lr", "reached", "responses", *GAIN_HEADER]]
    for row in rows:
        costs = [f"{row['relative_flops']:.2f}", interval_text(row, "gain_per_flop", ".2f")]
        if math.isnan(row["relative_flops"]):
            costs = ["", ""]
        gains = [interval_text(row, "gain", ".2f"), *costs]
        cells.append([row["task"], row["estimator"], *run_cells(row), f"{row['responses']:.0f}", *gains])
    return markdown(cells, [])


def tables() -> dict[str, str]:
    pretrained = pretrained_rows()
    return {
        "pretrained": table(pretrained) if pretrained else "No estimator has finished two seeds yet.",
        "synthetic": table(synthetic_rows()),
    }


if __name__ == "__main__":
    fill_tables(PAGE, tables())
