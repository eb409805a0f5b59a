"""Each estimator against the outputs of outside code."""

from collections import Counter

import torch

from credit import estimate
from credit.core.stages import Stage
from credit.estimators import GAE, GRPO, KTAE, EntropyForks
from tests.helpers import batch, close, padded, reference_cases


@reference_cases("grpo", "dr_grpo", "rloo", "reinforce_pp", "gae", "tempo")
def test_baselines(case):
    inputs, expected = case["inputs"], case["expected"]
    credit = estimate(batch(**inputs), Stage.build(case["method"], **case["params"]))
    wanted, sizes = padded(expected["advantages"]), Counter(inputs["groups"])
    lone = torch.tensor([sizes[group] == 1 for group in inputs["groups"]], device=wanted.device)
    if case["name"] == "baseline_group_of_one":
        # verl whitens the lone response's raw reward along with the rest, which shifts and scales them all.
        pair = torch.stack([credit.advantages[~lone, 0], wanted[~lone, 0]])
        assert torch.corrcoef(pair)[0, 1] > 1 - 1e-6
        assert not credit.advantages[lone].any()
        return
    if "group_of_one" in case["name"]:
        assert wanted[lone].any(), "verl gives a lone response its reward"
        wanted[lone] = 0
    close(credit.advantages, wanted, atol=case["atol"])
    if "returns" in expected:
        close(credit.value_targets, expected["returns"], atol=case["atol"])
    if "td" in expected:
        close(credit.details["td"], expected["td"], atol=case["atol"])


@reference_cases("gae_observation_mask")
def test_gae_steps_over_observations(case):
    inputs, expected = case["inputs"], case["expected"]
    rollouts = batch([[1] * len(row) for row in inputs["values"]], [0.0] * 3, [0] * 3, **inputs)
    credit = estimate(rollouts, GAE(**case["params"], whiten=False))
    close(credit.advantages, expected["advantages"])
    close(credit.value_targets, expected["returns"])
    close(estimate(rollouts, GAE(**case["params"])).advantages, expected["whitened_advantages"])


@reference_cases("ktae")
def test_ktae(case):
    params, expected = dict(case["params"]), case["expected"]
    credit = estimate(batch(**case["inputs"]), GRPO(eps=params.pop("eps")) | KTAE(**params, threshold=0))
    close(credit.advantages, expected["advantages_exact_fisher"], atol=case["atol"])
    unaffected = padded(expected["rounding_sensitive"]) == 0
    close(credit.advantages[unaffected], padded(expected["advantages"])[unaffected], atol=case["atol"])


@reference_cases("entropy_forks")
def test_entropy_forks(case):
    params, expected = dict(case["params"]), case["expected"]
    credit = estimate(batch(**case["inputs"]), GRPO(eps=params.pop("eps")) | EntropyForks(**params))
    close(credit.advantages, expected["advantages"], atol=case["atol"])
    assert torch.equal(credit.loss_mask, padded(expected["mask"], torch.bool))
    assert credit.loss_mask.sum() == expected["kept"]
