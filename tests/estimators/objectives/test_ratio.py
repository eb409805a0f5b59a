import pytest
import torch

from tests.estimators.objectives.helpers import (
    as_credit,
    build_objective,
    check_loss_case,
    check_same_gradient,
    loss_and_gradient,
)
from tests.helpers import close, padded, reference_cases, seeds


@reference_cases(
    "loss_ce_gppo", "loss_cispo", "loss_dcpo", "loss_dppo", "loss_fipo", "loss_gmpo", "loss_gspo", "loss_sapo"
)
def test_the_loss_and_its_gradient_match_the_reference(case):
    check_loss_case(case)


@reference_cases("loss_gspo_sequence")
def test_gspo_token_is_plain_gspo_but_keeps_each_tokens_advantage(case):
    credit = as_credit(case["inputs"])
    loss, gradient = loss_and_gradient(build_objective(case), credit)
    assert loss == pytest.approx(case["expected"]["loss"], abs=1e-6)
    wanted = padded(case["expected"]["grad_logprobs"], torch.float64)
    if "token_advantages" in case["name"]:
        # The plain form gives a response's tokens the mean of what each has here.
        mask = credit.loss_mask
        assert (gradient - wanted).abs().max() > 1e-3
        gradient = (gradient.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)).where(mask, 0)
    close(gradient, wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("objective", "simpler"),
    [
        ("ce_gppo(beta1=0, beta2=0)", "clip(dual_clip=10)"),
        ("cispo(eps_high=1e9)", "clip(eps_low=1, eps_high=1e9)"),
        ("sapo(tau_pos=1e-6, tau_neg=1e-6, aggregation=token_mean)", "clip(eps_low=1, eps_high=1e9)"),
    ],
)
@seeds
def test_reductions(objective, simpler, seed):
    check_same_gradient(objective, simpler, seed)


@seeds
def test_dhpo_lies_between_the_clip_and_gspo(seed):
    check_same_gradient("dhpo(token_share=1)", "clip(eps_high=0.28, aggregation=sequence_mean)", seed)
    check_same_gradient("dhpo(token_share=0)", "gspo_token(eps_low=0.2, eps_high=0.28)", seed)
