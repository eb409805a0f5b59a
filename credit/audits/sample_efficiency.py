"""How many responses each estimator needs to reach a target, at a learning rate tuned on other seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from credit.core.errors import require
from credit.core.settings import coerce_fields
from credit.sweeps.grid import expand
from credit.sweeps.intervals import mean_interval, with_ends
from credit.sweeps.sweep import check_inputs, sweep
from credit.training.plan import make_plan
from credit.training.run import Run

# Tuning goes in rounds, each with its share of max_responses and the most rates that stay in.
_ROUNDS = ((1 / 8, None), (3 / 8, 4), (1, 3))
_FACTORS = (0.5, 1, 2, 4, 8)
# How the columns that training adds begin.
TRAINED = ("lr", "responses", "arrived", "seeds", "by_seed", "last_reward", "training", "gain")


@dataclass(frozen=True)
class SampleEfficiency:
    """The settings of `train=True`. docs/audit.md explains each."""

    target: float = 0.9
    max_responses: int = 3200
    rates: tuple[float, ...] = ()
    tune_seeds: int = 2
    seeds: int = 6
    workers: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        coerce_fields(self, "Bad setting")
        for key in ("max_responses", "tune_seeds", "seeds", "workers", "threads"):
            require(getattr(self, key) is None or getattr(self, key) >= 1, f"Bad setting: {key} must be 1 or more.")
        require(all(rate > 0 for rate in self.rates), "Bad setting: rates must be above 0.")

    def __str__(self) -> str:
        rates = f"rates={list(self.rates)}, " if self.rates else ""
        return f"target={self.target}, max_responses={self.max_responses}, {rates}seeds={self.tune_seeds}+{self.seeds}"

    def check(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        """Raise if a run could not start."""
        check_inputs(
            expand(None, {"grid": {"point": {name: self._settings(each, 1) for name, each in entries.items()}}})
        )

    def run(self, entries: Mapping[str, Mapping[str, Any]], folder: Path) -> dict[str, dict[str, Any]]:
        """Each entry's columns of the table. `entries` holds settings of `credit.train`."""
        rates = {
            name: sorted(set(self.rates)) or [factor * make_plan(None, each).config.lr for factor in _FACTORS]
            for name, each in entries.items()
        }
        chosen = {name: own[0] for name, own in rates.items() if len(own) == 1}
        left, rows = {name: own for name, own in rates.items() if name not in chosen}, {}
        for share, most in _ROUNDS:
            left = {name: own[:most] for name, own in left.items()}
            for name, runs in self._train(entries, left, range(self.tune_seeds), share, folder / "tuning").items():
                left[name] = sorted(runs, key=lambda rate: self._standing(runs[rate]))
                best = runs[left[name][0]]
                arrived = [run.responses_to_target is not None for run in best]
                if all(arrived) or (share == 1 and any(arrived)):
                    chosen[name] = left.pop(name)[0]
                elif share == 1:
                    rows[name] = {"lr": left[name][0], "last_reward": _last_reward(best)}
        reported = range(self.tune_seeds, self.tune_seeds + self.seeds)
        finals = self._train(entries, {name: [rate] for name, rate in chosen.items()}, reported, 1, folder / "reported")
        for name, rate in chosen.items():
            at_edge = len(rates[name]) > 1 and rate in (rates[name][0], rates[name][-1])
            rows[name] = {"lr": rate, "lr_at_edge": int(at_edge)} | self._summary(finals[name][rate])
        return {name: row | {"training": str(self)} for name, row in rows.items()}

    def _settings(self, settings: Mapping[str, Any], share: float) -> dict[str, Any]:
        config = make_plan(None, settings).config
        steps = math.ceil(share * self.max_responses / (config.prompts_per_step * config.group_size))
        quiet = {"eval_every": 0, "save_every": 0, "rollouts_every": 0}
        return {**settings, **quiet, "target": self.target, "steps": steps}

    def _train(
        self,
        entries: Mapping[str, Mapping[str, Any]],
        rates: Mapping[str, Sequence[float]],
        seeds: range,
        share: float,
        folder: Path,
    ) -> dict[str, dict[float, list[Run]]]:
        """One sweep, which extends the runs that an earlier round left in `folder`."""
        points = {
            f"{name} lr {rate!r} seed {seed}": (name, rate, seed)
            for name, own in rates.items()
            for rate in own
            for seed in seeds
        }
        if not points:
            return {}
        grid = {
            label: self._settings(entries[name], share) | {"lr": rate, "seed": seed}
            for label, (name, rate, seed) in points.items()
        }
        done = sweep(grid={"point": grid}, out=folder, workers=self.workers, threads=self.threads or 1)
        runs: dict[str, dict[float, list[Run]]] = {name: {rate: [] for rate in own} for name, own in rates.items()}
        for (label, (name, rate, _)), run in zip(points.items(), done.status, strict=True):
            cause = done.failed.get(run, "").partition("\n")[0]
            # A run that diverged is a result: it did not arrive.
            require(not cause or "finite" in cause, f"Training failed at {label}: {cause}")
            runs[name][rate].append(Run(folder / run))
        return runs

    def _needed(self, runs: Sequence[Run]) -> list[float]:
        needed = [run.responses_to_target for run in runs]
        require(0 not in needed, f"The held-out reward is at {self.target} before any training. Raise target.")
        return [self.max_responses if each is None else each for each in needed]

    def _standing(self, runs: Sequence[Run]) -> tuple[int, float, float]:
        missing = sum(run.responses_to_target is None for run in runs)
        return missing, float(np.log(self._needed(runs)).mean()), -float(np.nan_to_num(_last_reward(runs), nan=-np.inf))

    def _summary(self, runs: Sequence[Run]) -> dict[str, Any]:
        needed, steps = self._needed(runs), [row for run in runs for row in run.metrics]
        sampled = len(steps) * runs[0].settings["prompts_per_step"] * runs[0].settings["group_size"]
        return with_ends("responses", np.exp(mean_interval(np.log(needed)))) | {
            "arrived": sum(run.responses_to_target is not None for run in runs),
            "seeds": len(runs),
            "by_seed": " ".join(f"{each:.1f}" for each in needed),
            "last_reward": _last_reward(runs),
            "training_calls": sum(row["reward_calls"] for row in steps) / sampled,
            "training_seconds": sum(row["seconds"] for row in steps) / len(runs),
        }


def gain(by_seed: str, grpo_by_seed: str) -> dict[str, float]:
    """The geometric mean of GRPO's responses over these, paired by seed."""
    own, theirs = (np.log(np.array(text.split(), dtype=float)) for text in (by_seed, grpo_by_seed))
    return with_ends("gain", np.exp(mean_interval(theirs - own)))


def _last_reward(runs: Sequence[Run]) -> float:
    return float(np.mean(np.array([run.evaluations[-1]["reward"] for run in runs], dtype=float)))
