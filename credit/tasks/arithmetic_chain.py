"""`chain`: four steps of arithmetic mod 5, for a tiny model whose teacher had one bad habit.

    2 +1 *3 +2 *2 =   ->   so +1 3 so *3 4 so +2 1 so *2 2 <eos>

The teacher does *3 as +3 more often than not, so greedy decoding does not already solve the task.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from credit.core.errors import require
from credit.rewards.automaton import FINISHED, AutomatonReward, Transitions
from credit.tasks.task import Task
from credit.tasks.warm_start import EOS, PAD, tiny_reward_model, warm_start

DIGITS = ("0", "1", "2", "3", "4")
OPERATIONS = ("+1", "+2", "+3", "*2", "*3", "*4")
FILLERS = ("so", "then", "next")
WORDS = (*DIGITS, *OPERATIONS, *FILLERS, "=", EOS, PAD)
STEPS, HELD_OUT = 4, 512
HABIT_RATE, SLIP_RATE = 0.55, 0.1
SPOILT_RATE, MISCOPY_RATE, CUT_RATE = 0.15, 0.25, 0.08


def calculate(digit: int, operation: str) -> int:
    operand = int(operation[1])
    return (digit + operand if operation[0] == "+" else digit * operand) % len(DIGITS)


_RESULTS = torch.tensor([[calculate(digit, operation) for digit in range(len(DIGITS))] for operation in OPERATIONS])


def chain_answer(prompts: Sequence[str], completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """1 if the format is exact and the last digit is right, else 0. Mistakes on the way may cancel."""
    rewards = []
    for prompt, ids in zip(prompts, completion_ids, strict=True):
        require(
            max(ids, default=0) < len(WORDS),
            "chain grades its own tiny vocabulary. Leave out model=, or use another task.",
        )
        (start, *operations, _), words = prompt.split(), [WORDS[token] for token in ids]
        answer = int(start)
        for operation in operations:
            answer = calculate(answer, operation)
        well_formed = (
            len(words) == 3 * len(operations) + 1
            and set(words[0:-1:3]) <= set(FILLERS)
            and words[1::3] == operations
            and set(words[2::3]) <= set(DIGITS)
            and words[-1] == EOS
        )
        rewards.append(float(well_formed and words[-2] == str(answer)))
    return rewards


def chain_marked(prompts: Sequence[str], completion_ids: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    """`chain_answer`, and for each step's result 1 if it follows from the digit before it, else 0."""
    results = []
    for prompt, ids, reward in zip(prompts, completion_ids, chain_answer(prompts, completion_ids), strict=True):
        (start, *operations, _), scores = prompt.split(), list[float | None]([None] * len(ids))
        for place, operation in zip(range(2, len(ids), 3), operations, strict=False):
            before = ids[place - 3] if place > 2 else int(start)
            scores[place] = float(before < len(DIGITS) and ids[place] == calculate(before, operation))
        results.append({"reward": reward, "tokens": scores})
    return results


def _moves(prompts: Tensor) -> list[Transitions]:
    """`chain_answer` as an automaton. A state holds the digits written so far, and forgets the fillers."""
    tokens, answers, moves = torch.arange(len(WORDS)), prompts[:, 0], []
    fillers = torch.tensor([word in FILLERS for word in WORDS])

    def add(allowed: Tensor, following: Tensor, earned: Tensor | None = None) -> None:
        following = following.where(allowed, FINISHED).expand(len(prompts), -1, -1)
        moves.append(
            Transitions(following, (torch.zeros(()) if earned is None else earned).double().expand_as(following))
        )

    for step, operations in enumerate(prompts[:, 1:-1].unbind(1)):
        states, answers = torch.arange(len(DIGITS) ** step)[:, None], _RESULTS[operations - len(DIGITS), answers]
        add(fillers, states)
        add(tokens == operations[:, None, None], states)
        if step + 3 < prompts.shape[1]:
            add(tokens < len(DIGITS), states * len(DIGITS) + tokens)
        else:
            add(tokens == answers[:, None, None], states)
            add(torch.zeros_like(fillers), states, tokens == WORDS.index(EOS))
    return moves


@dataclass(frozen=True)
class ArithmeticChain(Task, name="chain"):
    """`fillers` is how many words the teacher opens a step with. With three, they hold most of the entropy."""

    defaults = {
        "reward": "chain_answer",
        "steps": 150,
        "lr": 3e-4,
        "max_new_tokens": 3 * STEPS + 1,
        "micro_batch_tokens": 4096,
        "eval_every": 50,
        "eval_prompts": HELD_OUT,
        "precision": "fp32",
    }
    rewards = {"chain_answer": AutomatonReward("chain_answer", chain_answer, _moves), "marked": chain_marked}

    fillers: int = 1

    def check(self) -> None:
        require(1 <= self.fillers <= len(FILLERS), "chain: fillers must be 1, 2 or 3.")

    def model(self) -> Path:
        return warm_start(f"chain-v1-fillers{self.fillers}", WORDS, self.demonstrations, STEPS + 2, steps=800)

    def reward(self, name: str) -> Any:
        """`chain_model` is a tiny reward model that has learnt whether every step is right."""
        if name != "chain_model":
            return super().reward(name)
        return tiny_reward_model(f"chain-reward-v1-fillers{self.fillers}", WORDS, self.model(), self.judged, steps=2000)

    def data(self) -> tuple[Any, Any]:
        prompts = [" ".join(WORDS[token] for token in ids) for ids in _prompt_ids().tolist()]
        return prompts[HELD_OUT:], prompts[:HELD_OUT]

    def demonstrations(self, count: int = 64) -> Tensor:
        """[count, 19]: training prompts followed by the teacher's responses, which carry on from their mistakes."""
        prompts = _prompt_ids()[torch.randint(HELD_OUT, len(_prompt_ids()), (count,))]
        digit, response = prompts[:, 0], []
        for operation in prompts[:, 1:-1].unbind(1):
            habit = (operation == WORDS.index("*3")) & (torch.rand(count) < HABIT_RATE)
            digit = _RESULTS[operation.masked_fill(habit, WORDS.index("+3")) - len(DIGITS), digit]
            slip = torch.randint(1, len(DIGITS), (count,)) * (torch.rand(count) < SLIP_RATE)
            digit = (digit + slip) % len(DIGITS)
            response += [WORDS.index(FILLERS[0]) + torch.randint(self.fillers, (count,)), operation, digit]
        return torch.column_stack([prompts, *response, torch.full((count,), WORDS.index(EOS))])

    def judged(self, count: int = 64) -> tuple[Tensor, Tensor]:
        """Demonstrations as a reward model reads them, some spoilt; and each word as it should have been.

        Some have a random word, perhaps where they should stop, some work through another prompt, and some stop
        early. A policy soon finds whichever of these faults the reward model has not seen.
        """
        ids, opening, first_filler = self.demonstrations(count), STEPS + 2, WORDS.index(FILLERS[0])
        ids[:, -1] = WORDS.index(PAD)
        for rate, places, words in (
            (MISCOPY_RATE, (1, STEPS + 1), (len(DIGITS), first_filler)),
            (SPOILT_RATE, (opening, ids.shape[1]), (0, WORDS.index(EOS))),
        ):
            rows = (torch.rand(count) < rate).nonzero()[:, 0]
            ids[rows, torch.randint(*places, rows.shape)] = torch.randint(*words, rows.shape)
        operations, corrected = ids[:, 1 : STEPS + 1], ids.clone()
        digits_before = torch.column_stack([ids[:, 0], ids[:, opening + 2 : -2 : 3]]) % len(DIGITS)
        corrected[:, opening::3].clamp_(first_filler, first_filler + len(FILLERS) - 1)
        corrected[:, opening + 1 :: 3] = operations
        corrected[:, opening + 2 :: 3] = _RESULTS[operations - len(DIGITS), digits_before]
        corrected[:, -1] = WORDS.index(PAD)
        ends = torch.randint(opening, ids.shape[1] - 1, (count, 1))
        cut = (torch.rand(count, 1) < CUT_RATE) & (torch.arange(ids.shape[1]) >= ends)
        return ids.masked_fill(cut, WORDS.index(PAD)), corrected


@cache
def _prompt_ids() -> Tensor:
    """All 6,480 prompts in a fixed random order; the first ones are held out."""
    prompts = itertools.product(DIGITS, *[OPERATIONS] * STEPS, ["="])
    ids = torch.tensor([[WORDS.index(word) for word in prompt] for prompt in prompts])
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
