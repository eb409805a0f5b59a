"""What a run's checkpoint holds: the trained weights, the optimiser's state, and that of the stages and the source."""

import logging

from credit.core.chain import under_prefix
from credit.core.errors import require
from credit.models.optimizer import Optimizer
from credit.teachers import Followers
from credit.training.batches.source import BatchSource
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

    def resume(self) -> tuple[int, list[str]]:
        """Load the run folder's checkpoint. Returns its step, 0 if there is none, and what has changed since."""
        setup = self._setup
        step, state, changes = self._recorder.load_checkpoint(setup.inputs, self._optimizer.owner_of)
        require(
            step <= setup.config.steps, f"{self._recorder.path} is at step {step} already. Raise steps to continue."
        )
        if step > 0:
            self._optimizer.load_state_dict(state)
            setup.plan.chain.load_state_dict(state, setup.policy.device)
            Followers(setup.models).load_state_dict(state)
            self._source.load_state_dict(under_prefix(state, _SOURCE_PREFIX))
            logger.info("Resuming after step %d", step)
        return step, changes

    def write(self, step: int) -> None:
        """Unless the optimiser is sharded, rank 0 needs no other rank for this, so it can save when they have died."""
        dist = self._setup.dist
        state = self._optimizer.state_dict()
        if self._optimizer.is_sharded:
            state = dist.gather_tensors(state)
        if not dist.is_main:
            return
        state |= self._setup.plan.chain.state_dict()
        state |= Followers(self._setup.models).state_dict()
        for name, value in self._source.state_dict().items():
            state[_SOURCE_PREFIX + name] = value
        self._recorder.save_checkpoint(step, state, self._setup.inputs)
