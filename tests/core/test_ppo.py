import pytest
import torch

from credit import Clip, Objective, Tokens
from credit.core.objective import value_loss
from credit.core.ppo import kl_estimate
from tests.helpers import close, padded, reference_cases


def tensors(case):
    inputs = {name: padded(rows, torch.float64) for name, rows in case["inputs"].items()}
    first = next(iter(case["inputs"].values()))
    return inputs, padded(case["inputs"].get("action_mask", [[1] * len(row) for row in first]), torch.bool)


def assert_matches(case, objective, losses, mask, variable):
    loss = (objective.weights(mask, torch.float64)[mask] * losses).sum()
    assert loss.item() == pytest.approx(case["expected"]["loss"], abs=1e-6)
    expected = next(rows for name, rows in case["expected"].items() if name.startswith("grad_"))
    close(torch.autograd.grad(loss, variable)[0], expected, atol=1e-6, rtol=0)


@reference_cases("loss_ppo_clip", "loss_aggregation")
def test_clip(case):
    inputs, mask = tensors(case)
    logprobs, objective = inputs["logprobs"].requires_grad_(), Clip(**case["params"])
    tokens = Tokens(logprobs[mask], None, inputs["old_logprobs"][mask], inputs["advantages"][mask], None, {})
    assert_matches(case, objective, objective.token_loss(tokens), mask, logprobs)


@reference_cases("loss_kl")
def test_kl(case):
    inputs, mask = tensors(case)
    logprobs, params = inputs["logprobs"].requires_grad_(), case["params"]
    kl = kl_estimate(logprobs - inputs["ref_logprobs"], params["estimator"], params.get("clamp"))
    close(kl, case["expected"]["kl"], atol=1e-6)
    objective = Clip(kl_coef=1, kl_estimator=params["estimator"], kl_clamp=params.get("clamp"))
    flat = logprobs[mask]
    tokens = Tokens(
        flat, None, flat.detach(), torch.zeros_like(flat), None, {"ref_logprobs": inputs["ref_logprobs"][mask]}
    )
    assert_matches(case, objective, objective.token_loss(tokens), mask, logprobs)


@reference_cases("loss_value")
def test_value_loss(case):
    inputs, mask = tensors(case)
    values, params = inputs["values"].requires_grad_(), case["params"]
    losses = value_loss(values, inputs["old_values"], inputs["returns"], params["value_clip"])
    assert_matches(case, Objective(params["aggregation"]), losses[mask], mask, values)


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant", "sequence_sum"])
def test_an_empty_mask_weighs_nothing(aggregation):
    assert not Clip(aggregation, max_length=4).weights(torch.zeros(2, 3, dtype=torch.bool)).any()


def test_the_entropy_bonus_and_the_share_of_clipped_tokens():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    tokens = Tokens(ratios.log(), torch.full((4,), 2.0), torch.zeros(4), advantages, None, {})
    assert Clip(entropy_coef=0.5).token_loss(tokens).tolist() == pytest.approx([-2.2, 0.5, -1.5, -0.2])
    assert Clip().metrics(tokens)["clipped"].tolist() == [True, False, False, True]
