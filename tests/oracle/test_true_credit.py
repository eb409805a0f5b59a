"""The oracle against plain enumeration and against sampling."""

import itertools

import pytest
import torch

import credit
from credit import CreditError, Policy, Rollouts, estimate
from credit.rewards.reward import Reward
from credit.tasks import Task
from credit.tasks.warm_start import word_tokenizer
from tests.helpers import DEVICE, PROMPTS, close, own_forward, share_of_even_ids, tiny_model, tiny_tokenizer

SMALL = ["lookup(decisions=2)", "relay(decisions=3)", "pivot(decisions=2)", "memo(decisions=1)"]


def random_policy(task):
    """With random weights, a model's output depends on the whole prefix, as a warm start's hardly does."""
    model = tiny_model("llama", vocab_size=len(task.vocab), eos_token_id=None, pad_token_id=len(task.vocab) - 1)
    return Policy(model, word_tokenizer(task.vocab))


def sample_task(name, policy=None, prompts=2, group_size=4, **options):
    task = Task.build(name)
    presets = task.presets()
    policy = policy or random_policy(task)
    options = {"max_new_tokens": presets["max_new_tokens"], "seed": 0} | options
    _, held_out = task.data()
    return policy, policy.sample(held_out[:prompts], group_size, task.reward(presets["reward"]), **options)


@pytest.fixture(scope="module")
def chain():
    return Policy.load(Task.build("chain").model())


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("temperature", [1, 0.7])
def test_the_exact_oracle_equals_scoring_every_possible_response(name, temperature):
    policy, rollouts = sample_task(name, prompts=1, temperature=temperature)
    task = Task.build(name)
    length = rollouts.response_ids.shape[1]
    all_responses = list(itertools.product(range(len(task.vocab)), repeat=length))
    rewards = torch.tensor(task.reward("labels")(rollouts.columns["prompt"][:1] * len(all_responses), all_responses))
    response_ids = torch.tensor(all_responses, device=DEVICE)
    ids = torch.cat([rollouts.prompt_ids[:1].expand(len(all_responses), -1), response_ids], 1)
    with torch.no_grad():
        logits = policy.model(input_ids=ids).logits[:, -length - 1 : -1].double() / temperature
    probs = logits.log_softmax(-1).gather(2, response_ids[..., None]).sum((1, 2)).exp().cpu()

    def value(prefix):
        has_prefix = (response_ids[:, : len(prefix)] == prefix).all(-1).cpu()
        return float((probs * rewards)[has_prefix].sum() / probs[has_prefix].sum())

    values = torch.tensor([[value(row[:cut]) for cut in range(length + 1)] for row in rollouts.response_ids])
    assert values.diff().abs().max() > 1e-3
    close(estimate(rollouts, "oracle(method=exact)").advantages, values.diff().to(DEVICE))


@pytest.mark.integration
@pytest.mark.parametrize("name", ["chain", "relay(decisions=3)"])
def test_the_exact_oracle_agrees_with_monte_carlo_within_its_stated_error(name, chain):
    _, rollouts = sample_task(name, chain if name == "chain" else None, prompts=1, group_size=8)
    exact = estimate(rollouts, "oracle(method=exact)").advantages
    sampled = estimate(rollouts, "oracle(method=monte_carlo, samples=32768)")
    standard_errors = sampled.details["standard_error"]
    errors = sampled.advantages - exact
    assert (errors.abs() <= 4 * standard_errors + 2e-3).all()
    assert errors.norm() < 0.1 * exact.norm()
    assert 0.3 < errors.norm() / standard_errors.norm() < 3
    totals = rollouts.rewards - exact.sum(-1)
    close(totals, totals[:1].expand(8))  # each is V(prompt)


@pytest.mark.integration
def test_merging_the_fillers_of_chain_is_nearly_exact_and_credits_only_digits(chain):
    _, rollouts = sample_task("chain", chain, prompts=1, group_size=16)
    merged = estimate(rollouts, "oracle").advantages
    close(merged, estimate(rollouts, "oracle(method=exact)").advantages, atol=2e-3)
    assert merged[:, 2::3].square().sum() > 0.99 * merged.square().sum()


def test_prompts_together_or_apart_and_a_shorter_limit_and_a_weight():
    policy, rollouts = sample_task("relay(decisions=5)", prompts=3, max_new_tokens=3)
    whole = estimate(rollouts, "oracle").advantages
    close(estimate(rollouts[4:8], "oracle").advantages, whole[4:8])
    sampled = estimate(rollouts, "oracle(method=monte_carlo, samples=4096)").advantages
    close(estimate(rollouts, "oracle(method=exact)").advantages, sampled, atol=0.01)
    reward = Reward(Task.build("relay(decisions=5)").reward("labels"), [-2.0])
    scaled = rollouts.with_rewards((-2 * rollouts.rewards).tolist())
    close(estimate(scaled, "oracle", policy=policy, reward=reward).advantages, -2 * whole)


@pytest.mark.integration
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "recurrent"])
def test_monte_carlo_on_any_model_with_stop_tokens_whatever_the_chunks(architecture, monkeypatch):
    policy = Policy(tiny_model(architecture), tiny_tokenizer())
    rollouts = policy.sample(PROMPTS[:2], 3, share_of_even_ids, max_new_tokens=2, seed=1)
    result, costs = policy.cost_meter.measure(lambda: estimate(rollouts, "oracle(samples=2048)"))
    pairs = [[first, second] for first in range(23) for second in range(23) if first != 1] + [[1]]
    everything = Rollouts.from_lists(pairs, share_of_even_ids(pairs), [0] * len(pairs), [[2, 3, 4]] * len(pairs))
    with torch.no_grad():
        logprobs, _ = own_forward(policy.model, everything.to(DEVICE))
    value = logprobs.sum(-1).exp().cpu() @ everything.rewards
    close(result.advantages[:3].sum(-1), rollouts.rewards[:3] - value, atol=0.03)
    assert costs.responses > 2 * 2048

    monkeypatch.setattr("credit.oracle.continuations._WEIGHTS_TIMES_ROWS", 0)
    wide = estimate(rollouts, "oracle(samples=32)").advantages
    policy.sample_batch = 5
    close(estimate(rollouts, "oracle(samples=32)").advantages, wide)


def test_what_the_oracle_refuses(tmp_path):
    policy, rollouts = sample_task("lookup(decisions=4)")
    reward = Task.build("lookup(decisions=4)").reward("labels")
    free = Policy(tiny_model("llama"), tiny_tokenizer())
    bare = Rollouts.from_lists([[3, 1]], [1], [0], [[2]]).to(DEVICE)
    gapped = Rollouts.from_lists([[3, 1]], [1], [0], [[2]], [[0, 1]]).to(DEVICE)
    for batch, estimator, models, message in [
        (rollouts, "oracle(method=exact)", {}, "too many to list"),
        (rollouts.with_rewards([7] * 8), "oracle", {"reward": reward}, "not those that this reward gives"),
        (
            rollouts.with_rewards([7] * 8),
            "clip_outcome(limit=1) | oracle",
            {"reward": reward},
            "clip_outcome cannot change the advantages",
        ),
        (rollouts, "shap | oracle", {}, "undoes shap"),
        (rollouts, "oracle(max_new_tokens=2)", {}, "a response has 4 tokens"),
        (bare, "oracle", {"policy": free}, "Pass reward="),
        (bare, "oracle", {"policy": free, "reward": share_of_even_ids}, "how long a response could be"),
        (bare, "oracle(method=exact, max_new_tokens=3)", {"policy": free, "reward": share_of_even_ids}, "built-in"),
        (gapped, "oracle(max_new_tokens=3)", {"policy": free, "reward": share_of_even_ids}, "did not write"),
    ]:
        with pytest.raises(CreditError, match=message):
            estimate(batch, estimator, **models)
    with pytest.raises(CreditError, match="cannot grade the prompt"):
        credit.train("lookup", data=["w1 w2 ="], model=policy, out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lookup(decisions=8)", "relay(decisions=8)", "memo"])
def test_on_a_warm_start_merged_states_agree_with_monte_carlo(name):
    _, rollouts = sample_task(name, Policy.load(Task.build(name).model()))
    merged = estimate(rollouts, "oracle(method=states)")
    sampled = estimate(rollouts, "oracle(method=monte_carlo, samples=1024)")
    assert torch.cosine_similarity(merged.advantages.flatten(), sampled.advantages.flatten(), 0) > 0.99
