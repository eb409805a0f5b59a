import pytest
import torch

from credit import estimate
from credit.estimators.utils.rng import _mix
from tests.helpers import batch, close, random_lists, seeds


@seeds
def test_shuffle_moves_advantages_and_their_mask_within_each_response(seed):
    rollouts = batch(**random_lists(seed, gaps=True))
    chain = "gae | entropy_forks(top_ratio=0.5)"
    before, after, other = (estimate(rollouts, chain + end) for end in ("", "| shuffle", "| shuffle(seed=1)"))
    close(after.advantages.sort().values, before.advantages.sort().values, atol=0)
    assert torch.equal(after.loss_mask, after.advantages != 0)
    assert not torch.equal(after.loss_mask, before.loss_mask)
    assert not torch.equal(after.advantages, other.advantages)
    close(after.value_targets, before.value_targets)
    close(estimate(rollouts, "grpo | shuffle").advantages, estimate(rollouts).advantages)


def test_shuffle_favours_no_order():
    count = 3000
    responses = [[row // 50, row % 50, 1] for row in range(count)]
    rollouts = batch(responses, [0] * count, range(count), values=[[-1.0, -2.0, -3.0]] * count)
    orders, counts = estimate(rollouts, "gae(whiten=False) | shuffle").advantages.unique(dim=0, return_counts=True)
    assert len(orders) == 6
    assert counts.tolist() == pytest.approx([count / 6] * 6, rel=0.15)
    assert _mix(torch.tensor(0)).item() % 2**64 == 0xE220A8397B1DCDAF  # SplitMix64's first output from the seed 0


@seeds
@pytest.mark.parametrize("chain", ["dr_grpo", "shap", "ktae(threshold=0) | entropy_forks"])
def test_match_norm_gives_grpos_size_in_the_same_direction(seed, chain):
    rollouts = batch(**random_lists(seed, binary=False, gaps=True))
    plain, matched, grpo = (estimate(rollouts, each) for each in (chain, f"{chain} | match_norm", "grpo"))
    close(*(each.advantages[each.loss_mask].square().mean() for each in (matched, grpo)))
    close(matched.advantages / matched.advantages.norm(), plain.advantages / plain.advantages.norm())
