"""Fills the tables of `better_credit` and `candidates_synthetic` from their records.

python -m experiments.better_credit_table
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from credit.sweeps.gains import TO_TARGET, gain, gain_per_flop, geometric_mean, responses_needed
from credit.views.tables import interval_text, markdown
from experiments import better_credit, candidates_synthetic, control_variate
from experiments.candidates import TRAINED
from experiments.measuring import fill_tables
from experiments.records import Record, read_records
from experiments.tuned_training import GAIN_HEADER, run_cells, runs_frame

PAGE = better_credit.RESULTS / "README.md"
HEADER = ["estimator", "lr", "reached", "responses", *GAIN_HEADER]


@dataclass(frozen=True)
class Comparison:
    """The records of one task, in which each estimator is compared with GRPO at `grpo_lr`, paired by seed."""

    records: Sequence[Record]
    settings: Mapping[str, Any]
    seeds: Sequence[int]
    grpo_lr: float

    def has_finished(self, estimator: str, lr: float) -> bool:
        return set(self.seeds) <= {record["seed"] for record in self._records_at(estimator, lr)}

    def runs(self, estimator: str, lr: float) -> pd.DataFrame:
        """Return the run of each seed."""
        return runs_frame(self._records_at(estimator, lr), self.settings).set_index("seed").loc[list(self.seeds)]

    def flops(self, estimator: str) -> float:
        """Return the FLOPs per fresh response, or NaN if they were not counted."""
        counts = (record["flops"] for record in self.records if record["estimator"] == estimator and "flops" in record)
        return next(counts, math.nan)

    def cells(self, estimator: str, lr: float) -> list[str]:
        """Return the estimator's row, under `HEADER`."""
        runs = self.runs(estimator, lr)
        responses = responses_needed(runs)
        row = gain(responses, responses_needed(self.runs("grpo", self.grpo_lr)))
        row |= gain_per_flop(row, self.flops(estimator), self.flops("grpo"))
        row |= {"lr": lr, "reached": runs[TO_TARGET].notna().sum(), "seeds": len(runs)}
        relative_flops = self.flops(estimator) / self.flops("grpo")
        costs = [f"{relative_flops:.2f}", interval_text(row, "gain_per_flop", ".2f")]
        if math.isnan(relative_flops):
            costs = ["", ""]
        mean_responses = f"{geometric_mean(responses).value:.0f}"
        return [estimator, *run_cells(row), mean_responses, interval_text(row, "gain", ".2f"), *costs]

    def _records_at(self, estimator: str, lr: float) -> list[Record]:
        return [record for record in self.records if (record["estimator"], record.get("lr")) == (estimator, lr)]


def pretrained_table() -> str:
    """Return the rows that have all their seeds, since a missing run may be the slowest."""
    records = read_records(better_credit.FILE)
    comparison = Comparison(records, better_credit.SETTINGS, better_credit.SEEDS, better_credit.GRPO_LR)
    rows = [comparison.cells(name, lr) for name, lr in better_credit.ROWS if comparison.has_finished(name, lr)]
    return markdown([HEADER, *rows], [])


def synthetic_table() -> str:
    """Return the candidates' rows, against GRPO's recorded runs at its best learning rate."""
    cells = [["task", *HEADER]]
    for task, experiment in control_variate.EXPERIMENTS.items():
        lr = experiment.tuned_lr("grpo")
        grpo = [run for run in read_records(experiment.file) if run["estimator"] == "grpo" and "seed" in run]
        own = [record for record in read_records(candidates_synthetic.FILE) if record["task"] == task]
        comparison = Comparison(own + grpo, experiment.settings, candidates_synthetic.SEEDS, lr)
        cells += [[task, *comparison.cells(name, lr)] for name in TRAINED]
    return markdown(cells, [])


def tables() -> dict[str, str]:
    return {"pretrained": pretrained_table(), "synthetic": synthetic_table()}


if __name__ == "__main__":
    fill_tables(PAGE, tables())
