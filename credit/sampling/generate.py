"""The sampling loop. It follows the plain softmax at the given temperature: a model's generation config has no say."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from credit.models.kv_cache import Decoder
from credit.sampling.tree import Branching

# Steps between looks at which rows have ended. Each look makes the host wait for a GPU.
_CHECK_EVERY = {"cpu": 1, "cuda": 16}

# (logits [R, V], the R responses' numbers, position) -> tokens, their log-probabilities and the entropies, each [R]
Choose = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]


class Samples(NamedTuple):
    """[B, max_new_tokens] tensors that may hold anything past `lengths`, which count the stop token."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    lengths: Tensor
    truncated: Tensor


def draw(logits: Tensor, uniform: Tensor | None, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Sample by inverting the CDF at `uniform` ([R], in [0, 1)), or take the likeliest token if it is None.

    One random number a token, drawn beforehand, makes a response independent of how the rows are batched. It is also
    several times faster than `torch.multinomial`.
    """
    logits = logits.float()
    log_p = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    p = log_p.exp()
    if uniform is None:
        tokens = log_p.argmax(-1, keepdim=True)
    else:
        cdf = p.cumsum(-1)
        tokens = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:], right=True).clamp_(max=p.shape[1] - 1)
    logprobs = log_p.gather(1, tokens)[:, 0]
    return tokens[:, 0], logprobs, -p.mul_(log_p.clamp_(min=-1e30)).sum(-1)


def decode(
    decoder: Decoder, choose: Choose, stop_ids: Tensor, max_new_tokens: int, tree: Branching, *, drop_finished: bool
) -> Samples:
    """Extend each of the decoder's rows until it writes a stop token or reaches the limit, forking as `tree` says.

    A fork copies the cache, so a shared prefix is decoded once. Leaves under a node that ended early have length 0.
    """
    device, stride, forks = decoder.logits.device, tree.strides[0], tree.forks()
    count = len(decoder.logits) * stride
    tokens = torch.zeros(count, max_new_tokens, dtype=torch.long, device=device)
    logprobs, entropy = torch.zeros(2, count, max_new_tokens, device=device)
    rows, born = torch.arange(0, count, stride, device=device), torch.arange(count, device=device) % stride == 0
    running = torch.ones_like(rows, dtype=torch.bool)
    for position in range(max_new_tokens):
        if position in forks:
            offsets, parents = forks[position].to(device), running.nonzero()[:, 0]
            if len(parents) == 0:
                break
            children, parents = (rows[parents, None] + offsets).flatten(), parents.repeat_interleave(len(offsets))
            for held in (tokens, logprobs, entropy, born):
                held[children] = held[rows[parents]]
            decoder.select(parents)
            rows, running = children, running[parents]
        chosen, logprobs[rows, position], entropy[rows, position] = choose(decoder.logits, rows, position)
        tokens[rows, position] = chosen
        running &= (chosen[:, None] != stop_ids).all(-1)
        if position + 1 == max_new_tokens:
            break
        if (position + 1) % _CHECK_EVERY.get(device.type, 1) == 0:
            keep = running.nonzero()[:, 0]
            if len(keep) == 0:
                break
            if drop_finished and len(keep) < len(rows):
                decoder.select(keep)
                rows, running, chosen = rows[keep], running[keep], chosen[keep]
        decoder.append(chosen)
    stops = (tokens[:, :, None] == stop_ids).any(-1)
    truncated = ~stops.any(-1)
    lengths = (stops.byte().argmax(-1) + 1).masked_fill_(truncated, max_new_tokens)
    return Samples(tokens, logprobs, entropy, lengths * born, truncated)
