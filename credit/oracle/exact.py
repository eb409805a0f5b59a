"""True credit under a reward that is a finite automaton: walk every prefix that can still earn, and back values up."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.models.network import Network
from credit.rewards.automaton import FINISHED, Automaton, Transitions

MAX_PREFIXES = 50_000  # of one length, for one prompt
_NODES_AT_ONCE = 4096


class _Level(NamedTuple):
    """For each of n prefixes of one length and each token, [n, V]."""

    chances: Tensor
    earned: Tensor
    children: Tensor  # among the next level's prefixes, or FINISHED


@torch.no_grad()
def enumerated_credit(
    network: Network, rollouts: Rollouts, chances: Tensor, reward: Automaton, limit: int | None, *, merge: bool
) -> tuple[Tensor, Tensor]:
    """Q(prefix, token) - sum over a of pi(a | prefix) Q(prefix, a), [B, T]; and what each response earned, [B].

    Args:
        chances: [B, T, V], pi along the responses.
        merge: let the likeliest prefix in each state of the automaton stand for all, in what the policy writes later.
            The chances of the token being judged are still those at its own prefix.
    """
    ids, lengths = rollouts.response_ids.cpu(), rollouts.response_lengths.cpu()
    credit, totals = torch.zeros(ids.shape, dtype=torch.float64), torch.zeros(len(ids), dtype=torch.float64)
    for length in rollouts.prompt_lengths.unique().tolist():
        alike = (rollouts.prompt_lengths == length).cpu().nonzero()[:, 0]
        prompts, prompt_of_row = rollouts.prompt_ids.cpu()[alike, :length].unique(dim=0, return_inverse=True)
        widest = max(len(moves.following[0]) for moves in reward.moves(prompts[:1]))
        size = max(1, _NODES_AT_ONCE // widest) if merge else 1
        for first in range(0, len(prompts), size):
            part = prompts[first : first + size]
            levels = _walk(network, part, reward.moves(part)[:limit], rollouts.temperature, merge)
            inside = (prompt_of_row >= first) & (prompt_of_row < first + size)
            rows, nodes = alike[inside], prompt_of_row[inside] - first
            for position, (level, q) in enumerate(zip(levels[: ids.shape[1]], _back_up(levels), strict=False)):
                going = (nodes != FINISHED) & (lengths[rows] > position)
                rows, nodes = rows[going], nodes[going]
                tokens = ids[rows, position]
                credit[rows, position] = q[nodes, tokens] - (chances[rows, position] * q[nodes]).sum(-1)
                totals[rows] += level.earned[nodes, tokens]
                nodes = level.children[nodes, tokens]
    return credit, totals


def _walk(
    network: Network, prompts: Tensor, all_moves: Sequence[Transitions], temperature: float, merge: bool
) -> list[_Level]:
    decoder, device = network.decoder(prompts.tolist(), len(all_moves), branching=True), network.model.device
    owners, states = torch.arange(len(prompts)), torch.zeros(len(prompts), dtype=torch.long)
    reach, levels = torch.zeros(len(prompts), dtype=torch.float64), []
    for position, moves in enumerate(all_moves):
        following, logits = moves.following[owners, states], decoder.logits.double().cpu() / temperature
        logprobs = (following != FINISHED).double().log() if moves.forced else logits.log_softmax(-1)
        levels.append(_Level(logprobs.exp(), moves.earned[owners, states], torch.full_like(following, FINISHED)))
        parents, tokens = (following != FINISHED).nonzero(as_tuple=True)
        if position + 1 == len(all_moves) or not len(parents):
            break
        owners, states, reach = owners[parents], following[parents, tokens], reach[parents] + logprobs[parents, tokens]
        kept = children = torch.arange(len(parents))
        if merge:
            keys, children = (owners * (states.max() + 1) + states).unique(return_inverse=True)
            order = reach.argsort(descending=True, stable=True)
            kept = order[torch.zeros_like(keys).scatter_reduce_(0, children[order], kept, "amin", include_self=False)]
        require(
            len(kept) <= MAX_PREFIXES,
            f"Over {MAX_PREFIXES:,} prefixes of {position + 1} tokens can still earn a reward, too many to list. Use "
            "oracle(method=states), or oracle(method=monte_carlo).",
        )
        levels[-1].children[parents, tokens] = children
        owners, states, reach = owners[kept], states[kept], reach[kept]
        decoder.select(parents[kept].to(device))
        decoder.append(tokens[kept].to(device))
    return levels


def _back_up(levels: Sequence[_Level]) -> list[Tensor]:
    """Q of each level. FINISHED indexes the 0 that pads the next level's values."""
    values, qs = torch.zeros(0, dtype=torch.float64), []
    for level in reversed(levels):
        qs.append(level.earned + F.pad(values, (0, 1))[level.children])
        values = (level.chances * qs[-1]).sum(-1)
    return qs[::-1]
