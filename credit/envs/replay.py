"""Episodes played again: with edited actions, or by the policy from some point on. Both start from the same reset."""

import logging
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.envs.environment import EnvRunner
from credit.envs.episode import START, Episode, ObservationEncoder
from credit.envs.rollout import run_episodes
from credit.text.prompts import examples_of

if TYPE_CHECKING:
    from credit.policy import Policy
    from credit.rewards.reward import Reward

logger = logging.getLogger("credit")
_UNREPEATABLE = (
    "This estimator plays episodes again, but the same reset and actions gave another episode. Draw the environment's "
    "random numbers from the seed that reset is given."
)


def replayed_rewards(arena: EnvRunner, rollouts: Rollouts, row: int, edits: Sequence[Sequence[int]]) -> list[float]:
    """What the environment pays for each edit of an episode. Later actions stay as written, whatever it now shows."""
    length = int(rollouts.response_lengths[row])
    original = rollouts.response_ids[row, :length].tolist()
    labels = zip(rollouts.signals["turn"][row].tolist(), rollouts.action_mask[row].tolist(), original, strict=False)
    runs = [(key[1], [each[2] for each in run]) for key, run in groupby(labels, lambda each: each[:2])]
    wording, earned = ObservationEncoder(rollouts.tokenizer, arena.chat, set(), sys.maxsize), []
    for ids in (original, *edits):
        episode = Episode(arena, wording, rollouts.columns[START][row])
        for action in _actions(list(ids), runs):
            if episode.ending is None:
                episode.submit(action)
        episode.end("cut off")
        if episode.error:
            logger.warning("The environment failed on an edited episode, taken to earn the same: %s", episode.error)
        earned.append(episode.reward)
    paid = float(rollouts.signals["turn_rewards"][row].sum())
    require(earned[0] is None or np.isclose(earned[0], paid, rtol=1e-4, atol=1e-4), _UNREPEATABLE)
    return [paid if each is None else each for each in earned[1:]]


def _actions(ids: list[int], runs: Sequence[tuple[bool, list[int]]]) -> list[list[int]]:
    """Each turn's part of an edit. Edits leave the observations alone, but may delete actions or stop short."""
    actions, position, aligned = [], 0, len(ids) == sum(len(run) for _, run in runs)
    for (written, run), (next_written, seen) in zip(runs, [*runs[1:], (True, [])], strict=True):
        if written and (position < len(ids)):
            end = position + len(run)
            if not (aligned or next_written):
                # It is at most as long as it was, and the observation follows, or as much of that as is left.
                ends = range(min(end, len(ids)), position - 1, -1)
                whole = [each for each in ends if ids[each : each + len(seen)] == seen]
                end = (whole or [each for each in ends if ids[each:] == seen[: len(ids) - each]] or [end])[0]
            actions.append(ids[position:end])
            position = end + (0 if next_written else len(seen))
    return actions


def continued_episodes(
    policy: "Policy", reward: "Reward", rollouts: Rollouts, wanted: Tensor, samples: int, seed: int
) -> Tensor:
    """As `truth.continued_rewards`. One whose environment fails counts as the episode that it came from."""
    arena = reward.arena_of(rollouts)
    ids, mask, starts = rollouts.response_ids.cpu(), rollouts.action_mask.cpu(), rollouts.columns[START]
    rewards = torch.zeros(*ids.shape, samples, dtype=torch.float64)
    for group in rollouts.groups[wanted.any(-1)].unique():
        places = (wanted & (rollouts.groups == group)[:, None]).nonzero().tolist()
        keys = [(repr(starts[row]), *ids[row, :cut].tolist()) for row, cut in places]
        distinct = dict(zip(keys, places, strict=True))
        generator = np.random.default_rng([seed, abs(starts[places[0][0]]["seed"])])
        uniform = torch.from_numpy(generator.random((samples, arena.max_turns * arena.max_new_tokens), np.float32))
        cuts = [place for place in distinct.values() for _ in range(samples)]
        scripts = [ids[row, :cut][mask[row, :cut]].tolist() for row, cut in cuts]
        noise = uniform.repeat(len(distinct), 1)
        played = run_episodes(policy, arena, [starts[row] for row, _ in cuts], noise, rollouts.temperature, scripts)
        for own, score, (row, cut) in zip(played.response_ids.cpu(), played.rewards, cuts, strict=True):
            require(score.isnan() or torch.equal(own[:cut], ids[row, :cut]), _UNREPEATABLE)
        scores = dict(
            zip(distinct, reward.score(played, examples_of(played)).rewards.cpu().split(samples), strict=True)
        )
        for key, (row, cut) in zip(keys, places, strict=True):
            rewards[row, cut] = scores[key].nan_to_num(float(rollouts.rewards[row]))
    return rewards
