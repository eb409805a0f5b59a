from collections import deque
from functools import cache

import pytest
import torch

import credit
from credit import Policy, estimate
from credit.tasks.calculator import Calculator
from credit.tasks.maze import DIRECTIONS, Maze
from tests.helpers import close


@pytest.fixture(scope="module")
def walker():
    return Policy.load(Maze().model())


@pytest.mark.parametrize(("layout", "cells", "goal", "farthest"), [("u", 7, (3, 3), 6), ("double_t", 26, (8, 6), 12)])
def test_the_layouts_are_the_published_ones(layout, cells, goal, farthest):
    maze = Maze(layout=layout)
    distances, waiting = {goal: 0}, deque([goal])
    while waiting:
        cell = waiting.popleft()
        for near in {maze.moved(cell, direction) for direction in DIRECTIONS} - distances.keys():
            distances[near] = distances[cell] + 1
            waiting.append(near)
    assert (len(maze.cells), len(distances), maze.cells[-1], max(distances.values())) == (cells, cells, goal, farthest)


@pytest.mark.parametrize("payment", ["goal", "steps"])
def test_the_oracle_is_dynamic_programming_over_cells(walker, payment):
    maze, turns = Maze(payment=payment), 6

    @cache
    def chances(*ids):
        return (walker.model(torch.tensor([ids], device=walker.device)).logits[0, -1].double() / 2).softmax(-1).tolist()

    @cache
    def value(cell, left, *written):
        if len(written) == 2:
            after, reward = maze.outcome(cell, " ".join(maze.words[token] for token in written))
            return reward + (value(after, left - 1) if left > 1 and after != maze.cells[-1] else 0)
        seen = walker.tokenizer(maze.observe(cell))["input_ids"]
        return sum(p * value(cell, left, *written, token) for token, p in enumerate(chances(*seen, *written)))

    played = walker.play(
        maze.environment(), maze.data()[0][-4:], 3, max_turns=turns, max_new_tokens=2, temperature=2, seed=0
    )
    truth = estimate(played, "oracle").advantages
    assert truth.abs().max() > 0.1
    for row, prompt in enumerate(played.columns["prompt"]):
        cell, wanted = maze.starts[prompt], []
        for turn, (verb, way) in enumerate(played.response_ids[row][played.action_mask[row]].view(-1, 2).tolist()):
            values = [value(cell, turns - turn, *written) for written in ((), (verb,), (verb, way))]
            wanted += [values[1] - values[0], values[2] - values[1]]
            cell = maze.outcome(cell, f"{maze.words[verb]} {maze.words[way]}")[0]
        close(truth[row][played.action_mask[row]][None], [wanted], atol=1e-4)


def test_continued_episodes_agree_with_the_exact_values(walker):
    maze = Maze()
    played = walker.play(maze.environment(), maze.data()[0][-2:], 2, max_turns=4, max_new_tokens=2, seed=0)
    exact, sampled = estimate(played, "oracle").advantages, estimate(played, "oracle(method=monte_carlo, samples=200)")
    assert ((sampled.advantages - exact).abs() < 4 * sampled.details["standard_error"] + 0.03).all()
    assert torch.cosine_similarity(sampled.advantages.flatten(), exact.flatten(), 0) > 0.97


def test_a_small_model_learns_it(tmp_path):
    run = credit.train("maze", estimator="gigpo", steps=20, progress=False, out=tmp_path)
    assert run.evaluations[0]["reward"] < 0.2 < 0.5 < run.evaluations[-1]["reward"]


def test_the_audit_covers_turns():
    table = credit.audit("gigpo", "maze", batches=4, progress=False).table.set_index("estimator")
    assert table.loc["oracle", "mean_cosine"] > 0.7
    assert table.loc["gigpo", "correlation"] > table.loc["grpo", "correlation"] > 0


def test_the_calculator():
    tool = Calculator()
    assert tool.reset(seed=0, options={"prompt": "What is 7 * 6?", "answer": 42})[0][-1]["content"] == "What is 7 * 6?"
    assert tool.step("CALC 7*6")[:3] == ("Result: 42", 0, False)
    assert [tool.step(text)[1:3] for text in ("ANSWER 42", "ANSWER 421", "CALC __import__")] == [
        (1, True),
        (0, True),
        (0, False),
    ]
