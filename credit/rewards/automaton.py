"""`AutomatonReward`: a reward that can also be read as a finite automaton, so that true values can be computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

FINISHED = -1


class Transitions(NamedTuple):
    """What each of V tokens does at one position, in each of S states, for each of P prompts. Both are [P, S, V].

    Attributes:
        following: the next state, or FINISHED once nothing more can be earned. Every response begins in state 0.
        earned: the part of the reward that the token settles.
        forced: an environment writes here, and its token is the one that does not lead to FINISHED.
    """

    following: Tensor
    earned: Tensor
    forced: bool = False


class Automaton(Protocol):
    def moves(self, prompts: Tensor, /) -> Sequence[Transitions]:
        """For each position, given the prompts' ids, [P, L], on the CPU."""


@dataclass(frozen=True)
class AutomatonReward:
    """`grade` takes lists of prompts and of responses' ids. `moves` takes prompts' ids, [P, L], on the CPU."""

    name: str
    grade: Callable[[Sequence[str], Sequence[Sequence[int]]], list[float]]
    moves: Callable[[Tensor], Sequence[Transitions]]

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, prompts: Sequence[str], completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return self.grade(prompts, completion_ids)
