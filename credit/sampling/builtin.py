"""Samples a group of responses to each prompt, side by side or as a tree."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from credit.core.ops import length_mask
from credit.core.padding import pad_ids
from credit.core.rollouts import Rollouts
from credit.core.row_values import prompt_key
from credit.sampling.generate import Samples, decode
from credit.sampling.recording import as_sampled, random_numbers, require_finite
from credit.sampling.tree import Branching
from credit.text.prompts import Example

if TYPE_CHECKING:
    from credit.policy import Policy


def respond(
    policy: "Policy",
    examples: Sequence[Example],
    group_size: int,
    *,
    max_new_tokens: int,
    temperature: float,
    chat: bool,
    greedy: bool = False,
    seed: int | None = None,
    branching: Sequence[int] = (),
    branch_tokens: int | None = None,
    part: range | None = None,
) -> Rollouts:
    """`Policy.sample` without a reward. With `part`, only those prompts, with the numbers that they have among all."""
    tree, part = Branching.of(branching, branch_tokens, group_size, max_new_tokens), part or range(len(examples))
    encoded = policy.encode([examples[number] for number in part], max_new_tokens, chat)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    uniform = None if greedy else random_numbers(len(examples), group_size, max_new_tokens, part, generator)
    samples = _generate(policy, encoded, tree, uniform, max_new_tokens, temperature)
    leaves = samples.lengths.cpu().nonzero()[:, 0]
    samples, owners = Samples(*(each[leaves] for each in samples)), leaves // group_size

    drawn = mask = length_mask(samples.lengths, int(samples.lengths.max()))
    tokens, logprobs, entropy = (tensor[:, : mask.shape[1]].where(mask, 0) for tensor in samples[:3])
    require_finite(logprobs)
    signals = {}
    if branching:
        signals["node"] = nodes = tree.nodes(leaves % group_size, mask.shape[1]).to(mask.device) * mask
        drawn = mask & ((nodes != nodes.roll(1, 0)) | (leaves % group_size == 0).to(mask.device)[:, None])
    policy.sampled.update(responses=len(mask), tokens=int(drawn.sum()))
    (prompt_ids, prompt_lengths), keys = pad_ids("prompts", encoded), list(map(prompt_key, encoded))
    rollouts = Rollouts(
        prompt_ids=prompt_ids[owners],
        prompt_lengths=prompt_lengths[owners],
        response_ids=tokens,
        response_lengths=samples.lengths,
        action_mask=mask,
        rewards=torch.full((len(tokens),), torch.nan, dtype=torch.float64),
        groups=torch.tensor(part)[owners],
        truncated=samples.truncated,
        prompt_keys=tuple(keys[owner] for owner in owners.tolist()),
        signals=signals,
        temperature=temperature,
    )
    answered = [examples[part[owner]] for owner in owners.tolist()]
    return as_sampled(rollouts, policy, answered, logprobs, entropy, max_new_tokens)


@torch.no_grad()
def _generate(
    policy: "Policy", prompts: list[list[int]], tree: Branching, uniform: Tensor | None, limit: int, temperature: float
) -> Samples:
    stop_ids, noise, parts = policy.stop_ids, None if uniform is None else uniform.to(policy.device), []
    drop_finished = "drop_finished" not in policy.network.disabled

    def choose(first_row: int, logits: Tensor, rows: Tensor, position: int) -> tuple[Tensor, Tensor, Tensor]:
        rows = first_row + rows
        return policy.choose(logits, None if noise is None else noise[rows, position], temperature, position, rows)

    roots, stride = [prompt for prompt in prompts for _ in range(tree.widths[0])], tree.strides[0]
    size = max(1, policy.sample_batch // stride)
    for start in range(0, len(roots), size):
        with policy.network.autocast():
            decoder, own = policy.network.decoder(roots[start : start + size], limit), partial(choose, start * stride)
            parts.append(decode(decoder, own, stop_ids, limit, tree, drop_finished=drop_finished))
    return Samples(*map(torch.cat, zip(*parts, strict=True)))
