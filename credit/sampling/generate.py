"""The decoding loop of the built-in sampler, and how it samples one token."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from credit.core.errors import require
from credit.models.kv_cache import Decoder
from credit.sampling.stop_strings import StopStrings
from credit.sampling.tree import Branching

# Steps between looks at which rows have ended. Each look makes the host wait for a GPU.
_CHECK_EVERY = {"cpu": 1, "cuda": 16}

# `Policy.choose`: (logits [R, V], uniform [R] or None, temperature, position, the R responses' numbers)
# -> the tokens, their log-probabilities and the entropies, each [R]
Choose = Callable[[Tensor, Tensor | None, float, int, Tensor], tuple[Tensor, Tensor, Tensor]]


class Decoded(NamedTuple):
    """[B, max_new_tokens] tensors that may hold anything past `lengths`, which count the stop token."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    lengths: Tensor
    truncated: Tensor


def sample_token(logits: Tensor, uniform: Tensor | None, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Sample by inverting the CDF at `uniform` ([R], in [0, 1)), or take the likeliest token if it is None.

    One random number per token, drawn beforehand, makes a response independent of how the rows are batched. It is
    also several times faster than `torch.multinomial`.

    Returns:
        The tokens, their log-probabilities and the entropies, each [R].
    """
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    if uniform is None:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cdf = probs.cumsum(-1)
        tokens = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:], right=True).clamp_(max=probs.shape[1] - 1)
    token_logprobs = logprobs.gather(1, tokens)[:, 0]
    entropy = -probs.mul_(logprobs.clamp_(min=-1e30)).sum(-1)
    return tokens[:, 0], token_logprobs, entropy


def with_top_p(choose: Choose, top_p: float) -> Choose:
    """Sample among the fewest likeliest tokens whose probabilities, at the temperature, sum to `top_p`."""

    def choose_in_nucleus(
        logits: Tensor, uniform: Tensor | None, temperature: float, position: int, rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        sorted_probs, order = (logits.float() / temperature).softmax(-1).sort(descending=True, stable=True)
        mass_before = sorted_probs.cumsum(-1).sub_(sorted_probs)
        outside = torch.empty_like(logits, dtype=torch.bool).scatter_(1, order, mass_before >= top_p)
        return choose(logits.masked_fill(outside, -torch.inf), uniform, temperature, position, rows)

    return choose if top_p == 1 else choose_in_nucleus


def draw_uniform(
    num_prompts: int, group_size: int, tokens: int, shard: range, generator: torch.Generator | None
) -> Tensor:
    """[len(shard) * group_size, tokens]. They are drawn for all the prompts, so that no sharding changes a sample."""
    uniform = torch.rand(num_prompts, group_size, tokens, generator=generator)
    return uniform[list(shard)].flatten(0, 1)


def seeded_generator(seed: int | None) -> torch.Generator | None:
    """None stands for torch's global generator."""
    return None if seed is None else torch.Generator().manual_seed(seed)


def require_finite(logprobs: Tensor) -> None:
    require(logprobs.isfinite().all(), "The model's probabilities are not finite. If it was training, lower lr.")


def decode(
    decoder: Decoder,
    choose: Choose,
    uniform: Tensor | None,
    *,
    first_response: int,
    stop_ids: Tensor,
    stop_strings: StopStrings,
    max_new_tokens: int,
    temperature: float,
    tree: Branching,
    drop_finished: bool,
) -> Decoded:
    """Extend each of the decoder's rows until it stops or reaches the limit, forking as `tree` says.

    A fork copies the KV cache, so a shared prefix is decoded once. Leaves under a node that ended early have length 0.

    Args:
        uniform: [responses of the whole call, max_new_tokens], or None to decode greedily.
        first_response: the number, in the whole call, of the first response decoded here.
    """
    device = decoder.logits.device
    leaves_per_root = tree.strides[0]
    forks = tree.forks()
    count = len(decoder.logits) * leaves_per_root
    tokens = torch.zeros(count, max_new_tokens, dtype=torch.long, device=device)
    logprobs = torch.zeros(count, max_new_tokens, device=device)
    entropy = torch.zeros_like(logprobs)
    started = torch.arange(count, device=device) % leaves_per_root == 0
    # For each row of the decoder: the row of `tokens` that it writes, and whether it has yet to stop.
    rows = torch.arange(0, count, leaves_per_root, device=device)
    running = torch.ones_like(rows, dtype=torch.bool)
    # For each row of `tokens`: where a stop string ended it, or 0. They have been looked for in `checked` tokens.
    string_lengths = torch.zeros(count, dtype=torch.long, device=device)
    checked = 0

    for position in range(max_new_tokens):
        if position in forks:
            parents = running.nonzero()[:, 0]
            if len(parents) == 0:
                break
            offsets = forks[position].to(device)
            children = (rows[parents, None] + offsets).flatten()
            parents = parents.repeat_interleave(len(offsets))
            for output in (tokens, logprobs, entropy, started):
                output[children] = output[rows[parents]]
            decoder.select(parents)
            rows = children
            running = running[parents]

        responses = first_response + rows
        noise = None if uniform is None else uniform[responses, position]
        chosen, chosen_logprobs, step_entropy = choose(decoder.logits, noise, temperature, position, responses)
        tokens[rows, position] = chosen
        logprobs[rows, position] = chosen_logprobs
        entropy[rows, position] = step_entropy
        running &= (chosen[:, None] != stop_ids).all(-1)
        length = position + 1
        time_to_look = length % _CHECK_EVERY.get(device.type, 1) == 0
        if stop_strings and (time_to_look or length in forks or length == max_new_tokens):
            earlier = string_lengths[rows]
            string_lengths[rows] = earlier.where(earlier > 0, stop_strings.lengths(tokens[rows, :length], checked))
            running &= string_lengths[rows] == 0
            checked = length
        if length == max_new_tokens:
            break

        if time_to_look:
            keep = running.nonzero()[:, 0]
            if len(keep) == 0:
                break
            if drop_finished and len(keep) < len(rows):
                decoder.select(keep)
                rows = rows[keep]
                running = running[keep]
                chosen = chosen[keep]
        decoder.append(chosen)

    is_stop = (tokens[:, :, None] == stop_ids).any(-1)
    is_stop |= torch.arange(1, max_new_tokens + 1, device=device) == string_lengths[:, None]
    truncated = ~is_stop.any(-1)
    lengths = (is_stop.byte().argmax(-1) + 1).masked_fill_(truncated, max_new_tokens)
    return Decoded(tokens, logprobs, entropy, lengths * started, truncated)
