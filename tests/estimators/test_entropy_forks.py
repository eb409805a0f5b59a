import dataclasses

import pytest
import torch

from credit import estimate
from credit.estimators import GRPO, EntropyForks
from tests.estimators.helpers import check_reduction
from tests.helpers import DEVICE, batch, close, padded, random_lists, reference_cases, seeds

rules = pytest.mark.parametrize("rule", ["topk", "quantile"])


def kept(rollouts, **settings):
    return estimate(rollouts, EntropyForks(**settings)).loss_mask


@rules
@seeds
def test_masks_are_nested_ordered_and_end_in_grpo(rule, seed):
    rollouts = batch(**random_lists(seed, gaps=True))
    entropy = rollouts.signals["entropy"]
    smaller = torch.zeros_like(rollouts.action_mask)
    for ratio in (0, 0.1, 0.2, 0.5):
        mask = kept(rollouts, top_ratio=ratio, rule=rule)
        assert entropy[mask].min() >= entropy[rollouts.action_mask & ~mask].max()
        assert not (smaller & ~mask).any()
        smaller = mask
    close(estimate(rollouts, EntropyForks(1, rule)).advantages, estimate(rollouts, "grpo").advantages)


@rules
@seeds
def test_the_mask_ignores_rewards_and_increasing_transforms(rule, seed):
    rollouts = batch(**random_lists(seed, shortest=10))
    other = rollouts.with_rewards((1 - rollouts.rewards).tolist())
    assert torch.equal(
        kept(other.with_signals(entropy=rollouts.signals["entropy"].exp()), rule=rule), kept(rollouts, rule=rule)
    )


@seeds
def test_the_quantile_rule_is_torchs(seed):
    rollouts = batch(**random_lists(seed))
    entropy = rollouts.signals["entropy"].double()
    mask = rollouts.action_mask
    assert torch.equal(
        kept(rollouts, top_ratio=0.37, rule="quantile"), mask & (entropy >= entropy[mask].quantile(0.63))
    )


def test_the_population_is_the_batchs_real_tokens_and_ties_go_to_the_earliest():
    rollouts = batch([[9] * 5, [3] * 50], [1, 0], [0, 0], entropy=[[1.0] * 5, [1.0] * 50])
    spoilt = rollouts.with_signals(entropy=rollouts.signals["entropy"].where(rollouts.action_mask, 99))
    assert kept(spoilt).nonzero().tolist() == [[0, t] for t in range(5)] + [[1, t] for t in range(6)]
    assert kept(spoilt, rule="quantile").sum() == 55


@pytest.mark.integration
def test_more_tokens_than_torch_quantile_takes():
    width = 2**23 + 1
    rollouts = dataclasses.replace(
        batch([[0], [1]], [1, 0], [0, 0]),
        response_ids=torch.zeros(1, 1, dtype=torch.long, device=DEVICE).expand(2, width),
        response_lengths=torch.tensor([width] * 2, device=DEVICE),
        action_mask=torch.ones(2, width, dtype=torch.bool, device=DEVICE),
        signals={"entropy": torch.arange(2 * width, dtype=torch.float64, device=DEVICE).view(2, width)},
    )
    assert kept(rollouts, top_ratio=0.5, rule="quantile").sum(-1).tolist() == [0, width]


@seeds
def test_inverted_it_keeps_exactly_the_other_tokens(seed):
    rollouts = batch(**random_lists(seed, gaps=True))
    top, rest = (estimate(rollouts, EntropyForks(invert=invert)).loss_mask for invert in (False, True))
    assert torch.equal(top ^ rest, rollouts.action_mask)


@reference_cases("entropy_forks")
def test_matches_the_reference(case):
    params = dict(case["params"])
    expected = case["expected"]
    credit = estimate(batch(**case["inputs"]), GRPO(eps=params.pop("eps")) | EntropyForks(**params))
    close(credit.advantages, expected["advantages"], atol=case["atol"])
    assert torch.equal(credit.loss_mask, padded(expected["mask"], torch.bool))
    assert credit.loss_mask.sum() == expected["kept"]


@seeds
def test_keeping_all_of_each_response_is_grpo(seed):
    check_reduction("entropy_forks(rule=per_response, top_ratio=1)", "grpo", seed)
