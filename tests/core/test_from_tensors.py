"""The padded tensors of other loops."""

import numpy as np
import pytest
import torch

import credit
from credit import CreditError, Rollouts, estimate
from credit.core.ops import length_mask, on_last_token
from tests.helpers import DEVICE, batch, close, random_lists, seeds, tiny_model


def padded(rollouts):
    ids = rollouts.response_ids.where(length_mask(rollouts.response_lengths, rollouts.action_mask.shape[1]), -100)
    return ids, rollouts.action_mask.long(), rollouts.rewards.float()


@pytest.mark.parametrize("estimator", ["grpo", "ktae", "kl_penalty | gae", "entropy_forks", "tempo"])
@seeds
def test_it_equals_estimate_for_any_kind_of_group_id(estimator, seed):
    rollouts = batch(**random_lists(seed, gaps=estimator != "tempo"))
    groups, expected = rollouts.groups.tolist(), estimate(rollouts, estimator).advantages
    uids = np.array([f"uid-{group}" for group in groups], dtype=object)
    for ids in (rollouts.groups, rollouts.groups.int(), uids, [(group, "a") for group in groups]):
        result = credit.advantages(*padded(rollouts), ids, estimator, **rollouts.signals)
        assert (result.device.type, result.dtype) == (DEVICE, torch.float32)
        close(result, expected)


def test_rewards_on_the_last_token_are_plain_outcomes_and_others_keep_their_place():
    rollouts = batch(**random_lists(0))
    ids, mask, rewards = padded(rollouts)
    sparse = Rollouts.from_tensors(ids, mask, on_last_token(rewards, mask.bool()), rollouts.groups)
    assert torch.equal(sparse.rewards, rollouts.rewards)
    assert not sparse.signals
    dense = rollouts.signals["values"] * mask
    close(estimate(Rollouts.from_tensors(ids, mask, dense, rollouts.groups)).token_rewards, dense)


def test_left_padded_prompts_reach_a_model():
    rollouts, policy = batch(**random_lists(0)), credit.Policy(tiny_model("llama"))
    real = length_mask(rollouts.prompt_lengths, rollouts.prompt_ids.shape[1]).flip(1)
    prompts = torch.full_like(rollouts.prompt_ids, 7).masked_scatter(real, rollouts.prompt_ids[real.flip(1)])
    result = credit.advantages(
        *padded(rollouts), rollouts.groups, "thr", prompts=prompts, prompt_mask=real, policy=policy
    )
    close(result, estimate(rollouts, "thr", policy=policy).advantages)


def test_no_token_passes_through_a_python_list(monkeypatch):
    rollouts, sizes = batch(**random_lists(0)), []
    for name in ("tolist", "numpy", "__iter__"):
        plain = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, plain=plain: sizes.append(self.numel()) or plain(self))
    credit.advantages(*padded(rollouts), rollouts.groups, "tempo | entropy_forks", **rollouts.signals)
    assert 0 < max(sizes) <= len(rollouts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"responses": [[1, 2]]}, "must be a tensor"),
        ({"responses": torch.ones(2, 3)}, "token ids"),
        ({"responses": torch.tensor([[1, -100, 2], [1, 2, 3]])}, "negative id"),
        ({"mask": torch.ones(2, 4)}, "in the shape"),
        ({"mask": torch.full((2, 3), 0.5)}, "only 0 and 1"),
        ({"rewards": torch.ones(2, 1)}, "rewards must have shape"),
        ({"groups": [0]}, "1 entries for 2"),
        ({"groups": [0, None]}, "needs a group"),
        ({"prompts": torch.ones(2, 2).long()}, "together"),
        ({"estimator": "gae"}, "'values'"),
    ],
)
def test_refusals(changes, message):
    given = {"responses": torch.ones(2, 3).long(), "mask": torch.ones(2, 3), "rewards": torch.ones(2), "groups": [0, 0]}
    with pytest.raises(CreditError, match=message):
        credit.advantages(**given | changes)
