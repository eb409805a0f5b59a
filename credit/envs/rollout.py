"""Plays a batch of episodes on one cache. At each step every episode reads a token: its own, or an observation's."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from credit.core.errors import CreditError, wrap_errors
from credit.core.padding import pad_rows
from credit.core.rollouts import Rollouts
from credit.envs.environment import EnvRunner
from credit.envs.episode import ENDING, ERROR, START, Episode, ObservationEncoder
from credit.models.capabilities import context_length
from credit.models.kv_cache import extend
from credit.sampling.recording import as_sampled, random_numbers, require_finite
from credit.text.prompts import Example

if TYPE_CHECKING:
    from credit.policy import Policy

logger = logging.getLogger("credit")


def play(
    policy: "Policy",
    arena: EnvRunner,
    examples: Sequence[Example],
    group_size: int,
    *,
    temperature: float,
    greedy: bool = False,
    seed: int | None = None,
    part: range | None = None,
) -> Rollouts:
    """A group of episodes from each example, with the environment's rewards. The arguments are as in `respond`."""
    generator, part = None if seed is None else torch.Generator().manual_seed(seed), part or range(len(examples))
    seeds = torch.randint(2**31, (len(examples),), generator=generator).tolist()
    limit = arena.max_turns * arena.max_new_tokens
    uniform = None if greedy else random_numbers(len(examples), group_size, limit, part, generator)
    with wrap_errors("The column seed must hold whole numbers"):
        starts = [{"seed": int(examples[n].get("seed", seeds[n])), "options": examples[n]} for n in part]
    rollouts = run_episodes(policy, arena, [start for start in starts for _ in range(group_size)], uniform, temperature)
    return dataclasses.replace(rollouts, groups=rollouts.groups.new_tensor(part).repeat_interleave(group_size))


@torch.no_grad()
def run_episodes(
    policy: "Policy",
    arena: EnvRunner,
    starts: Sequence[Mapping[str, Any]],
    uniform: Tensor | None,
    temperature: float,
    scripts: Sequence[Sequence[int]] = (),
) -> Rollouts:
    """An episode from each start. It first takes the actions in its script, if there are scripts."""
    wording = ObservationEncoder(
        policy.tokenizer, arena.chat, set(policy.stop_ids.tolist()), context_length(policy.model)
    )
    episodes: list[Episode] = []
    try:
        for first in range(0, len(starts), policy.sample_batch):
            rows = range(first, min(len(starts), first + policy.sample_batch))
            for row in rows:
                episodes.append(episode := Episode(arena, wording, starts[row]))
                for token in scripts[row] if scripts else ():
                    if episode.ending is None:
                        episode.act(token)
            going = {row: episodes[row] for row in rows if episodes[row].ending is None}
            with policy.network.autocast():
                _finish(policy, going, uniform, temperature, arena.max_new_tokens, wording.context)
    finally:
        for episode in episodes:
            episode.end("cut off")
    _report_failures(arena, episodes)
    rollouts = _as_rollouts(policy, episodes, temperature, arena.max_turns * arena.max_new_tokens)
    policy.sampled.update(responses=len(episodes), tokens=int(rollouts.action_mask.sum()) - sum(map(len, scripts)))
    return rollouts


def _finish(
    policy: "Policy", going: dict[int, Episode], uniform: Tensor | None, temperature: float, room: int, context: int
) -> None:
    if not going:
        return
    openings = policy.encode([{"prompt": each.prompt + each.tokens["ids"]} for each in going.values()], 1, chat=False)
    policy.encode([{"prompt": each.prompt} for each in going.values()], room, chat=False)
    decoder, device = policy.network.decoder(openings, context - max(map(len, openings))), policy.device
    for episode in going.values():
        episode.unread.clear()
    while True:
        acting = [(place, row, each) for place, (row, each) in enumerate(going.items()) if not each.unread]
        if acting:
            places, rows, episodes = map(list, zip(*acting, strict=True))
            noise = None if uniform is None else uniform[rows, [each.place for each in episodes]].to(device)
            position = len(episodes[0].tokens["ids"])
            drawn = policy.choose(
                decoder.logits[places], noise, temperature, position, torch.tensor(rows, device=device)
            )
            require_finite(drawn[1])
            for episode, *values in zip(episodes, *(each.tolist() for each in drawn), strict=True):
                episode.act(*values)
        kept = [place for place, each in enumerate(going.values()) if each.ending is None]
        if not kept:
            return
        if len(kept) < len(going):
            decoder.select(torch.tensor(kept, device=device))
            going = {row: each for row, each in going.items() if each.ending is None}
        size = min(len(each.unread) for each in going.values())
        extend(decoder, torch.tensor([each.unread[:size] for each in going.values()], device=device))
        for episode in going.values():
            del episode.unread[:size]


def _report_failures(arena: EnvRunner, episodes: Sequence[Episode]) -> None:
    errors = [each.error for each in episodes if each.error]
    if len(errors) == len(episodes) and not arena.has_worked:
        raise CreditError(f"The environment failed in every episode: {errors[0]}. Mend it.") from errors[0].__cause__
    arena.has_worked = True
    if errors:
        logger.warning(
            "The environment failed in %d of %d episodes, left unscored: %s", len(errors), len(episodes), errors[0]
        )


def _as_rollouts(policy: "Policy", episodes: Sequence[Episode], temperature: float, limit: int) -> Rollouts:
    def lists(name: str) -> list[list[Any]]:
        return [each.tokens[name] for each in episodes]

    rollouts = Rollouts.from_lists(
        lists("ids"),
        [each.reward for each in episodes],
        range(len(episodes)),
        [each.prompt for each in episodes],
        lists("actions"),
        truncated=[each.ending == "cut off" for each in episodes],
        temperature=temperature,
    ).with_signals(**{name: lists(name) for name in ("turn", "turn_rewards", "state")})
    logprobs, entropy = (pad_rows(name, lists(name), rollouts.response_lengths) for name in ("logprobs", "entropy"))
    own = [{START: each.start, ENDING: each.ending, ERROR: str(each.error or "")} for each in episodes]
    rows = [
        {**each.start["options"], "prompt": each.observation, **more} for each, more in zip(episodes, own, strict=True)
    ]
    return as_sampled(rollouts, policy, rows, logprobs, entropy, limit)
