"""Losses and gradients of an objective, on reference cases and on random batches."""

import pytest
import torch

from credit import Credit, Objective, Tokens
from tests.helpers import batch, close, padded, random_lists

# From the names in tests/reference to ours.
OBJECTIVE_OF = {
    "gmpo": "gmpo_token",
    "gspo": "gspo_token",
    "gspo_sequence": "gspo_token",
    "tis": "clip",
    "icepop": "clip(mismatch=band)",
}
RENAMED = {
    "quantile": "entropy_quantile",
    "kl_coef_low_entropy": "kl_coef",
    "level": "mismatch",
    "cap": "mismatch_cap",
    "high": "mismatch_cap",
    "low": "mismatch_floor",
    "normalize": "mismatch_normalize",
}
KL_COEF_OF = {"kl_cov": "cov_coef", "lp_reg": "proxy_coef"}


def as_credit(inputs, **more):
    values = {name: padded(rows, torch.float64) for name, rows in inputs.items() if name != "old_logits"}
    ids = [list(range(row, row + len(logprobs))) for row, logprobs in enumerate(inputs["logprobs"])]
    signals = values | {"logprobs": values["old_logprobs"], "current_logprobs": values["logprobs"]}
    signals |= {"current_entropy": values.get("entropy", values["logprobs"].abs()), **more}
    rollouts = batch(ids, [0] * len(ids), range(len(ids)), action_mask=inputs.get("action_mask"))
    rollouts = rollouts.with_signals(**signals)
    return Credit(
        rollouts,
        rollouts.rewards,
        rollouts.rewards,
        values["advantages"] * 0,
        values["advantages"],
        rollouts.action_mask,
    )


def loss_and_gradient(objective, credit):
    mask = credit.loss_mask
    signals = credit.rollouts.signals
    logprobs = signals["current_logprobs"].clone().requires_grad_()
    constants = {name: values[mask] for name, values in objective.constants(credit).items()}
    tokens = Tokens(
        logprobs=logprobs[mask],
        entropy=signals["current_entropy"][mask],
        old_logprobs=signals["logprobs"][mask],
        advantages=credit.advantages[mask],
        rows=mask.nonzero()[:, 0],
        constants=constants,
    )
    losses = objective.token_loss(tokens)
    loss = (objective.weights(mask, torch.float64)[mask] * losses).sum()
    return loss.item(), torch.autograd.grad(loss, logprobs)[0]


def off_policy(seed, drift=0.5):
    lists = random_lists(seed, gaps=True)
    generator = torch.Generator().manual_seed(seed)
    inputs = {name: lists[name] for name in ("logprobs", "ref_logprobs", "entropy", "action_mask")}
    old = [
        (torch.tensor(row) + drift * torch.randn(len(row), generator=generator)).tolist() for row in inputs["logprobs"]
    ]
    old = old if drift else inputs["logprobs"]
    certainty = padded(lists["waad"], torch.float64)
    more = {"certainty": certainty, "proxy_logprobs": -certainty, "sampler_logprobs": padded(old, torch.float64)}
    return as_credit(inputs | {"old_logprobs": old, "advantages": lists["values"]}, **more)


def build_objective(case):
    name = case["method"].removeprefix("loss_")
    renamed = RENAMED | {"kl_coef": KL_COEF_OF.get(name, "kl_coef")}
    settings = {renamed.get(key, key): value for key, value in case["params"].items()}
    return Objective.build(OBJECTIVE_OF.get(name, name), **settings)


def check_loss_case(case, credit=None):
    """The loss and its gradient against a case of tests/reference, by default on the case's inputs as they are."""
    expected = case["expected"]
    if credit is None:
        credit = as_credit(case["inputs"])
    loss, gradient = loss_and_gradient(build_objective(case), credit)
    assert loss == pytest.approx(expected["loss"], abs=1e-6)
    close(gradient, expected["grad_logprobs"], atol=1e-6, rtol=0)


def check_same_gradient(objective, simpler, seed):
    _, gradient = loss_and_gradient(Objective.build(objective), off_policy(seed))
    _, simpler_gradient = loss_and_gradient(Objective.build(simpler), off_policy(seed))
    close(gradient, simpler_gradient, atol=1e-8)
