"""The explained rewards, on reward functions. Reward models are in tests/rewards/test_reward_model.py."""

import math
import random

import numpy as np
import pytest
import torch

from credit import CreditError, Rollouts, estimate
from tests.estimators.helpers import TOKEN_REWARDS, summed_token_rewards
from tests.helpers import DEVICE, batch, close, random_lists, reference_cases, seeds, tiny_tokenizer

pytest.importorskip("shap")
pytest.importorskip("captum")


def explained(responses, function, estimator, **options):
    rewards = function(responses)
    rollouts = batch(responses, rewards, [0] * len(responses), **options)
    return estimate(rollouts, estimator, reward=lambda completion_ids: function(completion_ids))


def additive(responses):
    return [1 + sum(math.sin(token) for token in ids) for ids in responses]


def entangled(responses):
    return [math.tanh(sum(math.sin(token) for token in ids)) + 0.3 for ids in responses]


@reference_cases("shapley")
def test_shap_matches_the_reference(case):
    for table, expected in zip(case["inputs"]["coalition_values"], case["expected"]["attributions"], strict=True):

        def game(responses, table=table):
            return [table[sum(1 << token for token in ids)] for ids in responses]

        close(explained([list(range(len(expected)))], game, "shap").details["shap"], [expected], atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "detail"), [("shap(budget=41)", "shap"), ("lime(ridge=0)", "lime"), ("red", "prefix_gain")]
)
def test_an_additive_reward_is_recovered_for_more_than_ten_tokens(estimator, detail):
    responses = [list(range(1, 21)), [3], []]
    expected = [[math.sin(token) for token in ids] for ids in responses]
    close(explained(responses, additive, estimator).details[detail], expected, atol=1e-3)


def test_sampled_shapley_values_keep_the_sum_and_near_the_exact_ones():
    exact, sampled = (
        explained([list(range(10))], entangled, f"shap(budget={n})").details["shap"] for n in (1024, 1000)
    )
    assert not torch.equal(exact, sampled)
    close(sampled, exact, atol=0.08)
    assert float(sampled.sum()) == pytest.approx(entangled([range(10)])[0] - 0.3, abs=1e-5)


@pytest.mark.parametrize("name", ["shap", "lime"])
def test_the_budget_holds_nothing_is_scored_twice_and_draws_depend_on_content_alone(name):
    calls = []
    responses = [list(range(9)), list(range(5, 14)), list(range(9))]

    def counting(edits):
        calls.append([tuple(ids) for ids in edits])
        np.random.random()
        return entangled(edits)

    np.random.seed(5)
    first = explained(responses, counting, f"{name}(budget=40)").details[name]
    scored = [ids for call in calls[1:] for ids in call]
    assert len(set(scored)) == len(scored) <= 80
    assert len(calls) <= 5
    assert np.random.random() == np.random.RandomState(5).random(len(calls) + 1)[-1], (
        "the global generator was disturbed"
    )
    close(explained(responses[1::-1], entangled, f"{name}(budget=40)").details[name], first[[1, 0]], atol=0, rtol=0)
    assert not torch.equal(explained(responses, entangled, f"{name}(budget=40, seed=1)").details[name], first)


def test_functions_get_edited_text_and_their_own_columns_and_fixed_text_stays():
    tokenizer = tiny_tokenizer()
    seen = []

    def mentions(prompts, completions, completion_ids, word):
        seen.extend(zip(prompts, completions, completion_ids, strict=True))
        return [float(wanted in text) for wanted, text in zip(word, completions, strict=True)]

    rollouts = batch([[2, 3, 4, 1]] * 2, [1, 1], [0, 1], [[5]] * 2, [[1, 0, 1, 1]] * 2, word=["a", "c"])
    credit = estimate(rollouts, "shap", reward=mentions, tokenizer=tokenizer)
    close(credit.details["shap"], [[1, 0, 0, 0], [0, 0, 1, 0]])
    assert {text for _, text, _ in seen} == {"a b c", "a b", "b c", "b"}
    assert all(prompt == "d" and ids[-1] == 1 for prompt, _, ids in seen)
    seen.clear()
    estimate(rollouts, "red(placeholder=u)", reward=mentions, tokenizer=tokenizer)
    assert {text for _, text, _ in seen} == {"u b u", "a b u", "a b c"}


def test_a_sentence_divides_its_value_among_its_tokens():
    from tests.scorers import trained_tokenizer

    tokenizer = trained_tokenizer("bytes")
    rollouts = Rollouts.from_texts(tokenizer, ["Q"], ["It was great. so so."], [1])
    credit = estimate(
        rollouts, "shap(players=sentences)", reward=lambda completions: ["great" in c for c in completions]
    )
    size = len(tokenizer("It was great.")["input_ids"])
    close(credit.details["shap"][:, :size], [[1 / size] * size])
    assert not credit.details["shap"][:, size:].any()


def test_worked_shapings():
    rollouts = batch([[1, 2]], [2.0], [0], shap=[[math.log(3), 0.0]], prefix_gain=[[1.0, 0.5]])
    close(estimate(rollouts, "shap(shaping=softmax)").token_rewards, [[1.5, 0.5]])
    close(estimate(rollouts, "mix(shap=0.5)").token_rewards, [[0.75, 1.25]])
    close(estimate(rollouts, "shap(beta=0.5)").token_rewards, [[math.log(3) / 2, 2 - math.log(3) / 2]])
    close(estimate(rollouts, "red(beta=0.5)").token_rewards, [[0.5, 1.25]])
    close(estimate(rollouts, "red(keep_sum=True)").token_rewards, [[1.0, 1.0]])


@seeds
@pytest.mark.parametrize("shaping", ["signed", "softmax"])
def test_any_mix_keeps_the_total(seed, shaping):
    rollouts = batch(**random_lists(seed, binary=False))
    rng = random.Random(seed)
    weights = ", ".join(f"{name}={rng.random() / 3}" for name in ("shap", "lime", "attention"))
    close(estimate(rollouts, f"mix({weights}, shaping={shaping})").token_rewards.sum(-1), rollouts.rewards)
    close(estimate(rollouts, f"mix(shap=0, shaping={shaping})").token_rewards, estimate(rollouts).token_rewards)
    thirds = estimate(rollouts, f"mix(shap={1 / 3}, lime={1 / 3}, shaping={shaping})")
    close(estimate(rollouts, f"mix(shaping={shaping})").token_rewards, thirds.token_rewards)
    close(estimate(rollouts, "mix(attention=0.8, shaping=signed)").advantages, estimate(rollouts, "abc").advantages)


def test_red_is_a_critic_in_disguise():
    credit = explained([[1, 2, 3], [4, 5, 6]], entangled, "red | gae(lam=0.7)", values=[[0.0] * 3] * 2)
    prefixes = [entangled([ids[:size] for size in range(3)]) for ids in ([1, 2, 3], [4, 5, 6])]
    close(credit.advantages, estimate(credit.rollouts.with_signals(values=prefixes), "gae(lam=0.7)").advantages)


def test_alone_it_credits_the_token_that_mattered_and_grpo_is_refused():
    def has_one(responses):
        return [float(1 in ids) for ids in responses]

    responses = [[5, 1, 6], [5, 2, 6]]
    close(explained(responses, has_one, "shap").advantages, [[0.5, 0.5, 0], [-0.5, -0.5, 0]])
    close(explained(responses, has_one, "shap | group_returns(gamma=0)").advantages, [[0, 0.5, 0], [0, -0.5, 0]])
    with pytest.raises(CreditError, match=r"grpo sums.*undoes shap.*group_returns"):
        explained(responses, has_one, "shap | grpo")


@pytest.mark.parametrize(
    ("estimator", "function", "message"),
    [
        ("shap(budget=1)", additive, "budget must be at least 2"),
        ("lime(budget=1)", additive, "budget must be at least 2"),
        ("shap", lambda responses: [1.0 if ids else None for ids in responses], "was None.*an empty one"),
        ("lime", lambda responses: [1 / len(ids) for ids in responses], "(?s)ZeroDivisionError.*an empty one"),
        ("shap(players=words)", additive, "no tokenizer"),
        ("abc", additive, "looks inside one reward model"),
        ("integrated_gradients", additive, "looks inside one reward model"),
        ("mix(shap=0.6, lime=0.6)", additive, "their sum must be between 0 and 1"),
        ("shap | abc", additive, "Keep one"),
    ],
)
def test_refusals(estimator, function, message):
    with pytest.raises(CreditError, match=message):
        explained([list(range(10))], function, estimator)


def test_leave_one_out_recovers_a_sum_and_is_blind_to_redundancy():
    responses = [[3, 4, 5], [6, 3, 3]]
    result = estimate(
        batch(responses, summed_token_rewards(responses), [0, 0]), "leave_one_out", reward=summed_token_rewards
    )
    close(result.token_rewards, TOKEN_REWARDS[torch.tensor(responses)].to(DEVICE))

    def has_three(completion_ids):
        return [float(3 in ids) for ids in completion_ids]

    close(estimate(batch(responses, [1, 1], [0, 0]), "leave_one_out", reward=has_three).token_rewards, [[1, 0, 0], [0]])
