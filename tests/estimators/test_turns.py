import dataclasses
from itertools import accumulate

import pytest
import torch

from credit import Policy, Rollouts, estimate
from credit.estimators import GAE, IGPO, POAD, GiGPO, TurnGAE
from credit.estimators.turns import FinalValue
from credit.models.critic import Critic
from tests.helpers import (
    Counting,
    batch,
    close,
    own_forward,
    random_lists,
    reference_cases,
    seeds,
    tiny_model,
    tiny_tokenizer,
)


def episodes(turn_rewards, groups, sizes=None, terminal=True, **by_turn):
    """Turns of two actions, or of `sizes`, each followed by an observation. Other values are by turn, or by action."""
    sizes = sizes or [[2] * len(row) for row in turn_rewards]

    def lay(rows, elsewhere):
        def turn(value, size):
            return [*(value if isinstance(value, list) else [value] * size), elsewhere]

        return [
            [x for pair in zip(row, own, strict=True) for x in turn(*pair)]
            for row, own in zip(rows, sizes, strict=True)
        ]

    paid = [
        [[0] * (size - 1) + [r] for r, size in zip(*pair, strict=True)]
        for pair in zip(turn_rewards, sizes, strict=True)
    ]
    signals = {name: lay(rows, 99) for name, rows in by_turn.items()} | {"turn_rewards": lay(paid, 0)}
    mask, cut = lay([[1] * len(row) for row in sizes], 0), [not terminal] * len(sizes)
    return batch(
        mask, list(map(sum, turn_rewards)), groups, action_mask=mask, truncated=cut, **signals
    ), lambda rows: lay(rows, 0)


@reference_cases("gigpo")
def test_gigpo(case):
    inputs, params = case["inputs"], {key: value for key, value in case["params"].items() if key != "eps"}
    keys = sorted({key for row in inputs["state_keys"] for key in row})
    states = [[2**55 + keys.index(key) for key in row] for row in inputs["state_keys"]]
    rollouts, lay = episodes(inputs["turn_rewards"], inputs["groups"], state=states)
    close(estimate(rollouts, GiGPO(**params)).advantages, lay(case["expected"]["turn_advantages"]))


@reference_cases("igpo")
def test_igpo(case):
    gains, params = (
        case["inputs"]["turn_rewards"],
        {key: value for key, value in case["params"].items() if key != "eps"},
    )
    beliefs = [list(accumulate(row[:-1], initial=2)) for row in gains]
    outcomes = [[0] * (len(row) - 1) + row[-1:] for row in gains]
    for gain, given in (
        ("log_prob_diff", beliefs),
        ("prob_diff", [torch.tensor(row).log().tolist() for row in beliefs]),
    ):
        rollouts, lay = episodes(outcomes, case["inputs"]["groups"], answer_logprob=given)
        result = estimate(rollouts.with_columns(answer=["a"] * len(gains)), IGPO(gain=gain, **params))
        close(result.advantages, lay(case["expected"]["turn_advantages"]))


@reference_cases("poad", "vl_dac")
def test_critics(case):
    inputs, params, expected = case["inputs"], dict(case["params"]), case["expected"]
    by_turn = case["method"] == "vl_dac"
    values = [[value, 55] for value in inputs["turn_values"]] if by_turn else inputs["token_values"]
    given = {"values": [values], "final_value": [[inputs["bootstrap_value"] or 55] * len(values)]}
    rollouts, lay = episodes([inputs["turn_rewards"]], [0], [list(map(len, values))], inputs["terminal"], **given)
    stage = TurnGAE if by_turn else GAE if params.pop("discount_inside_turn") else POAD
    result, prefix = estimate(rollouts, stage(**params, whiten=False)), "turn_" * by_turn
    close(result.advantages, lay([expected[f"{prefix}advantages"]]))
    close(result.value_targets, lay([expected[f"{prefix}returns"]]))


@seeds
@pytest.mark.parametrize(
    ("stage", "simpler", "signals"),
    [
        ("poad(gamma=1, lam=0.8, bootstrap=False)", "gae(lam=0.8)", {}),
        ("poad(gamma=0.7, lam=0.8, bootstrap=False)", "gae(gamma=0.7, lam=0.8)", {"turn": torch.arange(12)}),
        ("turn_gae(gamma=0.7, lam=0.8, bootstrap=False)", "gae(gamma=0.7, lam=0.8)", {"turn": torch.arange(12)}),
        ("gigpo(step_weight=0, divide_by_std=True)", "grpo", {"state": torch.zeros(12)}),
        ("gigpo", "dr_grpo", {"state": torch.arange(180).view(15, 12)}),
    ],
)
def test_reductions(stage, simpler, signals, seed):
    rollouts = batch(**random_lists(seed, gaps=True, binary=False, shortest=12))
    rollouts = rollouts.with_signals(**{name: values.expand(15, 12) for name, values in signals.items()})
    close(estimate(rollouts, stage).advantages, estimate(rollouts, simpler).advantages)


def test_what_the_models_are_asked():
    policy = Policy(tiny_model("llama"), tiny_tokenizer())
    played = policy.play(Counting, [{"answer": "c d"}], 6, max_turns=2, max_new_tokens=2, temperature=0.5, seed=0)
    row = int(played.truncated.int().argmax())
    prompt, ids = played.prompt_ids[row].tolist(), played.unpad(played.response_ids)[row]
    cut = played.signals["turn"][row].tolist().index(1)
    asked = Rollouts.from_lists([[4, 5]], [0], [0], [[*prompt, *ids[:cut], 22]]).to(played.device)
    beliefs = estimate(played, "igpo(opening='u ')").rollouts.signals["answer_logprob(opening='u ')"]
    close(beliefs[row, cut], own_forward(policy.model, asked)[0].mean())
    critic = Critic(policy.network, shared=False)
    torch.nn.init.normal_(critic.head.weight)
    wanted = critic.head(policy.model.model(played.groups.new_tensor([prompt + ids]))[0][0, -1])[0]
    close(FinalValue()(critic, played, 1)["final_value"][row, 0], wanted)
    assert not FinalValue()(critic, dataclasses.replace(played, truncated=played.truncated & False), 1)[
        "final_value"
    ].any()
