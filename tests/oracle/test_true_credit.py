"""The tasks' rewards by hand, and the oracle against plain enumeration and against sampling."""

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


def untaught(task):
    """Random weights depend on the whole prefix, as taught ones hardly do."""
    model = tiny_model("llama", vocab_size=len(task.words), eos_token_id=None, pad_token_id=len(task.words) - 1)
    return Policy(model, word_tokenizer(task.words))


def sampled(name, policy=None, prompts=2, group_size=4, **options):
    task = Task.build(name)
    presets, policy = task.presets(), policy or untaught(task)
    options = {"max_new_tokens": presets["max_new_tokens"], "seed": 0} | options
    return policy, policy.sample(task.data()[1][:prompts], group_size, task.reward(presets["reward"]), **options)


@pytest.fixture(scope="module")
def chain():
    return Policy.load(Task.build("chain").model())


def test_rewards_by_hand():
    def grade(task, words, ids):
        return task.reward("labels")([" ".join(f"w{word}" for word in words) + " ="], [ids])[0]

    lookup, pivot, relay, memo = (Task.build(name, decisions=3) for name in ("lookup", "pivot", "relay", "memo"))
    a, b, c = lookup.table[0][[9, 2, 30], 0].tolist()
    assert [grade(lookup, [9, 2, 30], ids) for ids in ([a, b, c], [a, 20, c], [a], [])] == [1, 2 / 3, 1 / 3, 0]
    assert [grade(pivot, [9, 2, 30], ids) for ids in ([20, b, 20], [a, 20, c])] == [1, 0]
    right = relay.table[0].tolist()
    first = right[5][0]
    other = (first + 1) % 8
    assert grade(relay, [5, 1, 1], [first, right[1][first], right[1][right[1][first]]]) == 1
    assert grade(relay, [5, 1, 1], [other, right[1][other], 12]) == 1 / 3
    assert grade(relay, [5, 1, 1], [12, right[1][0], 12]) == 0
    answers = memo.table[0][[3, 4, 5], 0].tolist()
    assert [grade(memo, [3, 4, 5], [12] * 3 + ids) for ids in (answers, answers[:2], [*answers[:2], 12])] == [1, 0, 0]


@pytest.mark.parametrize(("name", "expected"), [("lookup", 0.4625), ("relay", 0.4625), ("memo", 0.7725**6 * 0.95)])
def test_the_teacher_is_as_flawed_as_intended(name, expected):
    task = Task.build(name)
    torch.manual_seed(0)
    ids = torch.cat([task.demonstrations() for _ in range(20)]).tolist()
    prompts = [" ".join(task.words[token] for token in row[: task.decisions + 1]) for row in ids]
    rewards = task.reward("labels")(prompts, [row[task.decisions + 1 :] for row in ids])
    assert sum(rewards) / len(rewards) == pytest.approx(expected, abs=0.025)


def test_each_start_has_its_own_table_and_pivot_shares_the_model_of_lookup():
    assert not torch.equal(Task.build("lookup").table[0], Task.build("lookup(start=1)").table[0])
    assert torch.equal(Task.build("lookup").table[1], Task.build("pivot").table[1])
    prompts = Task.build("pivot").data()[0]
    assert {sum(int(word[1:]) < 8 for word in prompt.split()[:-1]) for prompt in prompts} == {1}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("temperature", [1, 0.7])
def test_the_exact_oracle_equals_scoring_every_possible_response(name, temperature):
    policy, rollouts = sampled(name, prompts=1, temperature=temperature)
    task, length = Task.build(name), rollouts.response_ids.shape[1]
    everything = list(itertools.product(range(len(task.words)), repeat=length))
    rewards = torch.tensor(task.reward("labels")(rollouts.columns["prompt"][:1] * len(everything), everything))
    ids = torch.cat([rollouts.prompt_ids[:1].expand(len(everything), -1), torch.tensor(everything, device=DEVICE)], 1)
    with torch.no_grad():
        logits = policy.model(input_ids=ids).logits[:, -length - 1 : -1].double() / temperature
    chances = logits.log_softmax(-1).gather(2, ids[:, -length:, None]).sum((1, 2)).exp().cpu()

    def value(prefix):
        below = (ids[:, -length:][:, : len(prefix)] == prefix).all(-1).cpu()
        return float((chances * rewards)[below].sum() / chances[below].sum())

    values = torch.tensor([[value(row[:cut]) for cut in range(length + 1)] for row in rollouts.response_ids])
    assert values.diff().abs().max() > 1e-3
    close(estimate(rollouts, "oracle(method=exact)").advantages, values.diff().to(DEVICE))


@pytest.mark.parametrize("name", ["chain", "relay(decisions=3)"])
def test_the_exact_oracle_agrees_with_monte_carlo_within_its_stated_error(name, chain):
    _, rollouts = sampled(name, chain if name == "chain" else None, prompts=1, group_size=8)
    exact = estimate(rollouts, "oracle(method=exact)").advantages
    drawn = estimate(rollouts, "oracle(method=monte_carlo, samples=32768)")
    errors, misses = drawn.details["standard_error"], drawn.advantages - exact
    assert (misses.abs() <= 4 * errors + 2e-3).all()
    assert misses.norm() < 0.1 * exact.norm()
    assert 0.3 < misses.norm() / errors.norm() < 3
    totals = rollouts.rewards - exact.sum(-1)
    close(totals, totals[:1].expand(8))  # each is V(prompt)


def test_merging_the_fillers_of_chain_is_nearly_exact_and_credits_only_digits(chain):
    _, rollouts = sampled("chain", chain, prompts=1, group_size=16)
    merged = estimate(rollouts, "oracle").advantages
    close(merged, estimate(rollouts, "oracle(method=exact)").advantages, atol=2e-3)
    assert merged[:, 2::3].square().sum() > 0.99 * merged.square().sum()


def test_prompts_together_or_apart_and_a_shorter_limit_and_a_weight():
    policy, rollouts = sampled("relay(decisions=5)", prompts=3, max_new_tokens=3)
    whole = estimate(rollouts, "oracle").advantages
    close(estimate(rollouts[4:8], "oracle").advantages, whole[4:8])
    drawn = estimate(rollouts, "oracle(method=monte_carlo, samples=4096)").advantages
    close(estimate(rollouts, "oracle(method=exact)").advantages, drawn, atol=0.01)
    reward = Reward(Task.build("relay(decisions=5)").reward("labels"), [-2.0])
    scaled = rollouts.with_rewards((-2 * rollouts.rewards).tolist())
    close(estimate(scaled, "oracle", policy=policy, reward=reward).advantages, -2 * whole)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "recurrent"])
def test_monte_carlo_on_any_model_with_stop_tokens_whatever_the_chunks(architecture, monkeypatch):
    policy = Policy(tiny_model(architecture), tiny_tokenizer())
    rollouts = policy.sample(PROMPTS[:2], 3, share_of_even_ids, max_new_tokens=2, seed=1)
    result = estimate(rollouts, "oracle(samples=2048)")
    pairs = [[first, second] for first in range(23) for second in range(23) if first != 1] + [[1]]
    everything = Rollouts.from_lists(pairs, share_of_even_ids(pairs), [0] * len(pairs), [[2, 3, 4]] * len(pairs))
    with torch.no_grad():
        value = own_forward(policy.model, everything.to(DEVICE))[0].sum(-1).exp().cpu() @ everything.rewards
    close(result.advantages[:3].sum(-1), rollouts.rewards[:3] - value, atol=0.03)
    assert policy.sampled["responses"] > 2 * 2048

    monkeypatch.setattr("credit.oracle.true_credit._WEIGHTS_TIMES_ROWS", 0)
    wide = estimate(rollouts, "oracle(samples=32)").advantages
    policy.sample_batch = 5
    close(estimate(rollouts, "oracle(samples=32)").advantages, wide)


def test_what_the_oracle_refuses(tmp_path):
    policy, rollouts = sampled("lookup(decisions=4)")
    reward = Task.build("lookup(decisions=4)").reward("labels")
    free = Policy(tiny_model("llama"), tiny_tokenizer())
    bare = Rollouts.from_lists([[3, 1]], [1], [0], [[2]]).to(DEVICE)
    gapped = Rollouts.from_lists([[3, 1]], [1], [0], [[2]], [[0, 1]]).to(DEVICE)
    for batch, estimator, models, message in [
        (rollouts, "oracle(method=exact)", {}, "too many to list"),
        (rollouts.with_rewards([7] * 8), "oracle", {"reward": reward}, "not those that this reward gives"),
        (rollouts.with_rewards([7] * 8), "clip_outcome(limit=1) | oracle", {"reward": reward}, "would ignore"),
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
def test_on_a_taught_model_merged_states_agree_with_monte_carlo(name):
    _, rollouts = sampled(name, Policy.load(Task.build(name).model()))
    merged, drawn = (estimate(rollouts, f"oracle(method={way}, samples=1024)") for way in ("states", "monte_carlo"))
    assert torch.cosine_similarity(merged.advantages.flatten(), drawn.advantages.flatten(), 0) > 0.99
