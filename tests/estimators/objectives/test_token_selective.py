import dataclasses

import pytest
import torch

from credit import Objective
from tests.estimators.objectives.helpers import (
    as_credit,
    build_objective,
    check_loss_case,
    check_same_gradient,
    off_policy,
)
from tests.helpers import (
    padded,
    reference_cases,
    seeds,
)


@reference_cases("loss_archer", "loss_aspo", "loss_clip_cov", "loss_kl_cov")
def test_the_loss_and_its_gradient_match_the_reference(case):
    check_loss_case(case)
    if "is_high_entropy" in case["expected"]:
        credit = as_credit(case["inputs"])
        wanted = padded(case["expected"]["is_high_entropy"]).bool() & credit.loss_mask
        assert torch.equal(build_objective(case).is_high_entropy(credit), wanted)


@pytest.mark.parametrize(
    ("objective", "simpler"),
    [
        ("archer(eps_high_entropy=0.2)", "clip(dual_clip=10)"),
        ("archer(entropy_quantile=1, kl_coef=0.3)", "clip(dual_clip=10, kl_coef=0.3)"),
        ("kl_cov(cov_coef=0)", "clip(eps_low=1, eps_high=1e9)"),
        ("clip_cov(cov_low=1e9)", "clip"),
    ],
)
@seeds
def test_reductions(objective, simpler, seed):
    check_same_gradient(objective, simpler, seed)


def test_clip_cov_drops_its_quota_whatever_the_order_of_the_rows():
    objective = Objective.build("clip_cov(fraction=0.05, cov_low=0)")
    credit = off_policy(1)
    chosen = objective.constants(credit)["chosen"]
    order = torch.arange(14, -1, -1)
    assert chosen.sum() == int(0.05 * credit.loss_mask.sum()) > 1
    assert torch.equal(
        objective.constants(dataclasses.replace(credit, token_rewards=chosen)[order])["chosen"], chosen[order]
    )
