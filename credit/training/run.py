"""`Run`: what a run folder holds, and its report."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.interop.export import stored_credit
from credit.interop.parquet import read_rollouts
from credit.models.loading import load_tokenizer
from credit.policy import Policy
from credit.training.config import read_settings
from credit.training.run_folder import CONFIG, EVALUATIONS, METRICS, REPORT, RunFolder
from credit.views.curves import Curves, Line
from credit.views.view import document, render

_DRAWN = (
    *("reward", "tied_groups", "differs_from_grpo", "length", "entropy", "kl"),
    *("accuracy", "margin", "loss", "grad_norm", "value_loss"),
)
_REPORTED_RESPONSES = 16


class Run:
    """A run, finished or not. In a notebook it shows its report.

    Attributes:
        folder, settings: where it is, and its resolved settings.
        metrics, evaluations: the rows of metrics.jsonl and eval.jsonl.
        steps: those whose rollouts were saved.
    """

    def __init__(self, folder: Path, policy: Policy | None = None) -> None:
        self.folder, self._files, self._policy = folder, RunFolder(folder), policy
        self.settings = read_settings(folder / CONFIG)
        self.metrics, self.evaluations = self._files.read_log(METRICS), self._files.read_log(EVALUATIONS)
        self.steps = self._files.saved_steps()

    @property
    def policy(self) -> Policy:
        """The trained model, loaded on first use."""
        if self._policy is None:
            require((self.folder / "model").exists(), f"{self.folder} has no final model yet. Finish it: --resume.")
            self._policy = Policy.load(self.folder / "model")
        return self._policy

    def holding(self, policy: Policy) -> "Run":
        """Itself, with the trained model at hand."""
        self._policy = policy
        return self

    @property
    def responses_to_target(self) -> float | None:
        """How many responses, redrawn ones too, were sampled before the held-out reward reached `target`."""
        steps = steps_to_reach(self.settings.get("target"), self.evaluations)
        if steps is None:
            return None
        size = self.settings["prompts_per_step"] * self.settings["group_size"]
        redrawn = sum(row.get("redrawn", 0) * min(max(steps - row["step"] + 1, 0), 1) for row in self.metrics)
        return steps * size + redrawn

    def rollouts(self, step: int = -1) -> Rollouts:
        """The batch of a step, counting from 1; or from -1, the last one saved."""
        return self.credit(step).rollouts

    def credit(self, step: int = -1) -> Credit:
        """The credit that a step was trained on, as `rollouts` counts steps."""
        require(self.steps, f"{self.folder} holds no rollouts. To keep them, train with rollouts_every above 0.")
        step = self.steps[step] if -len(self.steps) <= step < 0 else step
        shown = self.steps if len(self.steps) < 8 else f"{str(self.steps[:3])[:-1]}, ..., {self.steps[-1]}]"
        require(step in self.steps, f"{self.folder} has no rollouts of step {step}, only of {shown}.")
        rollouts, saved = read_rollouts(self._files.rollouts_file(step)), self.folder / "model"
        if self._policy is not None:
            rollouts = rollouts.with_tokenizer(self._policy.tokenizer)
        elif (saved / "tokenizer_config.json").exists():
            rollouts = rollouts.with_tokenizer(load_tokenizer(saved))
        return stored_credit(rollouts)

    def to_frame(self) -> Any:
        """The metrics as a pandas DataFrame with a row a step, and the evaluations as its columns "eval/NAME"."""
        import pandas as pd

        metrics, held_out = (
            pd.DataFrame(rows or {"step": []}).set_index("step") for rows in (self.metrics, self.evaluations)
        )
        return metrics.join(held_out.add_prefix("eval/"), how="outer").reset_index()

    def plot(self, *names: str) -> Curves:
        """The main metrics, or those named, against the step. Each is drawn with its held-out value, if it has one."""
        logs = {"training": self.metrics, "held out": self.evaluations}
        known = {key for rows in logs.values() for row in rows for key in row} - {"step"}
        require(known, f"{self.folder} has not logged a step yet.")
        require(known >= set(names), f"{self.folder} has no metric {set(names) - known}, only {sorted(known)}.")
        lines = []
        # On policy the loss says nothing, so it is drawn only for a run that has no reward.
        for name in names or [name for name in _DRAWN if name != "loss" or "reward" not in known]:
            for label, rows in logs.items():
                if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                    lines.append(Line(name, label, *zip(*points, strict=True)))
        return Curves(lines, "step")

    def write_report(self) -> None:
        self._files.write(REPORT, document(self.folder.name, self._repr_html_()))

    def _repr_html_(self) -> str:
        maps = {}
        for step in dict.fromkeys(self.steps[:1] + self.steps[-1:]):
            credit = self.credit(step)
            # Groups with no credit at all have nothing to show, so they come last.
            silent = ~torch.isin(credit.rollouts.groups, credit.rollouts.groups[credit.advantages.any(-1)])
            rows = silent.int().argsort(stable=True)[:_REPORTED_RESPONSES].tolist()
            maps[step] = (credit.show().only(rows).fragment(), len(rows), len(silent))
        return render("report", run=self, curves=self.plot().fragment() if self.metrics else "", maps=maps)

    def __repr__(self) -> str:
        last = self.metrics[-1] if self.metrics else {}
        key = "loss" if last and "reward" not in last else "reward"
        return f"Run({str(self.folder)!r}, steps={len(self.metrics)}, last {key}={last.get(key)})"


def steps_to_reach(target: float | None, evaluations: Sequence[Mapping[str, Any]]) -> float | None:
    """Where the line through the held-out rewards first gets there."""
    before = None
    for step, reward in ((row["step"], row["reward"]) for row in (evaluations if target is not None else ())):
        if reward is not None and reward >= target:
            return step if before is None else step - (step - before[0]) * (reward - target) / (reward - before[1])
        if reward is not None and reward < target:
            before = step, reward
    return None


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open a run folder. No model is loaded until `policy` is read."""
    path = Path(folder).expanduser()
    require((path / CONFIG).is_file(), f"{folder} is not a run folder: it has no {CONFIG}. Correct the path.")
    return Run(path)
