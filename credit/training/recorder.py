"""`Recorder`: all that the trainer writes to its run folder and its trackers, and reads back from the folder."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from credit.core.columns import ANNOTATIONS
from credit.core.credit import Credit
from credit.core.digests import weights_digest
from credit.distributed import DistContext
from credit.policy import Policy
from credit.training.build import Setup
from credit.training.checkpoint_file import Checkpoint, RunInputs
from credit.training.plan import Plan
from credit.training.run import Run
from credit.training.run_folder import EVALUATIONS, METRICS, RunFolder
from credit.training.trackers import Trackers

logger = logging.getLogger("credit")


class Recorder:
    """Only rank 0 has the folder. On the other ranks, writing does nothing, and reading gives what rank 0 read."""

    def __init__(
        self, path: Path, plan: Plan, trackers: Trackers, dist: DistContext, *, allow_changes: bool = False
    ) -> None:
        self.path = path
        self._allow_changes = allow_changes
        self._plan = plan
        self._trackers = trackers
        self._dist = dist
        self._folder = RunFolder(path) if dist.is_main else None

    def begin(self, setup: Setup, step: int, changes: Sequence[str]) -> None:
        """Record the run's settings and how it computes, as it starts or resumes after `step`."""
        if self._folder is None:
            return
        network = setup.policy.network
        about: dict[str, Any] = {
            "chain": str(self._plan.chain),
            "device": str(network.model.device),
            "precision": network.precision,
            **network.backends(),
        }
        if self._dist.world_size > 1:
            about["processes"] = self._dist.world_size
        logger.info("; ".join(f"{key}: {value}" for key, value in about.items()))
        if step > 0:
            earlier = self._folder.about()
            self._warn_if_world_size_changed(earlier.get("processes", 1))
            about["starting_weights"] = earlier.get("starting_weights")
        else:
            about["starting_weights"] = weights_digest(network.model.parameters())
        self._folder.begin(self._plan.settings(), about, step, setup.inputs.provenance, changes)
        self._trackers.start(self.path, self._plan.settings(), step)

    def record_credit(self, step: int, credit: Credit) -> None:
        """Save the step's rollouts with their credit, if that is due."""
        if self._folder is None:
            return
        chain = self._plan.chain
        if step == 1 and ANNOTATIONS in credit.rollouts.columns and ANNOTATIONS not in chain.needs_columns:
            logger.warning("The reward scores parts of responses, but %s reads none: see spans.", chain)
        config = self._plan.config
        if config.rollouts_every and (step == 1 or config.is_due(config.rollouts_every, step)):
            self._folder.save_rollouts(step, credit)

    def log_step(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._folder is not None:
            self._folder.log(METRICS, {"step": step, **metrics})
            self._trackers.log(step, metrics)

    def log_evaluation(self, step: int, results: Mapping[str, float]) -> None:
        if self._folder is not None:
            self._folder.log(EVALUATIONS, {"step": step, **results})
            self._trackers.log(step, {f"eval/{name}": value for name, value in results.items()})
            logger.info("Held out, step %d: %s", step, ", ".join(f"{k} {v:.3g}" for k, v in results.items()))

    def save_checkpoint(self, step: int, state: Mapping[str, Tensor], inputs: RunInputs) -> None:
        if self._folder is not None:
            self._folder.save_checkpoint(step, state, inputs)

    def save_adapter(self, policy: Policy) -> None:
        if self._folder is not None:
            self._folder.save_adapter(policy)

    def finish(self, policy: Policy) -> None:
        """Write the final model and the report."""
        with self._dist.fail_together():
            if self._folder is not None:
                self._folder.save_model(policy)
                Run(self.path, policy).write_report()

    def read_log(self, name: str) -> list[dict[str, Any]]:
        return self._dist.run_on_main(lambda: RunFolder(self.path).read_log(name))

    def load_checkpoint(self, inputs: RunInputs) -> Checkpoint:
        folder = RunFolder(self.path, allow_changes=self._allow_changes)
        return self._dist.run_on_main(lambda: folder.load_checkpoint(inputs))

    def _warn_if_world_size_changed(self, before: int | None) -> None:
        if before != self._dist.world_size:
            logger.warning(
                f"This run had {before} processes and now has {self._dist.world_size}. Its batches and updates stay "
                "the same in size and meaning, but it cannot repeat an unbroken run bit for bit: sums round "
                "differently, and a reward that draws random numbers gets others."
            )
