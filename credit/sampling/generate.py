"""How the built-in sampler draws one token."""

from collections.abc import Callable

import torch
from torch import Tensor

from credit.core.errors import require

# `Policy.choose`: (logits [R, V], uniform [R] or None, temperature, position, the R responses' numbers)
# -> the tokens, their log-probabilities and the entropies, each [R]
Choose = Callable[[Tensor, Tensor | None, float, int, Tensor], tuple[Tensor, Tensor, Tensor]]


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
