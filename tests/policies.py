"""Tiny policies, and the check that one samples and reads as its model's own forward pass does."""

import torch

from credit import Policy
from tests.helpers import PROMPTS, close, own_forward, tiny_model, tiny_tokenizer


def policy_of(name="llama", **changes):
    return Policy.load(tiny_model(name, **changes), tiny_tokenizer())


def assert_follows_own_forward(policy, temperature=0.6):
    rollouts = policy.sample(PROMPTS, 4, max_new_tokens=14, temperature=temperature, seed=0)
    assert len(rollouts.response_lengths.unique()) > 1, "some rows should end early"
    with torch.no_grad():
        expected = torch.stack(own_forward(policy.model, rollouts, temperature))
    for signals in (rollouts.signals, policy.read(rollouts)):
        close(torch.stack([signals["logprobs"], signals["entropy"]]), expected, atol=1e-4)
