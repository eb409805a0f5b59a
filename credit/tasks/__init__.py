"""What to train on: prompts, a reward, and settings that suit them."""

from credit.tasks import arithmetic_chain, calculator, gsm8k, labelling, maze, sentiment
from credit.tasks.task import Task

__all__ = ["Task", "arithmetic_chain", "calculator", "gsm8k", "labelling", "maze", "sentiment"]
