"""`Saver`: writes a checkpoint when one is due, and when training fails or is stopped."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from credit.models.optimizer import Optimizer

logger = logging.getLogger("credit")


class Saver:
    """`write` saves the present state as that after a step. The run in `folder` has resumed after `saved_step`."""

    def __init__(self, write: Callable[[int], None], optimizer: Optimizer, folder: Path, saved_step: int) -> None:
        self._write = write
        self._optimizer = optimizer
        self._folder = folder
        self._saved_step = saved_step

    def save(self, step: int) -> None:
        """Save the state after `step`, unless that has been done."""
        if step != self._saved_step:
            self._write(step)
            self._saved_step = step

    @contextmanager
    def on_failure(self, finished_step: int) -> Iterator[None]:
        """If the block fails or is stopped before it has updated the weights, the finished steps are kept."""
        updates_before = self._optimizer.updates
        try:
            yield
        except BaseException:
            if self._optimizer.updates == updates_before:
                try:
                    self.save(finished_step)
                except Exception as error:  # as when another rank has died with its part of the state
                    logger.warning("Could not save step %d: %s", finished_step, error)
            if self._saved_step:
                logger.warning("Saved step %d. Resume with --resume --out %s", self._saved_step, self._folder)
            raise
