import dataclasses

import pytest

from credit.estimators.objectives.targeted_kl import Certainty, ProxyLogprobs
from tests.estimators.objectives.helpers import (
    as_credit,
    build_objective,
    check_loss_case,
    check_same_gradient,
)
from tests.helpers import (
    batch,
    close,
    reference_cases,
    seeds,
)


@reference_cases("loss_lp_reg")
def test_lp_regs_proxy_loss_and_gradient_match_the_reference(case):
    objective = build_objective(case)
    credit = as_credit(case["inputs"])
    given = credit.rollouts.signals["proxy_logprobs"]
    logits = case["inputs"]["old_logits"]
    rollouts = batch(case["inputs"]["token_ids"], [0] * len(given), [0] * len(given))
    rollouts = rollouts.with_signals(logits=logits, hidden=logits)
    proxy = ProxyLogprobs(objective.min_p)(None, rollouts, 1)["proxy_logprobs"]
    close(proxy.exp() * rollouts.action_mask, given.exp() * rollouts.action_mask)

    with_proxy = credit.rollouts.with_signals(**{objective.signal.name: given})
    check_loss_case(case, dataclasses.replace(credit, rollouts=with_proxy))


@reference_cases("prioritized_kl")
def test_the_references_certainty(case):
    params = case["params"]
    logits = case["inputs"]["reference_logits"]
    rollouts = batch(
        [[0] * len(row) for row in logits], [0] * len(logits), [0] * len(logits), logits=logits, hidden=logits
    )
    reader = Certainty(
        {"negentropy_max_prob": "log_max", "max_prob": "max"}[params["certainty"]], params["temperature"]
    )
    certainty = reader(None, rollouts, 1)["certainty"]
    close(certainty, case["expected"]["certainty"], atol=case["atol"])
    close(certainty ** params["beta"], case["expected"]["kl_weights"], atol=case["atol"])


def test_certainty_by_entropy_runs_from_a_uniform_choice_to_none():
    logits = [[[0.0, 0, 0, 0], [0, 0, -1e4, -1e4], [0, -1e4, -1e4, -1e4]]]
    rollouts = batch([[0, 0, 0]], [0], [0], logits=logits, hidden=logits)
    close(Certainty("entropy")(None, rollouts, 1)["certainty"], [[0, 0.5, 1]])


@pytest.mark.parametrize(
    ("objective", "simpler"),
    [
        ("lp_reg(fraction_negative=0)", "clip(eps_low=1, eps_high=9)"),
        ("prioritized_kl(kl_priority=0)", "clip(kl_coef=5, kl_estimator=k2)"),
    ],
)
@seeds
def test_reductions(objective, simpler, seed):
    check_same_gradient(objective, simpler, seed)
