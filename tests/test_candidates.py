import pytest
import torch

import credit
from experiments import better_credit_table
from experiments.candidates import TRAINED, ValueHead, with_residual
from experiments.candidates.value_head import HIDDEN


def batch_of(rewards, length=8):
    rollouts = credit.Rollouts.from_lists([[1] * length] * len(rewards), rewards, [0] * len(rewards))
    return rollouts.with_signals(**{HIDDEN.name: torch.ones(len(rewards), length, 2)})


def test_an_untrained_value_head_is_the_leave_one_out_baseline():
    rollouts = batch_of([1, 0, 0, 0.5])
    advantages = credit.estimate(rollouts, ValueHead(reads_prefix_reward=False)).advantages
    torch.testing.assert_close(advantages, credit.estimate(rollouts, "rloo").advantages)


def test_a_value_head_learns_a_reward_that_the_hidden_state_shows():
    rollouts = batch_of([1, 0, 1, 0])
    rollouts = rollouts.with_signals(**{HIDDEN.name: torch.eye(2).repeat(2, 1)[:, None].expand(-1, 8, -1)})
    head = ValueHead(reads_prefix_reward=False)
    for _ in range(50):
        result = credit.estimate(rollouts, head)
        head.update(result)
    assert result.advantages.abs().max() < 0.02


def test_the_residual_of_advantages_that_explain_the_reward_is_zero():
    @credit.stage("baseline")
    def evenly(rollouts, so_far):
        return so_far.totals / 8

    rollouts = batch_of([1, 0, 0.5])
    advantages = credit.estimate(rollouts, evenly | with_residual).advantages
    torch.testing.assert_close(advantages, credit.estimate(rollouts, evenly).advantages)


def comparison_of(responses):
    records = [
        {"estimator": name, "lr": lr, "seed": seed, "responses": count, "last_reward": 1}
        for (name, lr), counts in responses.items()
        for seed, count in enumerate(counts)
    ]
    records += [{"estimator": "grpo", "flops": 10}, {"estimator": "probe", "flops": 40}]
    settings = {"task": "lookup", "steps": 10, "prompts_per_step": 2, "group_size": 8}
    return better_credit_table.Comparison(records, settings, seeds=[0, 1], grpo_lr=1.0)


def test_a_gain_is_paired_by_seed_and_a_miss_counts_with_its_budget():
    comparison = comparison_of({("grpo", 1.0): [20, 80], ("grpo", 2.0): [1, 1], ("probe", 2.0): [40, None]})
    expected = ["probe", "2", "1 of 2", "80", "0.50", "4.00", "0.12"]  # two equal gains give no interval
    assert comparison.cells("probe", 2.0) == expected


def test_an_estimator_has_not_finished_while_a_seed_is_missing():
    comparison = comparison_of({("grpo", 1.0): [20, 80], ("probe", 1.0): [10], ("probe", 2.0): [10, 10]})
    assert comparison.has_finished("grpo", 1.0)
    assert not comparison.has_finished("probe", 1.0)


@pytest.mark.slow
def test_the_tables_are_those_of_the_recorded_runs():
    for table in better_credit_table.tables().values():
        assert table.strip() in better_credit_table.PAGE.read_text()


@pytest.mark.slow
def test_forks_train_on_continuations_that_get_no_credit_for_their_prefix():
    events = []
    credit.train("lookup", steps=1, eval_prompts=2, callbacks=events.append, **TRAINED["forks"])
    (step,) = (event for event in events if event.kind == "step")
    rollouts = step.credit.rollouts
    advantages = step.credit.advantages
    num_roots = len(rollouts) - step.metrics["continuations"]
    assert num_roots < len(rollouts)
    centred = credit.estimate(rollouts[:num_roots], "dr_grpo").advantages[:, 0]
    torch.testing.assert_close(advantages[:num_roots].sum(-1), centred)
    assert advantages[num_roots:].any()
    assert not advantages[num_roots:, 0].any()


@pytest.mark.slow
def test_a_run_without_weights_keeps_its_metrics(settings):
    run = credit.load_run(credit.train(**settings | {"save_weights": False}).folder)
    assert run.has_ended
    assert len(run.metrics) == settings["steps"]
    assert not list(run.folder.rglob("*.safetensors"))
    with pytest.raises(credit.CreditError, match="save_weights=false"):
        run.policy  # noqa: B018


@pytest.mark.slow
def test_a_sweeps_workers_know_the_users_own_kind_of_batches(settings, tmp_path):
    del settings["steps"]
    sweep = credit.sweep(base=settings | TRAINED["forks"], grid={"steps": [1]}, out=tmp_path / "sweep")
    assert list(sweep.status.values()) == ["finished"]
