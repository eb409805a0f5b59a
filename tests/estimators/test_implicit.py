"""`dpo_reward`, `rto` and `prime`."""

import dataclasses
import itertools
import math
import random

import pytest
import torch

from credit import Chain, CreditError, Policy, Rollouts, estimate
from credit.estimators import GAE, PRIME, ClipOutcome, DPOReward, KLPenalty
from tests.helpers import batch, close, own_forward, padded, random_lists, reference_cases, seeds, tiny_model


@reference_cases("rto")
def test_rto_matches_the_reference(case):
    params = case["params"]
    expected = case["expected"]
    rewards = (
        ClipOutcome(params["reward_clip"])
        | DPOReward(params["dpo_scale"], params["dpo_clip"] or None)
        | KLPenalty(params["kl_coef"])
    )
    critic = GAE(params["gamma"], params["lam"])
    assert (rewards | critic == Chain("rto")) == (case["name"] == "released_settings")
    credit = estimate(batch(**case["inputs"], groups=range(len(expected["returns"]))), rewards | critic(whiten=False))
    close(credit.details["dpo_reward"], expected["dpo_rewards"])
    close(credit.token_rewards, expected["token_rewards"])
    close(credit.advantages, expected["advantages"])
    close(credit.value_targets, expected["returns"])


@reference_cases("prime")
def test_prime_matches_the_reference(case):
    inputs = dict(case["inputs"])
    params = dict(case["params"])
    expected = case["expected"]
    del params["group_size"]
    stage = PRIME(**params)
    credit = estimate(batch(groups=inputs.pop("group_ids"), **inputs), stage)
    close(credit.details["process_reward"], expected["token_rewards"])
    close(credit.details["returns"], expected["returns"])
    close(credit.advantages, expected["advantages"])
    loss = stage.loss(padded(inputs["prm_logprobs"]) - padded(inputs["ref_logprobs"]), credit.outcomes)
    assert float(loss) == pytest.approx(expected["loss"], abs=1e-5)


@seeds
def test_the_optimal_policys_token_rewards_sum_to_the_reward_less_the_prompts_value(seed):
    rng = random.Random(seed)
    beta = 0.3
    stop = 0
    stems = [stem for depth in range(4) for stem in itertools.product((1, 2), repeat=depth)]
    leaves = [(*stem, stop) for stem in stems] + list(itertools.product((1, 2), repeat=4))
    reward = {leaf: rng.gauss(0, 1) for leaf in leaves}
    reference = {stem: torch.tensor([rng.gauss(0, 1) for _ in range(3)]).log_softmax(0).tolist() for stem in stems}

    def value(prefix):
        if prefix in reward:
            return reward[prefix]
        return beta * math.log(sum(math.exp(p + value((*prefix, a)) / beta) for a, p in enumerate(reference[prefix])))

    # The optimum over whole responses is reference x exp(R / beta). Its token probabilities come from summing that.
    ref_logprobs = [[reference[leaf[:t]][token] for t, token in enumerate(leaf)] for leaf in leaves]
    mass = {leaf: math.exp(sum(row) + reward[leaf] / beta) for leaf, row in zip(leaves, ref_logprobs, strict=True)}

    def log_mass(prefix):
        return math.log(sum(weight for leaf, weight in mass.items() if leaf[: len(prefix)] == prefix))

    optimal = [[log_mass(leaf[: t + 1]) - log_mass(leaf[:t]) for t in range(len(leaf))] for leaf in leaves]
    zeros = [0] * len(leaves)
    credit = estimate(batch(leaves, zeros, zeros, dpo_logprobs=optimal, ref_logprobs=ref_logprobs), DPOReward(beta))
    assert credit.totals.tolist() == pytest.approx([reward[leaf] - value(()) for leaf in leaves], abs=1e-5)
    close(credit.token_rewards, [[value(leaf[: t + 1]) - value(leaf[:t]) for t in range(len(leaf))] for leaf in leaves])


def test_the_ratio_is_read_at_temperature_one_and_against_its_own_reference():
    rollouts = dataclasses.replace(batch(**random_lists(0)), signals={}, temperature=0.5)
    models = {
        role: tiny_model(name) for role, name in (("dpo", "llama"), ("reference", "gpt2"), ("dpo_reference", "qwen3"))
    }
    logprobs = {role: own_forward(model, rollouts)[0].detach() for role, model in models.items()}
    dpo, reference, dpo_reference = map(Policy, models.values())
    rollouts = rollouts.with_signals(ref_logprobs=reference.read(rollouts)["logprobs"])
    rewards = estimate(rollouts, "dpo_reward", dpo=dpo, reference=reference).details["dpo_reward"]
    close(rewards, 0.1 * (logprobs["dpo"] - logprobs["reference"]))
    credit = estimate(rollouts, "dpo_reward", dpo=dpo, reference=reference, dpo_reference=dpo_reference)
    rewards = credit.details["dpo_reward"]
    close(rewards, 0.1 * (logprobs["dpo"] - logprobs["dpo_reference"]))
    with pytest.raises(CreditError, match="pass reference=MODEL"):
        estimate(rollouts, "dpo_reward", dpo=dpo)


def test_placements_gather_the_same_total():
    from tests.scorers import trained_tokenizer

    tokenizer = trained_tokenizer("bytes")
    ids = [*tokenizer.convert_tokens_to_ids(list("ab!Ċcd")), tokenizer.eos_token_id]
    rollouts = Rollouts.from_lists([ids], [0], [0], dpo_logprobs=[[1.0] * 7], ref_logprobs=[[0.0] * 7])
    for placement, expected in (
        ("sentence", [0, 0, 0, 4, 0, 2, 1]),
        ("last", [0] * 6 + [7]),
        (3, [0, 0, 3, 0, 0, 3, 1]),
    ):
        assert estimate(rollouts, DPOReward(1, None, placement), tokenizer=tokenizer).token_rewards.tolist() == [
            expected
        ]


@seeds
def test_prime_begins_as_whitened_rloo(seed):
    rollouts = batch(**random_lists(seed))
    advantages = estimate(rollouts.with_signals(prm_logprobs=rollouts.signals["ref_logprobs"]), "prime").advantages
    rloo = estimate(rollouts, "rloo").advantages[rollouts.action_mask]
    close(advantages[rollouts.action_mask], (rloo - rloo.mean()) / rloo.std())


def test_prime_leaves_out_lone_responses_and_prompts_that_are_too_easy():
    lists = random_lists(0, groups=(4, 4, 1))
    rewards = {0: iter([1, 0, 0, 1]), 1: iter([1] * 4), 2: iter([0.5])}
    rollouts = batch(**lists | {"rewards": [next(rewards[group]) for group in lists["groups"]]})
    credit = estimate(rollouts, "prime(min_accuracy=0.2, max_accuracy=0.8)")
    kept = rollouts.groups == 0
    close(credit.advantages[kept], estimate(rollouts[kept], "prime").advantages)
    assert not credit.loss_mask[~kept].any()
