"""True credit, V(prefix + token) - V(prefix), where V is the reward that the policy can expect from there."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from credit.core.errors import require
from credit.core.ops import last_true, length_mask
from credit.core.rollouts import Rollouts
from credit.envs.episode import START
from credit.envs.replay import continued_episodes
from credit.oracle.exact import enumerated_credit
from credit.oracle.monte_carlo import continue_prefixes
from credit.rewards.reward import Reward

if TYPE_CHECKING:
    from credit.policy import Policy

Method = Literal["auto", "exact", "states", "monte_carlo"]
_WEIGHTS_TIMES_ROWS = 2**29  # lets a tiny model decode thousands of texts at once


def true_credit(
    policy: "Policy", reward: Reward, rollouts: Rollouts, method: Method, samples: int, seed: int, limit: int | None
) -> tuple[Tensor, Tensor | None]:
    """[B, T] credit; and its standard errors, if it was sampled. See the stage `oracle`."""
    known, limit = reward.known(), None if START in rollouts.columns else length_limit(rollouts, limit)
    if method == "monte_carlo" or (method == "auto" and known is None):
        before = continued_rewards(policy, reward, rollouts, rollouts.action_mask, samples, seed, limit)
        mask, after = rollouts.action_mask.cpu(), torch.zeros_like(before)
        after[mask] = before[mask].roll(-1, 0)
        gains = rollouts.rewards.cpu()[:, None, None].where(last_true(mask)[..., None], after) - before
        return gains.mean(-1), gains.std(-1) / samples**0.5
    require(known, f"oracle(method={method}) needs the reward of a built-in task, alone. Use method=monte_carlo.")
    assert known
    if reward.arena is None:
        _require_no_gaps(rollouts)
    hidden, head = policy.read_head(rollouts)
    flat = (head(hidden).double().cpu() / rollouts.temperature).softmax(-1)
    chances = flat.new_zeros(*rollouts.action_mask.shape, flat.shape[1])
    chances[rollouts.action_mask.cpu()] = flat
    credit, earned = enumerated_credit(policy.network, rollouts, chances, known[0], limit, merge=method != "exact")
    require(
        torch.allclose(known[1] * earned, rollouts.rewards.cpu(), atol=1e-6),
        "The rollouts' rewards are not those that this reward gives them. Pass the reward that scored them.",
    )
    return known[1] * credit, None


def continued_rewards(
    policy: "Policy", reward: Reward, rollouts: Rollouts, wanted: Tensor, samples: int, seed: int, limit: int | None
) -> Tensor:
    """[B, T, samples] on the CPU: the rewards of fresh endings for the text before each `wanted` token."""
    if START in rollouts.columns:
        return continued_episodes(policy, reward, rollouts, wanted, samples, seed)
    _require_no_gaps(rollouts)
    limit = length_limit(rollouts, limit)
    ids, wanted, groups = rollouts.response_ids.cpu(), wanted.cpu(), rollouts.groups.cpu()
    rewards, rescore = torch.zeros(*ids.shape, samples, dtype=torch.float64), reward.rescorer(rollouts)
    most_rows = max(policy.sample_batch, _WEIGHTS_TIMES_ROWS // policy.model.num_parameters())
    asked = groups[wanted.any(-1)].unique()
    for group in tqdm(asked, "continuations", leave=False, unit="group", delay=3, disable=not reward.progress):
        rows, cuts = (wanted & (groups == group)[:, None]).nonzero(as_tuple=True)
        row = int(rows[0])
        require(
            len({rollouts.prompt_keys[each] for each in rows.tolist()}) == 1,
            f"Group {int(group)} holds responses to different prompts. Give each prompt its own group.",
        )
        prompt = rollouts.prompt_ids[row, : rollouts.prompt_lengths[row]].tolist()
        policy.encode([{"prompt": prompt}], limit, chat=False)
        prefixes, which = ids[rows].where(length_mask(cuts, ids.shape[1]), -1).unique(dim=0, return_inverse=True)
        uniform = torch.from_numpy(np.random.default_rng([seed, *prompt]).random((samples, limit), np.float32))
        scores = torch.zeros(len(prefixes) * samples, dtype=torch.float64)
        given = (prompt, prefixes, (prefixes >= 0).sum(-1), uniform, policy.stop_ids.cpu(), rollouts.temperature)
        for part, endings in continue_prefixes(policy.network, *given, most_rows):
            scores[part] = scores.new_tensor(rescore(row, endings.responses))[endings.which]
            policy.sampled.update(responses=len(endings.which), tokens=endings.drawn)
        rewards[rows, cuts] = scores.view(-1, samples)[which]
    return rewards


def length_limit(rollouts: Rollouts, given: int | None) -> int:
    """The `max_new_tokens` that the batch was sampled with. Values depend on it."""
    cut = rollouts.response_lengths[rollouts.truncated]
    limit = given or rollouts.origin.max_new_tokens or (int(cut.max()) if len(cut) else None)
    require(limit, "These rollouts do not say how long a response could be. Set the stage's max_new_tokens=.")
    assert limit
    longest = int(rollouts.response_lengths.max())
    require(limit >= longest, f"max_new_tokens is {limit}, but a response has {longest} tokens. Raise it.")
    return limit


def _require_no_gaps(rollouts: Rollouts) -> None:
    require(
        torch.equal(rollouts.action_mask, length_mask(rollouts.response_lengths, rollouts.action_mask.shape[1])),
        "Values come from letting the policy write the rest, but these responses hold text that it did not write.",
    )
