"""The decoding loop of the built-in sampler."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from credit.models.kv_cache import Decoder
from credit.models.slot_decoder import SlotDecoder
from credit.sampling.generate import Choose
from credit.sampling.stop_strings import StopStrings
from credit.sampling.tree import Branching

# Steps between looks at which rows have ended. Each look makes the host wait for a GPU.
_CHECK_EVERY = {"cpu": 1, "cuda": 16}


class Decoded(NamedTuple):
    """[B, max_new_tokens] tensors that may hold anything past `lengths`, which count the stop token."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    lengths: Tensor
    truncated: Tensor


class Decoding:
    """Extends each of the decoder's rows until it stops or reaches the limit, forking as `tree` says.

    A fork copies the KV cache, so a shared prefix is decoded once. Leaves under a node that ended early have length 0.

    Args:
        waiting: prompts for a `SlotDecoder` to take as its rows end. Not with a tree.
        uniform: [responses of the whole call, max_new_tokens], or None to decode greedily.
        first_response: the number, in the whole call, of the first response decoded here.
    """

    def __init__(
        self,
        decoder: Decoder,
        waiting: Sequence[list[int]],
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
    ) -> None:
        self._decoder = decoder
        self._waiting = waiting
        self._choose = choose
        self._uniform = uniform
        self._first_response = first_response
        self._stop_ids = stop_ids
        self._stop_strings = stop_strings
        self._max_new_tokens = max_new_tokens
        self._temperature = temperature
        self._forks = tree.forks()
        self._drop_finished = drop_finished

        # For each response. `string_lengths` is where a stop string ended it, or 0.
        device = decoder.logits.device
        leaves_per_root = tree.strides[0]
        count = (len(decoder.logits) + len(waiting)) * leaves_per_root
        self._tokens = torch.zeros(count, max_new_tokens, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(count, max_new_tokens, device=device)
        self._entropy = torch.zeros_like(self._logprobs)
        self._started = torch.arange(count, device=device) % leaves_per_root == 0
        self._string_lengths = torch.zeros(count, dtype=torch.long, device=device)

        # For each row of the decoder: the response that it writes, its length so far, and whether it has yet to stop.
        self._responses = leaves_per_root * torch.arange(len(decoder.logits), device=device)
        self._lengths = torch.zeros_like(self._responses)
        self._running = torch.ones_like(self._responses, dtype=torch.bool)
        self._longest = 0  # of those lengths, on the host

    def run(self) -> Decoded:
        check_every = _CHECK_EVERY.get(self._tokens.device.type, 1)
        unchecked = 0
        while len(self._responses):
            if self._longest in self._forks:
                self._fork(self._forks[self._longest])
            chosen = self._sample()
            unchecked += 1
            time_to_look = unchecked == check_every or self._longest in (self._max_new_tokens, *self._forks)
            if time_to_look:
                self._look_for_stop_strings(unchecked)
                chosen = self._drop_ended_rows(chosen)
                unchecked = 0
            if len(chosen):
                self._decoder.append(chosen)
            if time_to_look and self._waiting:
                self._admit_waiting()
        return self._result()

    def _sample(self) -> Tensor:
        """One more token for each row."""
        numbers = self._first_response + self._responses
        noise = None if self._uniform is None else self._uniform[numbers, self._lengths]
        chosen, logprobs, entropy = self._choose(self._decoder.logits, noise, self._temperature, self._longest, numbers)
        places = (self._responses, self._lengths)
        self._tokens[places] = chosen
        self._logprobs[places] = logprobs
        self._entropy[places] = entropy
        self._running &= (chosen[:, None] != self._stop_ids).all(-1)
        self._lengths += 1
        self._longest += 1
        return chosen

    def _fork(self, offsets: Tensor) -> None:
        """`offsets` lead from a node's response to those of its children."""
        parents = self._running.nonzero()[:, 0]
        children = (self._responses[parents, None] + offsets.to(parents.device)).flatten()
        parents = parents.repeat_interleave(len(offsets))
        for output in (self._tokens, self._logprobs, self._entropy, self._started):
            output[children] = output[self._responses[parents]]
        self._decoder.select(parents)
        self._select(parents)
        self._responses = children

    def _look_for_stop_strings(self, unchecked: int) -> None:
        if not self._stop_strings:
            return
        responses = self._responses
        found = self._stop_strings.lengths(self._tokens[responses, : self._longest], self._lengths, unchecked)
        earlier = self._string_lengths[responses]
        self._string_lengths[responses] = earlier.where(earlier > 0, found)
        self._running &= self._string_lengths[responses] == 0

    def _drop_ended_rows(self, chosen: Tensor) -> Tensor:
        """Returns the last tokens of the rows that remain."""
        if self._longest == self._max_new_tokens:
            self._running &= self._lengths < self._max_new_tokens
        kept = self._running.nonzero()[:, 0]
        if len(kept) == len(chosen) or (len(kept) and not self._drop_finished):
            return chosen
        if isinstance(self._decoder, SlotDecoder):
            kept = _with_fewest_moves(kept, self._running)
        if len(kept) or self._waiting:
            self._decoder.select(kept)
        self._select(kept)
        self._longest = int(self._lengths.max()) if len(kept) else 0
        return chosen[kept]

    def _admit_waiting(self) -> None:
        assert isinstance(self._decoder, SlotDecoder)
        admitted = self._waiting[: self._decoder.slots.count - len(self._responses)]
        if not admitted:
            return
        self._decoder.add(admitted)
        first = len(self._tokens) - len(self._waiting)
        responses = torch.arange(first, first + len(admitted), device=self._tokens.device)
        self._waiting = self._waiting[len(admitted) :]
        self._responses = torch.cat([self._responses, responses])
        self._lengths = torch.cat([self._lengths, torch.zeros_like(responses)])
        self._running = torch.cat([self._running, torch.ones_like(responses, dtype=torch.bool)])

    def _select(self, rows: Tensor) -> None:
        self._responses = self._responses[rows]
        self._lengths = self._lengths[rows]
        self._running = self._running[rows]

    def _result(self) -> Decoded:
        lengths_so_far = torch.arange(1, self._max_new_tokens + 1, device=self._tokens.device)
        is_stop = (self._tokens[:, :, None] == self._stop_ids).any(-1)
        is_stop |= lengths_so_far == self._string_lengths[:, None]
        truncated = ~is_stop.any(-1)
        lengths = (is_stop.byte().argmax(-1) + 1).masked_fill_(truncated, self._max_new_tokens)
        return Decoded(self._tokens, self._logprobs, self._entropy, lengths * self._started, truncated)


def _with_fewest_moves(kept: Tensor, running: Tensor) -> Tensor:
    """The rows `kept`, ordered so that the last ones fill the gaps and the others stay where they are."""
    order = torch.arange(len(kept), device=kept.device)
    order[~running[: len(kept)]] = kept[kept >= len(kept)]
    return order
