"""What the tests of several stages share."""

from collections import Counter

import pytest
import torch

from credit import CreditError, Policy, Rollouts, estimate
from credit.core.stages import Stage
from tests.helpers import DEVICE, Counting, batch, close, own_forward, padded, random_lists, tiny_model

TOKEN_REWARDS = torch.randn(23, generator=torch.Generator().manual_seed(0)).double()  # by token id


def vector(values):
    return torch.tensor(values, dtype=torch.float64, device=DEVICE)


def advantages(rollouts, estimator):
    return estimate(rollouts, estimator).advantages


def check_baseline_case(case):
    """A baseline against a case of tests/reference. Unlike verl, ours give a group of one 0."""
    inputs = case["inputs"]
    expected = case["expected"]
    result = estimate(batch(**inputs), Stage.build(case["method"], **case["params"]))
    wanted = padded(expected["advantages"])
    sizes = Counter(inputs["groups"])
    lone = torch.tensor([sizes[group] == 1 for group in inputs["groups"]], device=wanted.device)
    if case["name"] == "baseline_group_of_one":
        # verl whitens the lone response's raw reward along with the rest, which shifts and scales them all.
        pair = torch.stack([result.advantages[~lone, 0], wanted[~lone, 0]])
        assert torch.corrcoef(pair)[0, 1] > 1 - 1e-6
        assert not result.advantages[lone].any()
        return
    if "group_of_one" in case["name"]:
        assert wanted[lone].any(), "verl gives a lone response its reward"
        wanted[lone] = 0
    close(result.advantages, wanted, atol=case["atol"])
    if "returns" in expected:
        close(result.value_targets, expected["returns"], atol=case["atol"])
    if "td" in expected:
        close(result.details["td"], expected["td"], atol=case["atol"])


def check_stage_case(case):
    """A stage's advantages, and each detail that the case also has, against a case of tests/reference."""
    expected = case["expected"]
    result = estimate(batch(**case["inputs"]), Stage.build(case["method"], **case["params"]))
    close(result.advantages, expected["advantages"], atol=case["atol"])
    assert torch.equal(result.loss_mask, result.rollouts.action_mask)
    for name in expected.keys() & result.details.keys():
        wanted = expected[name]
        actual = result.details[name]
        is_per_token = isinstance(wanted, list) and isinstance(wanted[0], list)
        if not is_per_token:
            wanted = vector(wanted).expand(len(actual))
            actual = actual[:, 0]
        if name == "n_conflict":  # a divisor, which is never below 1
            wanted = wanted.clamp(min=1)
            actual = actual.clamp(min=1)
        close(actual, wanted, atol=case["atol"])


def check_reduction(estimator, simpler, seed):
    """The two give the same advantages on a random batch with masked gaps."""
    lists = random_lists(seed, gaps=True)
    rollouts = batch(**lists, ablated_logprobs=lists["ref_logprobs"])
    rollouts = rollouts.with_columns(completion=["1"] * 15, necessary_prefix_lengths=[1] * 15)
    close(advantages(rollouts, estimator), advantages(rollouts, simpler))


def check_refusal(estimator, message):
    """It refuses a batch that has three different rewards, no text and no columns."""
    graded = Rollouts.from_lists([[1], [2], [3]], [0, 0.5, 2], [0] * 3, entropy=[[1.0]] * 3)
    with pytest.raises(CreditError, match=message):
        estimate(graded, estimator)


def summed_token_rewards(completion_ids):
    return [float(TOKEN_REWARDS[ids].sum()) for ids in completion_ids]


def endless_policy():
    return Policy(tiny_model("llama", eos_token_id=None))


def reward_minus_expected(policy, rollouts):
    """Each token's entry of TOKEN_REWARDS, minus the policy's expected one there: the mean cost of resampling it."""
    token_rewards = TOKEN_REWARDS.to(DEVICE)
    hidden, lm_head = policy.read_head(rollouts)
    expected = lm_head(hidden).detach().softmax(-1).double() @ token_rewards
    return token_rewards[rollouts.response_ids] - expected.view(rollouts.response_ids.shape)


@torch.no_grad()
def last_prompt_token_logprobs(policy, rollouts):
    """The responses' log-probabilities when each prompt is cut down to its last token."""
    prompts = [
        [ids[length - 1]] for ids, length in zip(rollouts.prompt_ids.tolist(), rollouts.prompt_lengths, strict=True)
    ]
    zeros = [0] * len(rollouts)
    logprobs, _ = own_forward(policy.model, batch(rollouts.unpad(rollouts.response_ids), zeros, zeros, prompts))
    return logprobs


def episodes(turn_rewards, groups, sizes=None, terminal=True, **by_turn):
    """Turns of two actions, or of `sizes`, each followed by an observation. Other values are by turn, or by action.

    Also returns a function that lays such values out over the tokens.
    """
    sizes = sizes or [[2] * len(row) for row in turn_rewards]

    def lay_out(rows, on_observations=0):
        per_token = []
        for row, turn_sizes in zip(rows, sizes, strict=True):
            tokens = []
            for value, size in zip(row, turn_sizes, strict=True):
                tokens += value if isinstance(value, list) else [value] * size
                tokens.append(on_observations)
            per_token.append(tokens)
        return per_token

    on_last_actions = []
    for row, turn_sizes in zip(turn_rewards, sizes, strict=True):
        on_last_actions.append([[0] * (size - 1) + [reward] for reward, size in zip(row, turn_sizes, strict=True)])
    signals = {name: lay_out(rows, on_observations=99) for name, rows in by_turn.items()}
    signals["turn_rewards"] = lay_out(on_last_actions)
    mask = lay_out([[1] * len(row) for row in sizes])
    rewards = [sum(row) for row in turn_rewards]
    rollouts = batch(mask, rewards, groups, action_mask=mask, truncated=[not terminal] * len(sizes), **signals)
    return rollouts, lay_out


def check_turn_reduction(stage, simpler, signals, seed):
    """The two give the same advantages on 15 responses of 12 tokens, given `signals` that broadcast to those."""
    rollouts = batch(**random_lists(seed, gaps=True, binary=False, shortest=12))
    rollouts = rollouts.with_signals(**{name: values.expand(15, 12) for name, values in signals.items()})
    close(advantages(rollouts, stage), advantages(rollouts, simpler))


def play_counting(policy):
    """Six short episodes, and the row of one that was truncated."""
    played = policy.play(Counting, [{"answer": "c d"}], 6, max_turns=2, max_new_tokens=2, temperature=0.5, seed=0)
    return played, int(played.truncated.int().argmax())
