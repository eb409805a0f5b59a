"""What a run's checkpoint holds: the trained weights, the optimiser's state, and that of the stages and the source."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from credit.core.chain import under_prefix
from credit.core.errors import require
from credit.models.optimizer import Optimizer
from credit.training.batch_source import BatchSource
from credit.training.build import Setup
from credit.training.recorder import Recorder

logger = logging.getLogger("credit")
_SOURCE_PREFIX = "source/"


class Checkpoints:
    def __init__(self, setup: Setup, optimizer: Optimizer, source: BatchSource, recorder: Recorder) -> None:
        self._setup = setup
        self._optimizer = optimizer
        self._source = source
        self._recorder = recorder
        self._saved_step = 0

    def resume(self) -> int:
        """Load the run folder's checkpoint, and return its step; 0 if there is none."""
        setup = self._setup
        step, state = self._recorder.load_checkpoint(setup.fingerprint)
        require(
            step <= setup.config.steps, f"{self._recorder.path} is at step {step} already. Raise steps to continue."
        )
        if state:
            self._optimizer.load_state_dict(state)
            setup.plan.chain.load_state_dict(state, setup.policy.device)
            self._source.load_state_dict(under_prefix(state, _SOURCE_PREFIX))
            logger.info("Resuming after step %d", step)
        self._saved_step = step
        return step

    def save(self, step: int) -> None:
        """Save the state after `step`, unless that has been done."""
        if step == self._saved_step:
            return
        if self._setup.dist.is_main:  # the other ranks need not even copy their state
            state = self._optimizer.state_dict() | self._setup.plan.chain.state_dict()
            for name, value in self._source.state_dict().items():
                state[_SOURCE_PREFIX + name] = value
            self._recorder.save_checkpoint(step, state, self._setup.fingerprint)
        self._saved_step = step

    @contextmanager
    def save_on_failure(self, finished_step: int) -> Iterator[None]:
        """Around work that changes no state: if it fails or is interrupted, the finished steps are kept."""
        try:
            yield
        except BaseException:
            if finished_step > self._saved_step:
                self.save(finished_step)
                logger.warning("Saved step %d. Resume with --resume --out %s", finished_step, self._recorder.path)
            raise
