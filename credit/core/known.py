"""`KnownReward`: a reward that can also be read as a finite automaton, so that true values can be computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

FINISHED = -1


class Moves(NamedTuple):
    """What each of V tokens does at one position, in each of S states, for each of P prompts. Both are [P, S, V].

    Attributes:
        following: the next state, or FINISHED once nothing more can be earned. Every response begins in state 0.
        earned: the part of the reward that the token settles.
    """

    following: Tensor
    earned: Tensor


@dataclass(frozen=True)
class KnownReward:
    """`grade` takes lists of prompts and of responses' ids. `moves` takes prompts' ids, [P, L], on the CPU."""

    name: str
    grade: Callable[[Sequence[str], Sequence[Sequence[int]]], list[float]]
    moves: Callable[[Tensor], Sequence[Moves]]

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, prompts: Sequence[str], completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return self.grade(prompts, completion_ids)
