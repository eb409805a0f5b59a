"""Reads the runs of pretrained models that the scripts in `experiments` record."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from credit.core.errors import require
from credit.paper_figures.common import Data
from credit.paper_figures.finished_runs import curves_of

FILE = Path("experiments/results/pretrained/sentiment.jsonl")  # in a checkout
# Both were fixed before the runs. The smallest effect is a tenth of the way from the starting reward to the highest.
# Eight seeds detect it four times in five, if a difference of two runs has a standard deviation of up to 0.035.
SMALLEST_EFFECT = 0.04
SEEDS = tuple(range(2, 10))
# For each sweep that these runs replace: the name of a method in its figures, and in the records.
METHODS = {
    "abc": {"ABC": "ABC", "uniform": "uniform", "sparse": "sparse"},
    "explained": {"sparse": "sparse", "SHAP": "SHAP", "LIME": "LIME"},
    "rto": {"token": "token", "sentence": "sentence", "last token": "last token", "PPO": "sparse"},
}


def recorded_curves(file: Path, sweep: str, metrics: Sequence[str]) -> Data:
    """What `curves_of` returns, for distilgpt2; with the model, the learning rates and the smallest effect."""
    import pandas as pd

    logs = []
    rates = []
    for method, recorded_name in METHODS[sweep].items():
        runs = reported_runs(file, recorded_name, "python -m experiments.sentiment_training")
        rates.append(f"{method} {runs[0]['lr']:g}")
        logs += [_log_of(run).assign(run=f"{method} {run['seed']}", method=method, seed=run["seed"]) for run in runs]
    data = curves_of(pd.concat(logs), metrics, list(METHODS[sweep]))
    scale = f"PPO with a sentiment classifier, {data['scale']}. Learning rates: {', '.join(rates)}."
    return data | {"model": "distilgpt2", "user_scale": scale, "smallest_effect": SMALLEST_EFFECT}


def reported_runs(file: Path, estimator: str, command: str) -> list[Data]:
    """The estimator's record for each of `SEEDS`, in that order. `command` is the one that makes them."""
    records = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    runs = [run for run in records if run["estimator"] == estimator and run.get("seed") in SEEDS]
    runs.sort(key=lambda run: run["seed"])
    require(
        [run["seed"] for run in runs] == list(SEEDS) and len({run["lr"] for run in runs}) == 1,
        f"{file} needs one run of {estimator} for each of the seeds {list(SEEDS)}, at one learning rate. "
        f"Delete any others, and run {command}.",
    )
    return runs


def _log_of(run: Data) -> Any:
    """A row per step. Step 0 has only an evaluation."""
    import pandas as pd

    training = pd.DataFrame(run["curves"])
    training.index += 1
    held_out = pd.Series({int(step): reward for step, reward in run["held_out"].items()}, dtype=float)
    return training.join(held_out.rename("eval/reward"), how="outer").reset_index(names="step")
