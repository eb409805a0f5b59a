"""The papers' objectives against outside code, and against the simpler ones that they reduce to."""

import dataclasses
import math

import pytest
import torch

from credit import Clip, Credit, CreditError, Objective, Tokens, estimate
from credit.core.recipes import recipes
from credit.estimators import DCPO, Overlong
from credit.estimators.objectives.token_selective import Certainty, Proxy
from tests.helpers import DEVICE, batch, close, padded, random_lists, reference_cases, seeds

OBJECTIVE_OF = {"gspo": "gspo_token", "gspo_sequence": "gspo_token", "tis": "clip", "icepop": "clip(mismatch=band)"}
RENAMED = {
    "quantile": "entropy_quantile",
    "kl_coef_low_entropy": "kl_coef",
    "level": "mismatch",
    "cap": "mismatch_cap",
    "high": "mismatch_cap",
    "low": "mismatch_floor",
    "normalize": "mismatch_normalize",
}


def as_credit(inputs, **more):
    values = {name: padded(rows, torch.float64) for name, rows in inputs.items() if name != "old_logits"}
    ids = [list(range(row, row + len(each))) for row, each in enumerate(inputs["logprobs"])]
    signals = values | {"logprobs": values["old_logprobs"], "current_logprobs": values["logprobs"]}
    signals |= {"current_entropy": values.get("entropy", values["logprobs"].abs()), **more}
    rollouts = batch(ids, [0] * len(ids), range(len(ids)), action_mask=inputs.get("action_mask"))
    rollouts = rollouts.with_signals(**signals)
    return Credit(rollouts, rollouts.rewards, rollouts.rewards, None, values["advantages"], rollouts.action_mask)


def loss_and_gradient(objective, credit):
    mask, signals = credit.loss_mask, credit.rollouts.signals
    logprobs = signals["current_logprobs"].clone().requires_grad_()
    constants = {name: values[mask] for name, values in objective.constants(credit).items()}
    flat = (each[mask] for each in (logprobs, signals["current_entropy"], signals["logprobs"], credit.advantages))
    losses = objective.token_loss(Tokens(*flat, mask.nonzero()[:, 0], constants))
    loss = (objective.weights(mask, torch.float64)[mask] * losses).sum()
    return loss.item(), torch.autograd.grad(loss, logprobs)[0]


def off_policy(seed, drift=0.5):
    lists, generator = random_lists(seed, gaps=True), torch.Generator().manual_seed(seed)
    inputs = {name: lists[name] for name in ("logprobs", "ref_logprobs", "entropy", "action_mask")}
    old = [
        (torch.tensor(row) + drift * torch.randn(len(row), generator=generator)).tolist() for row in inputs["logprobs"]
    ]
    old = old if drift else inputs["logprobs"]
    certainty = padded(lists["waad"], torch.float64)
    more = {"certainty": certainty, "proxy_logprobs": -certainty, "sampler_logprobs": padded(old, torch.float64)}
    return as_credit(inputs | {"old_logprobs": old, "advantages": lists["values"]}, **more)


@reference_cases(
    *(
        f"loss_{name}"
        for name in "archer aspo ce_gppo cispo clip_cov dcpo gspo gspo_sequence icepop kl_cov lp_reg sapo tis".split()  # noqa: SIM905
    )
)
def test_the_loss_and_its_gradient(case):
    name, expected = case["method"].removeprefix("loss_"), case["expected"]
    renamed = RENAMED | {"kl_coef": {"kl_cov": "cov_coef", "lp_reg": "proxy_coef"}.get(name)}
    objective = Objective.build(
        OBJECTIVE_OF.get(name, name), **{renamed.get(k, k): v for k, v in case["params"].items()}
    )
    credit = as_credit(case["inputs"])
    if name == "lp_reg":
        signal, given = objective.needs[-1], credit.rollouts.signals["proxy_logprobs"]
        rollouts = batch(case["inputs"]["token_ids"], [0] * len(given), [0] * len(given))
        logits = case["inputs"]["old_logits"]
        proxy = Proxy(objective.min_p)(None, rollouts.with_signals(logits=logits, hidden=logits), 1)["proxy_logprobs"]
        close(proxy.exp() * rollouts.action_mask, given.exp() * rollouts.action_mask)
        credit = dataclasses.replace(credit, rollouts=credit.rollouts.with_signals(**{signal.name: given}))
    loss, gradient = loss_and_gradient(objective, credit)
    assert loss == pytest.approx(expected["loss"], abs=1e-6)
    wanted = padded(expected["grad_logprobs"], torch.float64)
    if name == "gspo_sequence" and "token_advantages" in case["name"]:
        # The plain form gives a response's tokens the mean of what each has here.
        mask = credit.loss_mask
        assert (gradient - wanted).abs().max() > 1e-3
        gradient = (gradient.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)).where(mask, 0)
    close(gradient, wanted, atol=1e-6, rtol=0)
    if "is_high_entropy" in expected:
        assert torch.equal(objective.uncertain(credit), padded(expected["is_high_entropy"]).bool() & credit.loss_mask)


@pytest.mark.parametrize(
    ("objective", "simpler"),
    [
        ("ce_gppo(beta1=0, beta2=0)", "clip(dual_clip=10)"),
        ("archer(eps_high_entropy=0.2)", "clip(dual_clip=10)"),
        ("archer(entropy_quantile=1, kl_coef=0.3)", "clip(dual_clip=10, kl_coef=0.3)"),
        ("cispo(eps_high=1e9)", "clip(eps_low=1, eps_high=1e9)"),
        ("sapo(tau_pos=1e-6, tau_neg=1e-6, aggregation=token_mean)", "clip(eps_low=1, eps_high=1e9)"),
        ("kl_cov(cov_coef=0)", "clip(eps_low=1, eps_high=1e9)"),
        ("clip_cov(cov_low=1e9)", "clip"),
        ("lp_reg(fraction_negative=0)", "clip(eps_low=1, eps_high=9)"),
        ("prioritized_kl(kl_priority=0)", "clip(kl_coef=5, kl_estimator=k2)"),
        *((f"clip(mismatch={kind})", "clip") for kind in ("token", "sequence", "band")),
    ],
)
@seeds
def test_reductions(objective, simpler, seed):
    close(*(loss_and_gradient(Objective.build(each), off_policy(seed))[1] for each in (objective, simpler)), atol=1e-8)


@pytest.mark.parametrize("name", [name for name, cls in Objective.registry.classes().items() if cls.same_on_policy])
def test_on_policy_they_coincide_and_off_it_they_do_not(name):
    def gap(credit):
        own, plain = (loss_and_gradient(each, credit)[1] for each in (objective, Clip(objective.aggregation)))
        return (own - plain).abs().max()

    objective = Objective.build(name)
    assert gap(off_policy(0, drift=0)) < 1e-12
    assert gap(off_policy(0)) > 1e-3


def test_clip_cov_drops_its_quota_whatever_the_order_of_the_rows():
    objective, credit = Objective.build("clip_cov(fraction=0.05, cov_low=0)"), off_policy(1)
    chosen, order = objective.constants(credit)["chosen"], torch.arange(14, -1, -1)
    assert chosen.sum() == int(0.05 * credit.loss_mask.sum()) > 1
    assert torch.equal(
        objective.constants(dataclasses.replace(credit, token_rewards=chosen)[order])["chosen"], chosen[order]
    )


@pytest.mark.parametrize(
    "name", sorted({each.settings.get("objective", "clip") for each in recipes().values()} - {"split_clip"})
)
def test_a_wild_ratio_gives_a_finite_loss(name):
    credit = off_policy(0, drift=200)
    loss, gradient = loss_and_gradient(Objective.build(name), credit)
    assert math.isfinite(loss)
    assert gradient.isfinite().all()


@reference_cases("prioritized_kl")
def test_the_references_certainty(case):
    params, logits = case["params"], case["inputs"]["reference_logits"]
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


@reference_cases("dapo_overlong")
def test_overlong(case):
    lengths = case["inputs"]["lengths"]
    rollouts = batch([[1] * length for length in lengths], [0] * len(lengths), [0] * len(lengths))
    close(estimate(rollouts, Overlong(**case["params"])).outcomes[None], [case["expected"]["penalties"]], atol=1e-6)
    with pytest.raises(CreditError, match="Set overlong"):
        estimate(rollouts, "overlong")


@reference_cases("dcpo_advantage")
def test_dcpo_remembers_a_prompt_across_batches_and_checkpoints(case):
    state = DCPO().state_dict()
    for rewards, wanted in zip(
        case["inputs"]["rewards_by_visit"], case["expected"]["advantages_by_visit"], strict=True
    ):
        stage, count = DCPO(), len(rewards)
        stage.load_state_dict(state)
        others = torch.rand(count).tolist()
        rollouts = batch([[1]] * 2 * count, rewards + others, [0] * count + [1] * count, [[5]] * count + [[6]] * count)
        credit = estimate(rollouts, stage)
        close(credit.advantages[:count, 0], torch.tensor(wanted, device=DEVICE))
        stage.update(credit)
        state = stage.state_dict()


def test_dcpo_gives_nothing_to_a_prompt_that_always_earns_the_same():
    stage, rollouts = DCPO(), batch([[1]] * 7, [0.7] * 7, [0] * 7)
    for _ in range(12):
        credit = estimate(rollouts, stage)
        assert not credit.advantages.any()
        stage.update(credit)
