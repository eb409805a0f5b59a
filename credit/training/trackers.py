"""Sends a run's metrics to TensorBoard or Weights & Biases, through accelerate's trackers."""

import math
import secrets
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from credit.core.errors import require, wrap_errors


def new_wandb_id() -> str:
    return secrets.token_hex(6)  # not from a seeded generator, or runs with one seed would share it


class Trackers:
    def __init__(self, names: Sequence[str]) -> None:
        for name in names:
            require(find_spec(name), f"log_with={name} needs that package: pip install {name}")
        self._names = names
        self._trackers: list[Any] = []

    def start(self, folder: Path, settings: Mapping[str, Any], done: int, wandb_id: str | None) -> None:
        """A resumed run has the `wandb_id` that it began with, and so continues there."""
        for name in self._names:
            from accelerate import PartialState, tracking

            PartialState()  # the trackers' logger asks it which process this is
            if name == "tensorboard":  # purging hides the steps that a killed run took after its checkpoint
                tracker = tracking.TensorBoardTracker(name, folder, purge_step=done + 1 if done else None)
            else:
                tracker = tracking.WandBTracker(
                    "token-credit",
                    name=folder.name,
                    dir=folder,
                    config=dict(settings),
                    id=wandb_id,
                    resume="allow",
                    allow_val_change=True,
                )
            with wrap_errors(f"Cannot start {name}", "Set it up, or drop it from log_with."):
                tracker.start()
            self._trackers.append(tracker)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.log({name: value for name, value in metrics.items() if math.isfinite(value)}, step=step)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()
