"""A stored signal never stands in for one that the user asked to have computed otherwise."""

import dataclasses

import pytest
import torch

import credit
from credit import CreditError, Policy, Rollouts, Signal, estimate
from credit.sampling.generate import sample_token
from tests.helpers import PROMPTS, close, own_forward, share_of_even_ids, tiny_tokenizer
from tests.policies import policy_of


def reading(signal):
    return credit.stage("baseline", name="reads_it", needs=[signal])(lambda rollouts, _: rollouts.signals[signal.name])


def reloaded(rollouts, path):
    rollouts.save(path / "batch.parquet")
    return Rollouts.load(path / "batch.parquet")


@pytest.fixture
def rollouts():
    return policy_of().sample(PROMPTS, 2, share_of_even_ids, max_new_tokens=5, seed=0)


@pytest.mark.parametrize("signal", [Signal("taught", model="teacher"), Signal("ref_logprobs", model="reference")])
def test_a_model_that_is_passed_beats_a_saved_signal(rollouts, signal, tmp_path):
    first, second = policy_of("qwen3"), policy_of("gpt2")
    saved = reloaded(estimate(rollouts, reading(signal), **{signal.model: first}).rollouts, tmp_path)
    close(estimate(saved, reading(signal)).advantages, own_forward(first.model, rollouts)[0])
    close(estimate(saved, reading(signal), **{signal.model: second}).advantages, own_forward(second.model, rollouts)[0])


def test_a_signal_of_the_same_name_and_another_context_is_computed_again(rollouts, tmp_path):
    def first_token_only(batch):
        return dataclasses.replace(batch, prompt_lengths=torch.ones_like(batch.prompt_lengths))

    plain = reading(Signal("mine", context=lambda batch: batch))
    shortened = reading(Signal("mine", context=first_token_only))
    policy = policy_of()
    with_plain = estimate(rollouts, plain).rollouts
    close(estimate(with_plain, shortened).advantages, own_forward(policy.model, first_token_only(rollouts))[0])
    with pytest.raises(CreditError, match="pass policy=MODEL"):
        estimate(reloaded(with_plain, tmp_path), shortened)


def test_what_the_sampler_recorded_stays_with_a_warning(rollouts, caplog):
    later = policy_of("gpt2")
    close(estimate(rollouts, reading(Signal("logprobs")), policy=later).advantages, rollouts.signals["logprobs"])
    assert "without_signals('logprobs')" in caplog.text
    anew = estimate(rollouts.without_signals("logprobs"), reading(Signal("logprobs")), policy=later)
    close(anew.advantages, own_forward(later.model, rollouts)[0])


def test_new_rewards_drop_a_saved_explanation_of_the_old(rollouts, tmp_path):
    saved = reloaded(estimate(rollouts, "leave_one_out").rollouts, tmp_path)
    assert "leave_one_out" in saved.signals
    assert "leave_one_out" not in saved.with_rewards([0] * len(saved)).signals


def test_a_saved_batch_of_dapo_can_be_estimated_again(settings, tmp_path):
    run = credit.train(**settings | {"steps": 1}, recipe="dapo", out=tmp_path)
    saved = Rollouts.load(tmp_path / "rollouts/step-000001.parquet")
    close(estimate(saved, "dapo").advantages, run.credit(1).advantages)


class TopThree(Policy):
    def choose(self, logits, uniform, temperature, position, rows):
        third_highest = logits.topk(3).values[:, -1:]
        return sample_token(logits.masked_fill(logits < third_highest, -1e9), uniform, temperature)


def test_another_samplers_logprobs_are_not_taken_for_the_policys(settings, tmp_path):
    policy = TopThree(policy_of().model, tiny_tokenizer())
    rollouts = policy.sample(PROMPTS, 2, max_new_tokens=5, seed=0)
    close(
        torch.stack([rollouts.signals["logprobs"], rollouts.signals["entropy"]]),
        torch.stack(own_forward(policy.model, rollouts)),
    )
    assert (rollouts.signals["sampler_logprobs"] > rollouts.signals["logprobs"])[rollouts.action_mask].all()

    frozen = settings | {"model": policy, "lr": 0, "minibatches": 2, "steps": 1}
    plain = credit.train(**frozen, out=tmp_path / "plain").metrics[0]
    corrected = credit.train(**frozen, mismatch="token", out=tmp_path / "corrected").metrics[0]
    assert plain["clipped"] == 0
    assert corrected["grad_norm"] < 0.9 * plain["grad_norm"]
