"""Samples many continuations of prefixes of responses.

On a CPU, one prompt's continuations grow as a tree, and the model runs once for each distinct text. A GPU would wait
for the host at every level of that, so there the continuations of all prompts are batched continuously.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from credit.core.padding import pad_ids
from credit.models.kv_cache import Decoder
from credit.sampling.builtin import BuiltinSampler
from credit.sampling.decoding import open_decoder
from credit.sampling.from_requests import seed_from
from credit.sampling.sampler import Engine, Request
from credit.sampling.stop_strings import StopStrings

_WEIGHTS_TIMES_ROWS = 2**29  # lets a tiny model decode thousands of texts at once
_FEW_WEIGHTS = 2**24  # below this, a request costs more on the host than its tokens do on a GPU
_REQUESTED_TOKENS = 2**23  # about the most that the requests of one call hold


class Prefix(NamedTuple):
    """The start of a response, to be continued once.

    Attributes:
        group: prefixes of one group have one prompt.
        uniform: [max_new_tokens], the random numbers of its continuation.
    """

    group: int
    prompt: list[int]
    tokens: list[int]
    uniform: np.ndarray


class Continuations(NamedTuple):
    """N samples, each a whole response that starts with its prefix.

    Attributes:
        responses: the distinct ones.
        response_of_sample: [N], an index into them.
        generated_tokens: how many tokens were sampled, as opposed to copied from a prefix.
    """

    responses: list[list[int]]
    response_of_sample: Tensor
    generated_tokens: int


def grows_trees(sampler: BuiltinSampler | Engine) -> TypeGuard[BuiltinSampler]:
    """Return whether continuations grow as a tree. Otherwise each is a request."""
    if not isinstance(sampler, BuiltinSampler):
        return False
    model = sampler.network.model
    if model.device.type != "cuda" or model.num_parameters() < _FEW_WEIGHTS or sampler.choose:
        return True
    return sampler.network.decoders.backends()["batching"] != "continuous"


@torch.no_grad()
def continue_prefixes(
    sampler: BuiltinSampler,
    prompt: list[int],
    prefixes: Tensor,
    prefix_lengths: Tensor,
    uniform: Tensor,
    *,
    temperature: float,
    stop: Sequence[str],
) -> Iterator[Continuations]:
    """Continue each of C prefixes of one prompt K times, as a tree. Yields runs of the C * K samples, in that order.

    Args:
        prefixes, prefix_lengths: [C, T] and [C].
        uniform: [K, max_new_tokens]. Every prefix's k-th continuation uses row k, so that a difference between two
            prefixes' values is far less noisy than either value, and continuations that agree share their work.
    """
    max_rows = _max_rows(sampler, len(prompt) + uniform.shape[1])
    stop_strings = StopStrings(stop, sampler.tokenizer)
    samples_per_prefix = len(uniform)
    total = len(prefixes) * samples_per_prefix
    batch_size = min(total, 64 * max_rows)
    first = 0
    while first < total:
        samples = torch.arange(first, min(total, first + batch_size))
        prefix_of_sample = samples // samples_per_prefix
        continuations = _decode(
            sampler,
            prompt,
            prefixes[prefix_of_sample],
            prefix_lengths[prefix_of_sample],
            uniform[samples % samples_per_prefix],
            temperature=temperature,
            stop_strings=stop_strings,
            max_rows=max_rows,
        )
        if continuations is None:
            batch_size = max(max_rows, batch_size // 4)
        else:
            yield continuations
            first += len(samples)


@torch.no_grad()
def continue_once(
    sampler: BuiltinSampler | Engine,
    prefixes: Iterable[Prefix],
    max_new_tokens: int,
    *,
    temperature: float,
    stop: Sequence[str],
) -> Iterator[tuple[int, Continuations]]:
    """Continue each prefix once. Yields runs of one group's samples, in order, each with its group.

    A prefix whose last token ends the response is left as it is.
    """
    if not grows_trees(sampler):
        for batch in _batches_of_requests(prefixes, max_new_tokens):
            yield from _request_continuations(sampler, batch, max_new_tokens, temperature, stop)
        return

    stop_strings = StopStrings(stop, sampler.tokenizer)
    for (group, prompt), of_group in groupby(prefixes, attrgetter("group", "prompt")):
        max_rows = _max_rows(sampler, len(prompt) + max_new_tokens)
        while batch := list(islice(of_group, max_rows)):
            continuations = _decode(
                sampler,
                prompt,
                *pad_ids("prefixes", [prefix.tokens for prefix in batch]),
                torch.from_numpy(np.stack([prefix.uniform for prefix in batch])),
                temperature=temperature,
                stop_strings=stop_strings,
                max_rows=max_rows,
            )
            assert continuations is not None  # there are no more distinct texts than samples
            yield group, continuations


def _max_rows(sampler: BuiltinSampler, length: int) -> int:
    """Return the most distinct texts to decode at once. It changes no result."""
    return max(sampler.rows_at_once(length), _WEIGHTS_TIMES_ROWS // sampler.network.model.num_parameters())


def _batches_of_requests(prefixes: Iterable[Prefix], max_new_tokens: int) -> Iterator[list[Prefix]]:
    batch = []
    tokens = 0
    for prefix in prefixes:
        batch.append(prefix)
        tokens += len(prefix.prompt) + max_new_tokens
        if tokens >= _REQUESTED_TOKENS:
            yield batch
            batch = []
            tokens = 0
    if batch:
        yield batch


def _request_continuations(
    engine: Engine, prefixes: Sequence[Prefix], max_new_tokens: int, temperature: float, stop: Sequence[str]
) -> Iterator[tuple[int, Continuations]]:
    """Ask an engine for one sample of each prefix, all at once."""
    stop_ids = engine.stop_ids.tolist()
    stop_strings = StopStrings(stop, engine.tokenizer)

    def has_ended(tokens: list[int]) -> bool:
        return bool(tokens) and (len(tokens) == max_new_tokens or tokens[-1] in stop_ids or stop_strings.ends(tokens))

    requests = {
        index: Request(
            prompt_ids=prefix.prompt,
            written=prefix.tokens,
            max_new_tokens=max_new_tokens - len(prefix.tokens),
            seed=seed_from(prefix.uniform),
        )
        for index, prefix in enumerate(prefixes)
        if not has_ended(prefix.tokens)
    }
    # Equal texts are read once if they are neighbours.
    order = sorted(requests, key=lambda index: (prefixes[index].group, prefixes[index].tokens))
    in_order = [requests[index] for index in order]
    completions = engine.complete(in_order, temperature=temperature, stop=stop) if in_order else []
    new_tokens = {index: completion.tokens for index, completion in zip(order, completions, strict=True)}

    for group, indices in groupby(range(len(prefixes)), lambda index: prefixes[index].group):
        distinct: dict[tuple[int, ...], int] = {}
        response_of_sample = []
        generated_tokens = 0
        for index in indices:
            ending = new_tokens.get(index, [])
            response_of_sample.append(distinct.setdefault((*prefixes[index].tokens, *ending), len(distinct)))
            generated_tokens += len(ending)
        yield group, Continuations(list(map(list, distinct)), torch.tensor(response_of_sample), generated_tokens)


def _decode(
    sampler: BuiltinSampler,
    prompt: list[int],
    prefixes: Tensor,
    prefix_lengths: Tensor,
    uniform: Tensor,
    *,
    temperature: float,
    stop_strings: StopStrings,
    max_rows: int,
) -> Continuations | None:
    """Return N samples, or None if more than `max_rows` of them differ at once. The tensors have one row for each."""
    max_new_tokens = uniform.shape[1]
    with open_decoder(sampler.network, len(prompt) + max_new_tokens, max_new_tokens, forks=True) as decoder:
        decoder.add([prompt])
        stop_ids = sampler.stop_ids.cpu()
        return _grow_tree(decoder, prefixes, prefix_lengths, uniform, temperature, stop_ids, stop_strings, max_rows)


def _grow_tree(
    decoder: Decoder,
    prefixes: Tensor,
    prefix_lengths: Tensor,
    uniform: Tensor,
    temperature: float,
    stop_ids: Tensor,
    stop_strings: StopStrings,
    max_rows: int,
) -> Continuations | None:
    """Grow a prefix tree a level at a time. A node is a distinct unfinished text, and has one row of the decoder."""
    max_new_tokens = uniform.shape[1]
    node_texts = torch.zeros(1, 0, dtype=torch.long)
    running = torch.arange(len(prefixes))  # the unfinished samples
    sample_nodes = torch.zeros_like(running)  # and the node that each of them is at
    responses: list[list[int]] = []
    response_of_sample = torch.zeros_like(running)
    generated_tokens = 0

    for position in range(max_new_tokens):
        # Each sample takes an edge out of its node, numbered node * vocab_size + token.
        logits = decoder.next_logits()
        vocab_size = logits.shape[1]
        edges = _sample_edges(logits, sample_nodes, uniform[running, position], temperature)
        in_prefix = prefix_lengths[running] > position
        if position < prefixes.shape[1]:
            prefix_edges = sample_nodes * vocab_size + prefixes[running, position]
            edges = prefix_edges.where(in_prefix, edges)
        generated_tokens += int((~in_prefix).sum())

        # The distinct edges lead to the next level's nodes.
        distinct_edges, sample_nodes = edges.unique(return_inverse=True)
        parents = distinct_edges // vocab_size
        tokens = distinct_edges % vocab_size
        node_texts = torch.column_stack([node_texts[parents], tokens])

        # A node that has ended becomes a response, and its samples are done.
        node_ended = torch.isin(tokens, stop_ids) | (position + 1 == max_new_tokens)
        if stop_strings:
            node_ended |= stop_strings.lengths(node_texts, torch.full_like(tokens, position + 1), unchecked=1) > 0
        sample_ended = node_ended[sample_nodes]
        response_of_node = len(responses) + _numbered(node_ended)
        response_of_sample[running[sample_ended]] = response_of_node[sample_nodes[sample_ended]]
        responses += node_texts[node_ended].tolist()

        # The other nodes are numbered afresh, as rows of the decoder.
        node_open = ~node_ended
        running = running[~sample_ended]
        sample_nodes = _numbered(node_open)[sample_nodes[~sample_ended]]
        node_texts = node_texts[node_open]
        if len(running) == 0:
            break
        if len(node_texts) > max_rows:
            return None
        decoder.select(parents[node_open])
        decoder.append(tokens[node_open])
    return Continuations(responses, response_of_sample, generated_tokens)


def _sample_edges(logits: Tensor, sample_nodes: Tensor, uniform: Tensor, temperature: float) -> Tensor:
    """Return, for each sample, node * vocab_size + the token at which the CDF of `logits[node]` passes `uniform`."""
    # In place, since a CPU takes longer to allocate a tensor of this size than to fill it.
    scaled = logits.to(torch.float64, copy=True).sub_(logits.amax(-1, keepdim=True)).div_(temperature)
    cdf = scaled.exp_().cumsum_(-1)
    cdf.div_(cdf[:, -1:].clone())
    # Node n's CDF is moved to [n, n + 1], so that one search serves all the samples.
    cdf.add_(torch.arange(len(cdf), device=cdf.device)[:, None])
    targets = (sample_nodes + uniform.double()).to(cdf.device)
    return torch.searchsorted(cdf.flatten(), targets, right=True).cpu()


def _numbered(flags: Tensor) -> Tensor:
    """Return 0, 1, 2 and so on at the true entries. The other entries mean nothing."""
    return flags.cumsum(0) - 1
