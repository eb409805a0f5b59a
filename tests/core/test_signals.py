import dataclasses

import pytest
import torch

import credit
from credit import CreditError, Policy, Signal, estimate
from tests.helpers import batch, close, own_forward, random_lists, tiny_model


def reading(*needs):
    return credit.stage("modifier", name="reading", needs=needs)(lambda rollouts, so_far: so_far.advantages)


@pytest.fixture
def rollouts():
    lists = random_lists(0)
    return batch(**{key: lists[key] for key in ("responses", "rewards", "groups", "prompts")}, temperature=0.6)


@pytest.fixture
def policy():
    return Policy.load(tiny_model("llama"))


@pytest.fixture
def passes(policy):
    calls = []
    policy.model.base_model.register_forward_hook(lambda *_: calls.append(1))
    return calls


def test_a_missing_signal_is_reported_before_any_pass_with_how_to_supply_it(rollouts, policy, passes):
    with pytest.raises(CreditError, match=r"entropy_forks needs the signal 'entropy'.*entropy=\.\.\..*policy=MODEL"):
        estimate(rollouts, "entropy_forks")
    with pytest.raises(CreditError, match=r"kl_penalty needs the signal 'ref_logprobs'.*reference=MODEL"):
        estimate(rollouts, "kl_penalty | entropy_forks", policy=policy)
    assert not passes


def test_stages_share_one_pass_and_given_signals_need_none(rollouts, policy, passes):
    policy.read(rollouts)
    one_read = len(passes)
    result = estimate(rollouts, "kl_penalty | entropy_forks", policy=policy, reference=policy)
    assert len(passes) == 2 * one_read
    estimate(result.rollouts, "kl_penalty" | reading(Signal("same", temperature=0.6)), policy=policy)
    assert len(passes) == 2 * one_read
    close(result.rollouts.signals["entropy"], own_forward(policy.model, rollouts, 0.6)[1])


def test_a_signal_is_known_by_model_temperature_and_context(rollouts, policy):
    def first_token_only(rollouts):
        return dataclasses.replace(rollouts, prompt_lengths=torch.ones_like(rollouts.prompt_lengths))

    other = Policy.load(tiny_model("gpt2"))
    needs = [
        "logprobs",
        Signal("unit", temperature=1.0),
        Signal("theirs", model="other"),
        Signal("blind", context=first_token_only),
    ]
    signals = estimate(rollouts, reading(*needs), policy=policy, other=other).rollouts.signals
    close(signals["logprobs"], own_forward(policy.model, rollouts, 0.6)[0])
    close(signals["unit"], own_forward(policy.model, rollouts, 1.0)[0])
    close(signals["theirs"], own_forward(other.model, rollouts, 0.6)[0])
    close(signals["blind"], own_forward(policy.model, first_token_only(rollouts), 0.6)[0])


def test_stored_log_probabilities_never_stand_in_for_the_reference(rollouts, policy):
    from_a_later_step = rollouts.with_signals(logprobs=torch.zeros_like(rollouts.response_ids).float())
    result = estimate(from_a_later_step, "kl_penalty", reference=policy)
    close(result.details["kl"], -own_forward(policy.model, rollouts, 0.6)[0])


def test_a_reader_reduces_beside_any_model(rollouts):
    def lookup(table, rollouts, temperature):
        return {"score": table.to(rollouts.device)[rollouts.response_ids]}

    result = estimate(rollouts, reading(Signal("mine", "score", "table", reader=lookup)), table=torch.arange(6.0) * 2)
    close(result.rollouts.signals["mine"], 2 * rollouts.response_ids)


def test_one_name_cannot_mean_two_signals(rollouts, policy):
    for needs in ([Signal("logprobs", temperature=1.0)], [Signal("x"), Signal("x", temperature=2.0)]):
        with pytest.raises(CreditError, match="its own name"):
            estimate(rollouts, reading(*needs), policy=policy)


def test_a_users_signal_of_the_wrong_length_is_explained():
    with pytest.raises(CreditError, match="one number for each token"):
        estimate(batch([[1, 2]], [1], [0], saliency=[[0.5]]), reading("saliency"))


def test_a_signal_that_is_not_finite_is_refused(rollouts):
    with pytest.raises(CreditError, match="'entropy' is not finite"):
        estimate(rollouts.with_signals(entropy=rollouts.response_ids * torch.nan), "entropy_forks")


def test_new_rewards_drop_what_explained_the_old_ones(policy):
    sampled = policy.sample(
        [[2, 3]], 4, lambda completion_ids: list(map(sum, completion_ids)), max_new_tokens=3, seed=0
    )
    explained = estimate(sampled, "leave_one_out").rollouts
    assert "leave_one_out" in explained[:2].signals
    assert explained[:2].with_rewards([0, 1]).signals.keys() == sampled.signals.keys()


def test_a_misspelt_signal_gets_the_likely_name(rollouts):
    with pytest.raises(CreditError, match="did you mean 'entropy'"):
        estimate(rollouts, reading("entropies"))


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda rollouts: rollouts.signals["entropy"], "found no signal 'entropy'. Add it to the stage's needs"),
        (lambda rollouts: rollouts.tokenizer.decode([1]), r"Read their text with rollouts.tokens\(\)"),
        (lambda rollouts: {}["other"], "failed: KeyError: 'other'"),
        (lambda rollouts: rollouts.decode([1]), "failed: AttributeError"),
    ],
    ids=["signal", "tokenizer", "another key", "another attribute"],
)
def test_a_stage_that_reads_what_is_not_there_is_told_the_remedy(read, message):
    with pytest.raises(CreditError, match=message):
        credit.check_stage(credit.stage("modifier", name="careless")(lambda rollouts, so_far: read(rollouts)))
