"""Every objective in the trainer: its gradient on each path, and DAPO's redrawing."""

import dataclasses
from dataclasses import dataclass

import pytest

import credit
from credit import CreditError, Objective, Policy, Tokens
from credit.core.signals import compute_signals
from tests.helpers import own_forward, tiny_model
from tests.training.test_learner import UPDATE_SPEEDUPS, assert_plain_gradient, credit_for


@dataclass(frozen=True)
class Damped(credit.Weighted):
    """A user's own, which chooses tokens over the whole step."""

    reads_current = True

    def constants(self, credit):
        now = credit.rollouts.signals["current_logprobs"]
        return {**super().constants(credit), "likely": now > now[credit.loss_mask].mean()}

    def weight(self, tokens):
        return tokens.ratio.sqrt() * tokens.constants["likely"]


OBJECTIVES = [
    *("cispo(eps_high=0.2)", "sapo", "ce_gppo", "dcpo(eps_low=0.01, eps_high=0.01)", "aspo(dual_clip=1.3)"),
    *("gspo_token(eps_low=0.05, eps_high=0.05)", "archer(kl_coef=0.3, kl_coef_high_entropy=0.1)"),
    *(
        "archer(aggregation=sequence_mean, kl_coef=0.3)",
        "lp_reg(fraction_negative=0.9, fraction_positive=0.5, min_p=0.1)",
    ),
    *("kl_cov(fraction=0.3)", "clip_cov(fraction=0.1, cov_low=0)", "prioritized_kl(kl_priority=1)"),
    *(
        "sapo(mismatch=token, mismatch_normalize=True)",
        "clip(mismatch=sequence)",
        "clip(mismatch=band, mismatch_cap=1.2)",
    ),
    *("gmpo_token(eps=0.1)", "dppo(delta=0.01)", "fipo(dual_clip=1.2, high_only=False)"),
    *("dhpo(token_share=none, eps_low=0.05, response_eps_high=0.02)", "likelihood(kl_coef=0.1)"),
    *("hapo", "entropy_band", Damped(kl_coef=0.1)),
]
PATHS = [{}, {"micro_batch_tokens": 1}, *({"disabled": [speedup]} for speedup in UPDATE_SPEEDUPS)]


def in_one_piece(model, result, objective):
    """From the model's own forward pass, with no token left out."""
    rollouts, mask = result.rollouts, result.rollouts.action_mask
    logprobs, entropy = own_forward(model, rollouts, 0.8)
    current = rollouts.with_signals(current_logprobs=logprobs.float(), current_entropy=entropy.float())
    constants = objective.constants(dataclasses.replace(result, rollouts=current))
    assert constants.get("chosen", mask).any()
    flat = (each[mask] for each in (logprobs, entropy, rollouts.signals["logprobs"], result.advantages))
    tokens = Tokens(*flat, mask.nonzero()[:, 0], {name: values[mask] for name, values in constants.items()})
    return (objective.token_loss(tokens) * objective.weights(result.loss_mask)[mask]).sum()


@pytest.mark.integration
@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_no_path_or_split_changes_the_gradient(objective):
    model, objective = tiny_model("llama"), Objective.build(objective)
    result = credit_for(model, "tempo | random_mask(keep=0.8)")
    rollouts = result.rollouts.with_signals(sampler_logprobs=result.rollouts.signals["ref_logprobs"])
    rollouts = compute_signals(rollouts, objective.needs, dict.fromkeys(("policy", "reference"), Policy(model)))
    for path in PATHS:
        assert_plain_gradient(
            model, dataclasses.replace(result, rollouts=rollouts), objective, plain=in_one_piece, **path
        )


def test_only_ratios_of_whole_responses_leave_the_three_matmul_path():
    built_in = {name: cls for name, cls in Objective.registry.classes().items() if cls.__module__.startswith("credit.")}
    assert [name for name, cls in built_in.items() if not cls.local] == ["gspo_token", "dhpo", "gmpo_token"]


def test_one_update_per_batch_gets_a_warning_and_plain_gspo_a_refusal(settings, tmp_path, caplog):
    credit.train(out=tmp_path / "run", **settings | {"objective": "cispo", "steps": 1})
    assert "cispo weighs tokens as clip does" in caplog.text
    with pytest.raises(CreditError, match="gspo_token"):
        credit.train(out=tmp_path / "plain", objective="gspo", **settings)
    with pytest.raises(CreditError, match="gmpo_token"):
        credit.train(out=tmp_path / "plain", objective="gmpo", **settings)
    with pytest.raises(CreditError, match="Unknown setting 'eps_low'"):
        credit.train(out=tmp_path / "plain", objective="sapo", eps_low=0.1, **settings)
