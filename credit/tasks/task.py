"""`Task`: what a preset supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from credit.core.errors import CreditError
from credit.core.registry import Named, Registry
from credit.text.prompts import Example


@dataclass(frozen=True)
class Task(Named):
    """Each part is used only where the settings do not give one. The fields of a subclass are settings too."""

    registry = Registry("task", "credit.tasks", "credit.tasks")
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Reward functions that `reward=` can name under this task.
    rewards: ClassVar[Mapping[str, Callable[..., Any]]] = {}

    def presets(self) -> Mapping[str, Any]:
        """`defaults`, and any that depend on the task's own settings."""
        return self.defaults

    def model(self) -> Any:
        raise CreditError("Say which model to train: model=NAME_OR_FOLDER.")

    def reward(self, name: str) -> Any:
        """What `reward=NAME` means under this task."""
        return self.rewards.get(name, name)

    def environment(self) -> Any:
        """What makes an episode's environment, if the task has turns."""

    def data(self) -> tuple[Any, Any]:
        """The training prompts, and the held-out ones or None."""
        presets = ", ".join(sorted(self.registry.classes().keys() - {"custom"}))
        raise CreditError(f"Say what to train on: a preset ({presets}), or data=FILE reward=file.py:name.")

    def prepare(self, examples: list[Example]) -> list[Example]:
        """Check or reword the examples, whether the task's own or the user's."""
        return examples


@dataclass(frozen=True)
class Custom(Task, name="custom"):
    """The user's own model, prompts and reward."""
