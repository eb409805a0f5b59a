"""`maze`: a tiny model walks to a goal, by the rules of LMRL-Gym's mazes (arXiv 2311.18232).

    at walls:up,down r1c2  ->  move right  ->  at walls:up r1c3  ->  move down  ->  ...

Its one layer sees three tokens, so it knows only the cell that it is in, and its true values can be computed exactly.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.errors import require
from credit.rewards.automaton import FINISHED, Automaton, Transitions
from credit.tasks.task import Task
from credit.tasks.warm_start import PAD, warm_start
from credit.text.prompts import Example

Cell = tuple[int, int]
DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
LAYOUTS = {
    "u": ["#####", "#...#", "#.#.#", "#.#G#"],
    "double_t": [
        "#" * 13,
        "#.....#.....#",
        *["###.#####.###"] * 3,
        "###.......###",
        *["######.######"] * 2,
        "######G######",
    ],
}
# For a move, a malformed action, and reaching the goal.
PAYMENTS = {"goal": (0.0, -1.0, 1.0), "steps": (-1.0, -4.0, 0.0)}
SEEN, WRITTEN = 3, 2  # tokens in an observation, and in an action


@dataclass(frozen=True)
class Maze(Task, name="maze"):
    """`payment` "goal" is 1 at the goal and -1 for a malformed action; "steps" is -1 a move and -4 if malformed."""

    defaults = {
        "steps": 60,
        "lr": 1e-3,
        "max_turns": 16,
        "max_new_tokens": WRITTEN,
        "micro_batch_tokens": 8192,
        "eval_every": 10,
        "eval_samples": 8,
        "precision": "fp32",
    }

    layout: Literal["double_t", "u"] = "double_t"
    payment: Literal["goal", "steps"] = "goal"

    @cached_property
    def cells(self) -> list[Cell]:
        """The goal is the last."""
        rows = enumerate(LAYOUTS[self.layout])
        return [(row, column) for row, line in rows for column, mark in enumerate(line) if mark != "#"]

    @cached_property
    def words(self) -> tuple[str, ...]:
        seen = sorted({word for cell in self.cells for word in self.observe(cell).split()})
        return (*DIRECTIONS, "move", *seen, PAD)

    def moved(self, cell: Cell, direction: str) -> Cell:
        target = (cell[0] + DIRECTIONS[direction][0], cell[1] + DIRECTIONS[direction][1])
        return target if target in self.cells else cell

    def observe(self, cell: Cell) -> str:
        walls = ",".join(direction for direction in DIRECTIONS if self.moved(cell, direction) == cell)
        return f"at walls:{walls} r{cell[0]}c{cell[1]}"

    def outcome(self, cell: Cell, action: str) -> tuple[Cell, float]:
        (verb, _, direction), (step, malformed, goal) = action.strip().partition(" "), PAYMENTS[self.payment]
        if verb != "move" or direction not in DIRECTIONS:
            return cell, malformed
        cell = self.moved(cell, direction)
        return cell, goal if cell == self.cells[-1] else step

    @cached_property
    def starts(self) -> dict[str, Cell]:
        return {self.observe(cell): cell for cell in self.cells[:-1]}

    def environment(self) -> Any:
        return _Rules(self)

    def data(self) -> tuple[Any, Any]:
        """Every start, for training and for evaluation alike: there is one maze, and nothing to generalise to."""
        return list(self.starts), list(self.starts)

    def prepare(self, examples: list[Example]) -> list[Example]:
        for prompt in (str(example["prompt"]) for example in examples):
            require(
                prompt in self.starts, f"maze has no start {prompt!r:.60}. Write one as {next(iter(self.starts))!r}."
            )
        return examples

    def model(self) -> Path:
        return warm_start(f"maze-v1-{self.layout}", self.words, self.demonstrations, SEEN, steps=500, window=SEEN)

    def demonstrations(self, count: int = 128) -> Tensor:
        """Single turns of a teacher who avoids the walls, and has no idea where the goal is."""
        ways = [[self.moved(cell, each) != cell for each in DIRECTIONS] for cell in self.cells]
        cells = torch.randint(len(self.cells) - 1, (count,))
        directions = torch.multinomial(torch.tensor(ways).float()[cells], 1)
        return torch.column_stack(
            [self.observed_ids[cells], torch.full((count,), self.words.index("move")), directions]
        )

    @cached_property
    def observed_ids(self) -> Tensor:
        return torch.tensor([[self.words.index(word) for word in self.observe(cell).split()] for cell in self.cells])

    @cached_property
    def turn(self) -> list[Transitions]:
        """One turn as an automaton, for one prompt. A state is a cell; after a verb, also whether that was "move"."""
        cells, tokens = torch.arange(len(self.cells))[:, None], torch.arange(len(self.words))
        verbs = [(cell, verb) for cell in self.cells for verb in ("", "move ")]
        outcomes = [[self.outcome(cell, verb + word) for word in self.words] for cell, verb in verbs]
        landed = torch.tensor([[self.cells.index(cell) for cell, _ in row] for row in outcomes])
        earned = torch.tensor([[reward for _, reward in row] for row in outcomes], dtype=torch.float64)
        nothing = torch.zeros(len(cells), len(tokens), dtype=torch.float64)
        return [
            Transitions(2 * cells + (tokens == self.words.index("move")), nothing),
            Transitions(landed.where(landed != len(cells) - 1, FINISHED), earned),
            *(
                Transitions(cells.where(tokens == ids[:, None], FINISHED), nothing, forced=True)
                for ids in self.observed_ids.T
            ),
        ]


class Walk:
    """One episode."""

    def __init__(self, maze: Maze) -> None:
        self.maze = maze

    def reset(self, *, seed: int, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        self.cell = self.maze.starts[options["prompt"]]
        return self.maze.observe(self.cell), {"state": self.cell}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.cell, reward = self.maze.outcome(self.cell, action)
        return self.maze.observe(self.cell), reward, self.cell == self.maze.cells[-1], False, {"state": self.cell}


@dataclass(frozen=True)
class _Rules:
    maze: Maze
    turns: int = 0

    def __call__(self) -> Walk:
        return Walk(self.maze)

    def automaton(self, max_turns: int, max_new_tokens: int) -> Automaton | None:
        return _Rules(self.maze, max_turns) if max_new_tokens == WRITTEN else None

    def moves(self, prompts: Tensor) -> list[Transitions]:
        matches = prompts[:, -1:] == self.maze.observed_ids[:, -1]
        require(
            matches.any(-1).all(), "The maze's exact values need its own tiny model. Use oracle(method=monte_carlo)."
        )
        turn, starts, size = self.maze.turn, matches.int().argmax(-1, keepdim=True), (len(prompts), -1, -1)
        each = [Transitions(after.expand(size), earned.expand(size), forced) for after, earned, forced in turn]
        return [Transitions(turn[0].following[starts], turn[0].earned[starts]), *(each * self.turns)[1:]]
