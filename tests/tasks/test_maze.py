from collections import deque
from functools import cache

import pytest
import torch

import credit
from credit import Policy, estimate
from credit.tasks.maze import DIRECTIONS, Maze
from tests.helpers import close


@pytest.fixture(scope="module")
def walker():
    return Policy.load(Maze().model())


@pytest.mark.parametrize(("layout", "cells", "goal", "farthest"), [("u", 7, (3, 3), 6), ("double_t", 26, (8, 6), 12)])
def test_the_layouts_are_the_published_ones(layout, cells, goal, farthest):
    maze = Maze(layout=layout)
    distances = {goal: 0}
    queue = deque([goal])
    while queue:
        cell = queue.popleft()
        for neighbour in {maze.moved(cell, direction) for direction in DIRECTIONS} - distances.keys():
            distances[neighbour] = distances[cell] + 1
            queue.append(neighbour)
    assert len(maze.cells) == len(distances) == cells
    assert maze.goal == goal
    assert max(distances.values()) == farthest


@pytest.mark.integration
@pytest.mark.parametrize("payment", ["goal", "steps"])
def test_the_oracle_is_dynamic_programming_over_cells(walker, payment):
    maze = Maze(payment=payment)
    turns = 6
    temperature = 2

    @cache
    def next_token_probs(*ids):
        logits = walker.model(torch.tensor([ids], device=walker.device)).logits[0, -1]
        return (logits.double() / temperature).softmax(-1).tolist()

    @cache
    def value(cell, turns_left, *written):
        if len(written) == 2:
            next_cell, reward = maze.outcome(cell, " ".join(maze.vocab[token] for token in written))
            continues = turns_left > 1 and next_cell != maze.goal
            return reward + (value(next_cell, turns_left - 1) if continues else 0)
        observation = walker.tokenizer(maze.observe(cell))["input_ids"]
        probs = next_token_probs(*observation, *written)
        return sum(prob * value(cell, turns_left, *written, token) for token, prob in enumerate(probs))

    starts, _ = maze.data()
    episodes = walker.play(
        maze.environment(), starts[-4:], 3, max_turns=turns, max_new_tokens=2, temperature=temperature, seed=0
    )
    advantages = estimate(episodes, "oracle").advantages
    assert advantages.abs().max() > 0.1
    for row, prompt in enumerate(episodes.columns["prompt"]):
        cell = maze.starts[prompt]
        mask = episodes.action_mask[row]
        expected = []
        for turn, (verb, direction) in enumerate(episodes.response_ids[row][mask].view(-1, 2).tolist()):
            before = value(cell, turns - turn)
            after_verb = value(cell, turns - turn, verb)
            after_direction = value(cell, turns - turn, verb, direction)
            expected += [after_verb - before, after_direction - after_verb]
            cell, _ = maze.outcome(cell, f"{maze.vocab[verb]} {maze.vocab[direction]}")
        close(advantages[row][mask][None], [expected], atol=1e-4)


def test_continued_episodes_agree_with_the_exact_values(walker):
    maze = Maze()
    starts, _ = maze.data()
    episodes = walker.play(maze.environment(), starts[-2:], 2, max_turns=4, max_new_tokens=2, seed=0)
    exact = estimate(episodes, "oracle").advantages
    sampled = estimate(episodes, "oracle(method=monte_carlo, samples=200)")
    assert ((sampled.advantages - exact).abs() < 4 * sampled.details["standard_error"] + 0.03).all()
    assert torch.cosine_similarity(sampled.advantages.flatten(), exact.flatten(), 0) > 0.97


@pytest.mark.integration
def test_a_small_model_learns_it(tmp_path):
    run = credit.train("maze", estimator="gigpo", steps=20, progress=False, out=tmp_path)
    assert run.evaluations[0]["reward"] < 0.2 < 0.5 < run.evaluations[-1]["reward"]


@pytest.mark.integration
def test_the_audit_covers_turns():
    table = credit.audit("gigpo", "maze", batches=4, progress=False).table.set_index("estimator")
    assert table.loc["oracle", "mean_cosine"] > 0.7
    assert table.loc["gigpo", "correlation"] > table.loc["grpo", "correlation"] > 0
