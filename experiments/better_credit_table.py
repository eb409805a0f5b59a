"""Fills the tables of `better_credit` and `candidates_synthetic` from their records.

python -m experiments.better_credit_table
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import pandas as pd

from credit.sweeps.gains import TO_TARGET, gain, gain_per_flop, geometric_mean, responses_needed
from credit.sweeps.tuning import rank_lrs
from credit.views.tables import interval_text, markdown
from experiments import better_credit, candidates_synthetic, control_variate
from experiments.candidates import TRAINED
from experiments.measuring import fill_tables
from experiments.records import Record, read_records
from experiments.tuned_training import GAIN_HEADER, runs_frame

PAGE = better_credit.RESULTS / "README.md"


class Runs(NamedTuple):
    """One estimator on one task. `flops` is per fresh response, and NaN if it was not counted."""

    frame: pd.DataFrame
    flops: float


def cross_validated(runs: pd.DataFrame, seeds: Sequence[int]) -> pd.DataFrame:
    """Return, by seed, its run at the learning rate that was best on the other `seeds`."""
    chosen = []
    for seed in seeds:
        best_lr = rank_lrs(runs, [other for other in seeds if other != seed], TO_TARGET)[0]
        chosen.append(runs[(runs["seed"] == seed) & (runs["lr"] == best_lr)])
    return pd.concat(chosen).set_index("seed")


def compare(runs: Runs, grpo: Runs, seeds: Sequence[int], num_lrs: int) -> Record | None:
    """Return an estimator's gains on the first `seeds` that it and GRPO have finished, or None if those are too few."""

    def is_finished(seed: int) -> bool:
        return all((each.frame["seed"] == seed).sum() == num_lrs for each in (runs, grpo))

    finished = list(takewhile(is_finished, seeds))
    if len(finished) < 2:
        return None
    reported = cross_validated(runs.frame, finished)
    responses = responses_needed(reported)
    row = gain(responses, responses_needed(cross_validated(grpo.frame, finished)))
    row |= gain_per_flop(row, runs.flops, grpo.flops)
    return row | {
        "relative_flops": runs.flops / grpo.flops,
        "responses": geometric_mean(responses).value,
        "reached": reported[TO_TARGET].notna().sum(),
        "seeds": len(finished),
    }


def _runs(records: Sequence[Record], task: str, estimator: str, settings: Any) -> Runs | None:
    own = [record for record in records if (record["task"], record["estimator"]) == (task, estimator)]
    trained = [record for record in own if "seed" in record]
    flops = next((record["flops"] for record in own if "flops" in record), math.nan)
    return Runs(runs_frame(trained, settings), flops) if trained else None


def _task_rows(records: Sequence[Record], task: str, settings: Any, seeds: Sequence[int], num_lrs: int) -> list[Record]:
    grpo = _runs(records, task, "grpo", settings)
    rows = []
    for name in ("grpo", "oracle", "surprise_share", "probe", *TRAINED):
        runs = _runs(records, task, name, settings)
        if runs and grpo and (row := compare(runs, grpo, seeds, num_lrs)):
            rows.append({"task": task, "estimator": name, **row})
    return rows


def pretrained_rows() -> list[Record]:
    records = read_records(better_credit.FILE)
    rows = []
    for task, design in better_credit.DESIGNS.items():
        rows += _task_rows(records, task, design.settings, design.seeds, len(design.lrs))
    return rows


def synthetic_rows() -> list[Record]:
    """Return the candidates' rows, against GRPO's recorded runs at its best learning rate."""
    records = read_records(candidates_synthetic.FILE)
    rows = []
    for task, experiment in control_variate.EXPERIMENTS.items():
        lr = experiment.tuned_lr("grpo")
        grpo = [run for run in read_records(experiment.file) if (run["estimator"], run.get("lr")) == ("grpo", lr)]
        with_grpo = records + [{"task": task, **run} for run in grpo]
        rows += _task_rows(with_grpo, task, experiment.settings, candidates_synthetic.SEEDS, num_lrs=1)
    return [row for row in rows if row["estimator"] != "grpo"]


def table(rows: Sequence[Record]) -> str:
    cells = [["task", "estimator", "reached", "responses", *GAIN_HEADER]]
    for row in rows:
        costs = [f"{row['relative_flops']:.2f}", interval_text(row, "gain_per_flop", ".2f")]
        if math.isnan(row["relative_flops"]):
            costs = ["", ""]
        reached = f"{row['reached']} of {row['seeds']}"
        gains = [interval_text(row, "gain", ".2f"), *costs]
        cells.append([row["task"], row["estimator"], reached, f"{row['responses']:.0f}", *gains])
    return markdown(cells, [])


def tables() -> dict[str, str]:
    pretrained = pretrained_rows()
    return {
        "pretrained": table(pretrained) if pretrained else "No estimator has finished two seeds yet.",
        "synthetic": table(synthetic_rows()),
    }


if __name__ == "__main__":
    fill_tables(PAGE, tables())
