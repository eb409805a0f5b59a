"""What to train on: prompts, a reward, and settings that suit them."""

from credit.tasks import arithmetic_chain, gsm8k, labelling, sentiment
from credit.tasks.task import Task

__all__ = ["Task", "arithmetic_chain", "gsm8k", "labelling", "sentiment"]
