"""`sentiment`: distilgpt2 learns to continue a review so that a classifier finds it positive."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from credit.tasks.task import Task

SUBJECTS = ("movie", "film", "book", "meal", "hotel", "show", "game", "album")
HELD_OUT_SUBJECTS = ("play", "concert", "restaurant", "story")


@dataclass(frozen=True)
class Sentiment(Task, name="sentiment"):
    """The reward is the SST-2 classifier's probability that the prompt with its continuation is positive."""

    defaults = {
        "model": "distilbert/distilgpt2",
        "reward": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "steps": 32,
        "lr": 5e-5,
        "prompts_per_step": 2,
        "max_new_tokens": 12,
        "freeze_embeddings": True,
    }

    def data(self) -> tuple[Any, Any]:
        return _openings(SUBJECTS), _openings(HELD_OUT_SUBJECTS)


def _openings(subjects: tuple[str, ...]) -> list[str]:
    return [" ".join(words) for words in product(("The", "This"), subjects, ("was", "is"))]
