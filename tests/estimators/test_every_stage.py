"""What holds for every built-in stage."""

import copy
import dataclasses
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from credit import estimate
from credit.core.ops import length_mask
from credit.core.stages import Stage
from tests import helpers
from tests.helpers import DEVICE, batch, close, seeds

random_lists = partial(helpers.random_lists, vectors=True)
BUILT_IN = [name for name, cls in Stage.registry.classes().items() if cls.__module__.startswith("credit.")]
VARIANTS = [
    "reinforce_pp(group_baseline=True)",
    "gae(gamma=0.9, lam=0.8, whiten=False)",
    "entropy_forks(rule=quantile)",
    "nthr",
    "tempo | entropy_forks | shuffle | match_norm",
    "rto",
    "preplan_anchor(scheme=local)",
    "mix(shap=0.2, lime=0.3, attention=0.4)",
    "shap | group_returns(gamma=0)",
    "prime(granularity=whole, process_gamma=0.5)",
]
GROUP_CENTRED = ["grpo", "grpo(eps=0)", "dr_grpo", "rloo", "tempo", "ktae(threshold=0)", "entropy_forks", VARIANTS[0]]
every_stage = pytest.mark.parametrize("name", [*BUILT_IN, *VARIANTS])


@every_stage
@seeds
def test_reordering_rows_reorders_the_output(name, seed):
    lists = random_lists(seed, gaps=True)
    # Rows that are alike in ids, mask and group can swap a tied token, so a last token tells them apart.
    for row in range(len(lists["responses"])):
        for key in lists.keys() - {"rewards", "groups", "prompts"}:
            lists[key][row].append({"responses": 10 + row, "action_mask": 1}.get(key, lists[key][row][0]))
    lists["groups"] = [f"prompt {group}" for group in lists["groups"]]
    order = random.Random(seed).sample(range(15), 15)
    shuffled = estimate(batch(**{key: [rows[i] for i in order] for key, rows in lists.items()}), name)
    credit = estimate(batch(**lists), name)
    close(shuffled.advantages, credit.advantages[order])
    assert torch.equal(shuffled.loss_mask, credit.loss_mask[order])


@every_stage
@seeds
def test_padding_changes_nothing_whatever_it_holds(name, seed):
    rollouts = batch(**random_lists(seed, gaps=True))
    mask = F.pad(rollouts.action_mask, (0, 3))
    real = length_mask(rollouts.response_lengths, mask.shape[1])
    wider = dataclasses.replace(
        rollouts,
        response_ids=F.pad(rollouts.response_ids, (0, 3)).where(real, 2),
        action_mask=mask,
        signals={
            key: F.pad(signal.movedim((0, 1), (-2, -1)), (0, 3)).where(mask, torch.nan).movedim((-2, -1), (0, 1))
            for key, signal in rollouts.signals.items()
        },
    )
    close(estimate(wider, name).advantages, F.pad(estimate(rollouts, name).advantages, (0, 3)))


@every_stage
@seeds
def test_awkward_batches_give_finite_credit_on_actions_only_and_stay_untouched(name, seed):
    rollouts = batch(**random_lists(seed, gaps=True, shortest=0, groups=(1, 2, 7)))
    before = copy.deepcopy(rollouts)
    credit = estimate(rollouts, name)
    for tensor in (credit.advantages, credit.token_rewards, credit.loss_mask, *credit.details.values()):
        assert tensor.device.type == DEVICE
        assert tensor.isfinite().all()
        assert not tensor[~rollouts.action_mask].any()
    for field in ("response_ids", "action_mask", "rewards", "groups", "signals"):
        torch.testing.assert_close(getattr(rollouts, field), getattr(before, field), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        "grpo",
        "dr_grpo",
        "rloo",
        "tempo",
        "ktae",
        "kl_penalty",
        "group_returns",
        "gae(whiten=False)",
        "thr",
        "abc",
        "shap",
        "preplan_anchor",
    ],
)
@seeds
def test_groups_do_not_affect_each_other(name, seed):
    rollouts = batch(**random_lists(seed))
    first = rollouts.groups == 0
    close(estimate(rollouts[first], name).advantages, estimate(rollouts, name).advantages[first])


@pytest.mark.parametrize("name", GROUP_CENTRED)
@pytest.mark.parametrize("reward", [0.7, 0.1, -1e6 / 3])
def test_a_tied_group_and_a_group_of_one_get_exactly_zero(name, reward):
    lists = random_lists(0, binary=False, groups=(7, 1, 6))
    lists["rewards"] = [r if group == 2 else reward for r, group in zip(lists["rewards"], lists["groups"], strict=True)]
    credit = estimate(batch(**lists), name)
    mixed = credit.rollouts.groups == 2
    assert not credit.advantages[~mixed].any()
    assert credit.advantages[mixed].any()


@every_stage
def test_unscored_responses_stay_out_and_get_nothing(name):
    lists = random_lists(1)
    lists["rewards"] = [None if row % 3 == 0 else reward for row, reward in enumerate(lists["rewards"])]
    rollouts = batch(**lists)
    scored, credit = ~rollouts.rewards.isnan(), estimate(rollouts, name)
    close(credit.advantages[scored], estimate(rollouts[scored], name).advantages)
    assert not credit.advantages[~scored].any()
    assert not credit.loss_mask[~scored].any()


def test_no_verdict_is_not_a_zero():
    responses = [[1], [2], [3], [4]]
    close(estimate(batch(responses, [1, None, 0, None], [0] * 4), "dr_grpo").advantages, [[0.5], [0], [-0.5], [0]])
    assert not estimate(batch(responses, [1, None, None, None], [0] * 4), "grpo").advantages.any()


@every_stage
@pytest.mark.parametrize("emptied", ["responses", "action_mask", "rewards"])
def test_nothing_to_train_on(name, emptied):
    lists = random_lists(0)
    if emptied == "responses":
        lists |= {key: [[]] * 15 for key in lists.keys() - {"rewards", "groups", "prompts"}}
    else:
        lists[emptied] = [None if emptied == "rewards" else [0] * len(row) for row in lists["responses"]]
    credit = estimate(batch(**lists), name)
    assert credit.advantages.shape == credit.rollouts.response_ids.shape
    assert not credit.advantages.any()
    assert not credit.loss_mask.any()
