import dataclasses

import pytest
import torch

import credit
from credit import Clip, CreditError, Tokens, estimate
from credit.estimators.objectives.paired import HAPO, EntropyBand, Lopti, SplitClip
from tests.estimators.helpers import (
    vector,
)
from tests.helpers import (
    DEVICE,
    batch,
    close,
    padded,
    reference_cases,
)


def tokens_of(objective, result, ratio):
    mask = result.rollouts.action_mask
    constants = {name: values[mask] for name, values in objective.constants(result).items()}
    entropy = result.rollouts.signals.get("entropy", ratio)[mask].clone().requires_grad_()
    logprobs = ratio[mask].log()
    return Tokens(
        logprobs, entropy, torch.zeros_like(logprobs), result.advantages[mask], mask.nonzero()[:, 0], constants
    )


@reference_cases("hapo")
def test_hapo_with_the_sign_restored(case):
    params = case["params"]
    expected = case["expected"]
    rollouts = batch(**case["inputs"])
    result = estimate(rollouts, "token_grpo")
    close(result.advantages, expected["base_advantages"], atol=case["atol"])
    names = {"clip_low": "eps_low", "clip_high": "eps_high", "beta": "hapo_beta"}
    objective = HAPO(**{names.get(key, key): value for key, value in params.items()})
    tokens = tokens_of(objective, result, rollouts.signals["ratio"])
    h = tokens.constants["h"]
    low, high = objective.bounds(tokens)
    scaled = objective.advantages(tokens)
    for name, values in {"h": h, "clip_low": low, "clip_high": high, "advantages": scaled}.items():
        close(values, padded(expected[f"{name}_signed"])[rollouts.action_mask], atol=case["atol"])
    close(h.abs(), padded(expected["h"])[rollouts.action_mask], atol=case["atol"])
    clipped = tokens.ratio.clamp(1 - low, 1 + high)
    close(objective.token_loss(tokens), torch.maximum(-scaled * tokens.ratio, -scaled * clipped))


@reference_cases("advantage_reweighting")
def test_advantage_reweighting_and_loptis_two_passes(case):
    params = case["params"]
    expected = case["expected"]
    rollouts = batch(**case["inputs"])
    result = estimate(rollouts, f"advantage_reweighting(alpha={params['alpha']})")
    objective = Lopti(eta=params["eta"])
    close(result.advantages, expected["advantages"], atol=case["atol"])
    for one_pass, name in zip(objective.passes(result), ("first", "second"), strict=True):
        losses = objective.token_loss(tokens_of(objective, one_pass, torch.ones_like(result.advantages)))
        close(-losses, padded(expected[f"lopti_{name}_pass"])[rollouts.action_mask], atol=case["atol"])
        assert torch.equal(one_pass.loss_mask, rollouts.action_mask)


def five_tokens():
    return estimate(batch([[1] * 5], [0], [0], entropy=[[1.0, 2, 3, 4, 5]]))


def test_the_entropy_band_pushes_only_the_tokens_outside_it():
    band = EntropyBand(band_coef=1)
    tokens = tokens_of(band, five_tokens(), torch.ones(1, 5, device=DEVICE))
    band.token_loss(tokens).sum().backward()
    assert tokens.entropy.grad.tolist() == [-1, 0, 0, 1, 1]


def test_worked_example_of_the_split_clip():
    result = five_tokens()
    result = dataclasses.replace(
        result, advantages=torch.ones_like(result.advantages), details={"clipped_apart": -result.loss_mask.float()}
    )
    tokens = tokens_of(SplitClip(), result, padded([[0.5, 1, 1.1, 1.5, 2]]))
    close(SplitClip().token_loss(tokens), vector([-1 + 0.8, -1, -1.1, -2.4 + 1.5, -2.4 + 2]))
    close(Clip().token_loss(tokens)[1:3], SplitClip().token_loss(tokens)[1:3])


def test_the_split_clip_needs_an_estimator_with_two_terms(settings, tmp_path):
    with pytest.raises(CreditError, match="Use copo"):
        credit.train(out=tmp_path, objective="split_clip", **settings)
