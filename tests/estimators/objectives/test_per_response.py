import pytest

from credit import CreditError, Objective, estimate
from tests.estimators.objectives.helpers import loss_and_gradient, off_policy
from tests.helpers import batch, close, padded, reference_cases


@reference_cases("pacs")
def test_pacs_matches_the_reference(case):
    rollouts = batch(**case["inputs"], current_entropy=case["inputs"]["logprobs"])
    credit = estimate(rollouts, "reinforce")
    loss, gradient = loss_and_gradient(Objective.build("pacs", **case["params"]), credit)
    assert loss == pytest.approx(case["expected"]["loss"], abs=1e-5)
    close(-gradient, case["expected"]["negative_loss_gradient"])


@reference_cases("loss_p3o")
def test_p3o_matches_the_reference(case):
    inputs = case["inputs"]
    responses = [[2] * len(row) for row in inputs["logprobs"]]
    rollouts = batch(responses, inputs["rewards"], inputs["groups"], ref_logprobs=inputs["ref_logprobs"])
    rollouts = rollouts.with_signals(logprobs=inputs["old_logprobs"], current_logprobs=inputs["logprobs"])
    rollouts = rollouts.with_signals(current_entropy=padded(inputs["logprobs"]))
    loss, gradient = loss_and_gradient(Objective.build("p3o", **case["params"]), estimate(rollouts, "dr_grpo"))
    assert loss == pytest.approx(case["expected"]["loss"], abs=1e-5)
    close(gradient, case["expected"]["grad_logprobs"])


@pytest.mark.parametrize("name", ["pacs", "p3o"])
def test_credit_that_differs_between_tokens_is_refused(name):
    with pytest.raises(CreditError, match="would erase the credit of its tokens"):
        loss_and_gradient(Objective.build(name), off_policy(0))
