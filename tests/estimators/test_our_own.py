"""counterfactual, leave_one_out and probe."""

import pytest
import torch
from safetensors.torch import load_file

import credit
from credit import CreditError, Policy, estimate
from credit.estimators import Probe
from credit.rewards.reward import Reward
from tests.helpers import DEVICE, EOS, PROMPTS, batch, close, random_lists, saved_weights, tiny_model, tiny_tokenizer

WORTH = torch.randn(23, generator=torch.Generator().manual_seed(0)).double()


def total_worth(completion_ids):
    return [float(WORTH[ids].sum()) for ids in completion_ids]


def endless_policy():
    return Policy(tiny_model("llama", eos_token_id=None))


def own_share(policy, rollouts):
    """A token's worth less its expected worth: what redrawing it costs on average."""
    hidden, head = policy.read_head(rollouts)
    expected = head(hidden).detach().softmax(-1).double() @ WORTH.to(DEVICE)
    return WORTH.to(DEVICE)[rollouts.response_ids] - expected.view(rollouts.response_ids.shape)


@pytest.mark.parametrize("settings", ["effort=1", "effort=100", "effort=0.5", "edits=2"])
def test_counterfactual_is_on_average_the_cost_of_redrawing(settings):
    policy = endless_policy()
    rollouts = policy.sample([[2, 3], [4]], 256, total_worth, max_new_tokens=8, seed=0)
    truth = own_share(policy, rollouts).flatten()
    errors = estimate(rollouts, f"counterfactual({settings}, centre=False)").advantages.flatten() - truth
    for part in (errors, errors * truth / truth.square().mean()):  # neither shifted nor scaled
        assert part.mean().abs() < 3.5 * part.std() / len(part) ** 0.5 < 0.25


def test_counterfactual_keeps_to_its_calls_centres_and_ignores_the_order_of_rows():
    policy, reward = endless_policy(), Reward(total_worth)
    rollouts = policy.sample([[2, 3], [4]], 8, reward, max_new_tokens=12, seed=0)
    result = estimate(rollouts, "counterfactual(edits=3)")
    assert result.details["edited"].sum(-1).tolist() == [3] * 16
    assert reward.calls == 16 * 4
    assert policy.sampled["responses"] == 16
    assert abs(result.advantages.sum()) < 1e-4
    assert not result.advantages[result.details["edited"] == 0].any()
    close(estimate(rollouts[torch.arange(15, -1, -1)], "counterfactual(edits=3)").advantages, result.advantages.flip(0))


def test_a_stop_token_drawn_in_ends_the_edited_response():
    seen = []

    def record(completion_ids):
        seen.extend(completion_ids)
        return [0.0] * len(completion_ids)

    policy = Policy(tiny_model("llama"), tiny_tokenizer())
    rollouts = policy.sample(PROMPTS, 8, record, max_new_tokens=8, seed=0)
    seen.clear()
    estimate(rollouts, "counterfactual")
    assert any(ids[-1:] == [EOS] for ids in seen)
    assert not any(EOS in ids[:-1] for ids in seen)


def test_leave_one_out_recovers_a_sum_and_is_blind_to_redundancy():
    responses = [[3, 4, 5], [6, 3, 3]]
    result = estimate(batch(responses, total_worth(responses), [0, 0]), "leave_one_out", reward=total_worth)
    close(result.token_rewards, WORTH[torch.tensor(responses)].to(DEVICE))

    def has_three(completion_ids):
        return [float(3 in ids) for ids in completion_ids]

    close(estimate(batch(responses, [1, 1], [0, 0]), "leave_one_out", reward=has_three).token_rewards, [[1, 0, 0], [0]])


def test_the_probe_learns_a_sum_from_one_call_a_response():
    policy, reward = endless_policy(), Reward(total_worth)
    rollouts = policy.sample([[2, 3], [4], [5, 6], [7]], 64, reward, max_new_tokens=8, seed=0)
    truth = own_share(policy, rollouts).flatten()

    def agreement(estimator):
        return torch.cosine_similarity(estimate(rollouts, estimator).advantages.flatten().double(), truth, 0)

    assert agreement("probe(sharpness=0)") > 0.9 > 0.45 > agreement("grpo")
    assert (reward.calls, policy.sampled["responses"]) == (256, 256)


def test_the_probe_ignores_a_shift_scales_with_the_reward_and_finds_noise_noisy():
    rollouts = batch(**random_lists(0, binary=False, vectors=True, groups=(20, 20, 20)))
    result = estimate(rollouts, "probe")
    close(
        estimate(rollouts.with_rewards((3 * rollouts.rewards + 5).tolist()), "probe").advantages, 3 * result.advantages
    )
    assert not estimate(rollouts.with_rewards([0.7] * 60), "probe").advantages.any()
    assert result.details["noise"].max() >= 0.8


def test_remembering_a_batch_equals_seeing_it_beside_the_next():
    policy, probe = endless_policy(), Probe(sharpness=0)
    rollouts = policy.sample([[2, 3], [4], [5, 6]], 6, total_worth, max_new_tokens=5, seed=0)
    together = estimate(rollouts, probe).advantages[12:]
    probe.start({"policy": policy}, {})
    for rows in (slice(0, 6), slice(6, 12)):
        probe.update(estimate(rollouts[rows], probe))
    close(estimate(rollouts[12:], probe).advantages, together, atol=1e-4)
    close(estimate(rollouts[12:], probe).advantages, together, atol=1e-4)  # estimating left no trace


def test_the_probe_resumes_bit_for_bit_with_a_bounded_memory(settings, tmp_path):
    settings |= {"estimator": "probe(memory=20)", "device": "cpu"}
    credit.train(out=tmp_path / "whole", **settings | {"steps": 4})
    settings["model"], folder = Policy.load(settings["model"]), settings["model"]
    credit.train(out=tmp_path / "parts", **settings | {"steps": 2})
    with pytest.raises(CreditError, match="the model that the run began with"):
        credit.train(out=tmp_path / "parts", resume=True, **settings | {"steps": 4})
    credit.train(out=tmp_path / "parts", resume=True, **settings | {"steps": 4, "model": Policy.load(folder)})
    torch.testing.assert_close(
        *(saved_weights(tmp_path / name / "model") for name in ("whole", "parts")), rtol=0, atol=0
    )
    assert load_file(tmp_path / "parts/checkpoint.safetensors")["stage/0/kernel"].shape == (20, 20)


def test_the_controls():
    rollouts = batch(**random_lists(0, groups=(100, 100, 100), gaps=True))
    result, plain = estimate(rollouts, "random_mask(keep=0.3)"), estimate(rollouts, "grpo")
    assert result.loss_mask.sum() / plain.loss_mask.sum() == pytest.approx(0.3, abs=0.04)
    close(result.advantages, plain.advantages * result.loss_mask)
    close(estimate(rollouts, "random_mask(keep=1)").advantages, plain.advantages)
    flipped = rollouts.with_rewards((1 - rollouts.rewards).tolist())
    close(estimate(flipped, "reward_blind").advantages, estimate(rollouts, "reward_blind").advantages)
