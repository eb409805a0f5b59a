import pytest

import credit
from credit.audits.compute import flops_per_response


@pytest.mark.integration
def test_a_step_costs_some_flops_per_weight_and_token_and_an_estimators_own_work_counts(settings):
    settings = settings | {"disable": ["skipping", "packing", "shared_prefill"]}
    flops = {
        name: flops_per_response(settings | {"estimator": name})
        for name in ("grpo", "tempo", "gae", "vineppo(segments=tokens)")
    }
    policy = credit.Policy.load(settings["model"])
    rollouts = policy.sample(settings["data"], 8, max_new_tokens=settings["max_new_tokens"], seed=0)
    tokens = float((rollouts.prompt_lengths + rollouts.response_lengths - 1).float().mean())
    assert flops["grpo"] == pytest.approx(
        8 * policy.model.num_parameters() * tokens, rel=0.3
    )  # 2 to sample, 6 to train
    assert flops["tempo"] == flops["grpo"]
    assert 1.6 < flops["gae"] / flops["grpo"] < 2.1  # a critic is read and trained
    assert flops["vineppo(segments=tokens)"] > 1.5 * flops["grpo"]
