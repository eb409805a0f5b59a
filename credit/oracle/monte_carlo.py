"""Samples many endings for prefixes of responses, running the model once for each distinct text."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from credit.models.network import Network


class Endings(NamedTuple):
    """Whole responses: the distinct ones, which of them each of N samples is, and how many tokens were drawn."""

    responses: list[list[int]]
    which: Tensor
    drawn: int


@torch.no_grad()
def continue_prefixes(
    network: Network,
    prompt: list[int],
    prefixes: Tensor,
    lengths: Tensor,
    uniform: Tensor,
    stop_ids: Tensor,
    temperature: float,
    most_rows: int,
) -> Iterator[tuple[slice, Endings]]:
    """Finish each of C prefixes of one prompt K times. Yields runs of the C * K samples, in that order.

    Args:
        prefixes, lengths: [C, T] and [C].
        uniform: [K, max_new_tokens]. Every prefix's k-th ending uses row k, so that a difference between two
            prefixes' values is far less noisy than either value, and endings that agree share their work.
        most_rows: the most distinct texts to decode at once. It changes no result.
    """
    total, first = len(prefixes) * len(uniform), 0
    size = min(total, 64 * most_rows)
    while first < total:
        samples = torch.arange(first, min(total, first + size))
        owners = samples // len(uniform)
        given = (prefixes[owners], lengths[owners], uniform[samples % len(uniform)])
        endings = _decode(network, prompt, *given, stop_ids, temperature, most_rows)
        if endings is None:
            size = max(most_rows, size // 4)
        else:
            yield slice(first, first + len(samples)), endings
            first += len(samples)


def _decode(
    network: Network,
    prompt: list[int],
    prefixes: Tensor,
    lengths: Tensor,
    uniform: Tensor,
    stop_ids: Tensor,
    temperature: float,
    most_rows: int,
) -> Endings | None:
    """None if the samples part into more than `most_rows` texts."""
    limit, device = uniform.shape[1], network.model.device
    decoder = network.decoder([prompt], limit, branching=True)
    running, nodes = torch.arange(len(prefixes)), torch.zeros(len(prefixes), dtype=torch.long)
    texts, responses = torch.zeros(1, 0, dtype=torch.long), list[list[int]]()
    which, drawn = torch.zeros_like(running), 0
    for position in range(limit):
        cdf = (decoder.logits.double() / temperature).softmax(-1).cumsum_(-1)
        words = cdf.shape[1]
        # Node n's CDF is moved to [n, n + 1], so that one search serves all the samples.
        cdf = cdf.div_(cdf[:, -1:].clone()).add_(torch.arange(len(cdf), device=device)[:, None]).flatten()
        found = torch.searchsorted(cdf, (nodes + uniform[running, position].double()).to(device), right=True).cpu()
        forced = lengths[running] > position
        if position < prefixes.shape[1]:
            found = (nodes * words + prefixes[running, position]).where(forced, found)
        drawn += int((~forced).sum())
        branches, nodes = found.unique(return_inverse=True)
        parents, tokens = branches // words, branches % words
        texts = torch.column_stack([texts[parents], tokens])
        ended = torch.isin(tokens, stop_ids) | (position + 1 == limit)
        done = ended[nodes]
        which[running[done]] = len(responses) + (ended.cumsum(0) - 1)[nodes[done]]
        responses += texts[ended].tolist()
        running, nodes, texts = running[~done], ((~ended).cumsum(0) - 1)[nodes[~done]], texts[~ended]
        if not len(running):
            break
        if len(texts) > most_rows:
            return None
        decoder.select(parents[~ended].to(device))
        decoder.append(tokens[~ended].to(device))
    return Endings(responses, which, drawn)
