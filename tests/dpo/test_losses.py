import math

import pytest
import torch

import credit
from credit import CreditError, Policy, Rollouts
from credit.dpo.full_kl import FullKL
from credit.dpo.losses import PairLoss, Pairs, with_constants
from credit.dpo.pairs import encode_pairs
from credit.models.implicit import ImplicitRewardModel
from credit.models.network import Network
from tests.dpo.test_train import PAIRS
from tests.helpers import batch, close, padded, random_lists, reference_cases, saved_weights, tiny_model

TREG = "treg(better='{prompt} g', worse='{prompt} b')"


def from_logits(logits, theirs, ids):
    own, reference = logits.log_softmax(-1), theirs.log_softmax(-1)
    picked = [each.gather(-1, ids[..., None])[..., 0] for each in (own, reference)]
    return {"logprobs": picked[0], "ref_logprobs": picked[1], "kl": (reference.exp() * (reference - own)).sum(-1)}


@reference_cases("dpo", "tdpo", "tgdpo", "sparsepo")
def test_the_loss_and_its_gradient_match_the_reference(case):
    inputs, params, expected = dict(case["inputs"]), dict(case["params"]), case["expected"]
    order = [row for pair in inputs.pop("pairs") for row in pair]
    rollouts = batch(inputs.pop("responses"), [0] * len(order), [0] * len(order), **inputs)
    values = {name.replace("dpo_", "guide_"): each.double().requires_grad_() for name, each in rollouts.signals.items()}
    variable = values.get("logits", values.get("logprobs"))
    if "logits" in values:
        values |= from_logits(values["logits"], values["ref_logits"], rollouts.response_ids)
    pairs = Pairs({name: each[order] for name, each in values.items()}, rollouts.action_mask[order], params.pop("beta"))
    smoothing = params.pop("label_smoothing", 0)
    losses = PairLoss.build(case["method"], **params).losses(pairs, smoothing)
    close(losses[None], [expected["pair_losses"]], atol=1e-6)
    for name in {"grad_logits", "grad_logprobs"} & expected.keys():
        wanted = rollouts.with_signals(wanted=expected[name]).signals["wanted"]
        close(torch.autograd.grad(losses.mean(), variable)[0], wanted, atol=1e-6)


def made_up(**changes):
    generator, mask = torch.Generator().manual_seed(0), padded([[1] * 5, [1] * 3, [1] * 2, [1] * 4]).bool()
    names = ("logprobs", "ref_logprobs", "guide_logprobs", "better_logprobs", "worse_logprobs", "kl")
    values = {name: -2 * torch.rand(mask.shape, generator=generator).to(mask.device) for name in names}
    values |= {"kl": -values["kl"], "reward_mask": mask.float(), "kl_mask": mask.float()}
    return Pairs(values | {name: change(values) for name, change in changes.items()}, mask, 0.7)


@pytest.mark.parametrize(
    ("loss", "changes", "simpler"),
    [
        *(
            (loss, {}, "dpo")
            for loss in ("tdpo(alpha=0)", "tgdpo(alpha=0)", "treg(alpha=0)", "tabpo(tau=0)", "tabpo(barrier=0)")
        ),
        ("tdpo(alpha=1)", {}, "tdpo(variant=1)"),
        ("tgdpo", {"guide_logprobs": lambda values: values["ref_logprobs"]}, "dpo"),
        ("treg", {"worse_logprobs": lambda values: values["better_logprobs"]}, "dpo"),
        ("sparsepo", {}, "tdpo(variant=1)"),
        ("sparsepo", {"kl_mask": lambda values: 0 * values["kl"]}, "dpo"),
    ],
)
def test_reductions(loss, changes, simpler):
    pairs = made_up(**changes)
    close(PairLoss.build(loss).losses(pairs), PairLoss.build(simpler).losses(pairs))
    assert (
        PairLoss.build(loss.partition("(")[0]).losses(made_up()) - PairLoss.build("dpo").losses(pairs)
    ).abs().max() > 1e-3


def test_treg_and_tabpo_by_hand():
    values = {"logprobs": [[-1, -0.1], [-2, 0]], "better_logprobs": [[math.log(3), 0], [-math.log(3), 0]]}
    values = {name: padded(rows) for name, rows in values.items()} | {"worse_logprobs": padded([[0, 0], [0, 0]])}
    pairs = Pairs(values | {"ref_logprobs": values["logprobs"]}, padded([[1, 1], [1]]).bool(), 0.1)
    # g is 1/4 and -1/4 on the first tokens, and the margin is 0.
    for loss, extra in {
        "treg(alpha=1)": -0.5 * 0.1 * 0.25,
        "tabpo(barrier=1)": 1,
        "tabpo(barrier=1, tau=2)": 0.55,
    }.items():
        assert PairLoss.build(loss).losses(pairs).item() == pytest.approx(math.log(2) + extra)


def test_what_treg_and_tabpo_read(model_folder):
    policy = Policy.load(model_folder)
    pairs = encode_pairs(PAIRS[:1], policy, chat=False)
    better = with_constants(pairs, PairLoss.build("treg(better='{prompt} {response} u', worse=c)"), policy, None, False)
    wanted = Rollouts.from_texts(policy.tokenizer, ["a e g u", "a e b u"], ["e g <eos>", "e b <eos>"], [0, 0])
    close(better.signals["better_logprobs"], policy.read(wanted)["logprobs"])
    fields = with_constants(pairs, PairLoss.build("tabpo(fields='[gb]')"), policy, None, False)
    assert fields.signals["in_field"].tolist() == [[0, 1, 0]] * 2


@pytest.mark.parametrize("network", [{"micro_batch_tokens": 20}, {}, {"disabled": ["fused_head", "packing"]}], ids=str)
@pytest.mark.parametrize("name", ["tdpo", "sparsepo(l1_reward=0.1)"])
def test_the_gradient_through_the_whole_vocabulary_is_autograds(name, network):
    model, frozen = tiny_model("gemma2"), tiny_model("gemma2", initializer_range=0.2).requires_grad_(False)
    rollouts, loss = batch(**random_lists(0, groups=(4, 4))), PairLoss.build(name)
    policy = Network(model, **network)
    full_kl = FullKL(policy, Network(frozen, **network), num_masks=2 if "sparse" in name else 0)
    for weight in full_kl.masks.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    values = {}
    for row, response in enumerate(rollouts.unpad(rollouts.response_ids)):
        prompt = rollouts.prompt_ids[row, : rollouts.prompt_lengths[row]].tolist()
        ids, before = rollouts.groups.new_tensor([prompt + response]), slice(len(prompt) - 1, -1)
        theirs = frozen(ids, output_hidden_states=True)
        own = from_logits(model(ids).logits[0, before], theirs.logits[0, before], ids[0, len(prompt) :])
        layers = [layer[0, before] for layer in theirs.hidden_states[1:]]
        own |= {key: mask(layers) for key, mask in zip(("reward_mask", "kl_mask"), full_kl.masks, strict=False)}
        for key, each in own.items():
            values.setdefault(key, []).append(each)
    values = {key: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) for key, rows in values.items()}

    def loss_of(now):
        return loss.losses(Pairs({**now, "ref_logprobs": values["ref_logprobs"]}, rollouts.action_mask, 0.3)).mean()

    implicit = ImplicitRewardModel(policy, lr=1e-3, max_grad_norm=None, extra_outputs=full_kl, masks=full_kl.masks)
    weights = implicit.optimizer.named_weights()
    expected = torch.autograd.grad(loss_of(values), list(weights.values()))
    implicit.step(rollouts, implicit.read(rollouts), loss_of)
    state = implicit.optimizer.state_dict()
    for key, gradient in zip(weights, expected, strict=True):
        close(state[f"exp_avg/{key}"] / 0.1, gradient, atol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("loss", ["tdpo", "tgdpo", "sparsepo(shared_mask=False)", TREG, "tabpo(fields='[gb]')"])
def test_each_trains_resumes_and_serves_dpo_reward(loss, model_folder, tmp_path):
    options = {"model": model_folder, "data": PAIRS, "lr": 3e-3, "pairs_per_step": 8, "steps": 16, "progress": False}
    guide = {"guide": credit.train_dpo(**options, out=tmp_path / "guide").folder} if loss == "tgdpo" else {}
    options |= {"loss": loss, **guide}
    run = credit.train_dpo(**options, out=tmp_path / "whole")
    credit.train_dpo(**options | {"steps": 3}, out=tmp_path / "parts")
    credit.train_dpo(**options, out=tmp_path / "parts", resume=True)
    torch.testing.assert_close(
        *(saved_weights(tmp_path / name / "model") for name in ("whole", "parts")), atol=0, rtol=0
    )
    rollouts = Rollouts.from_texts(run.policy.tokenizer, ["a"] * 2, ["e g", "e b"], [0, 0])
    good, bad = credit.estimate(rollouts, "dpo_reward", dpo=run.folder, reference=model_folder).token_rewards.tolist()
    assert good[1] > bad[1] + 0.1


def test_a_dead_mask_is_reported(model_folder, tmp_path, caplog):
    options = {"model": model_folder, "data": PAIRS, "lr": 0.1, "steps": 20, "progress": False}
    assert credit.train_dpo(**options, loss="sparsepo(l1_reward=10)", out=tmp_path).metrics[-1]["masked_out"] == 1
    assert "The mask was 0 on every token" in caplog.text


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("tgdpo", "guide="),
        ("tpdo", "Did you mean"),
        ("tabpo(fields=z)", "matches nothing"),
        ("tdpo(alpha=-1)", "0 or more"),
    ],
)
def test_refusals(loss, message, model_folder, tmp_path):
    with pytest.raises(CreditError, match=message):
        credit.train_dpo(model=model_folder, data=PAIRS, loss=loss, out=tmp_path / "run")
