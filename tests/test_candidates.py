import pytest
import torch

import credit
from experiments import better_credit_table
from experiments.better_credit import DESIGNS, planned_runs
from experiments.candidates import TRAINED, ValueHead, with_residual
from experiments.candidates.value_head import HIDDEN
from experiments.tuned_training import runs_frame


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


def test_every_planned_run_is_distinct_and_each_seed_has_grpo():
    keys = [tuple(key.values()) for key in planned_runs(list(DESIGNS), candidates_everywhere=False)]
    assert len(set(keys)) == len(keys)
    assert all((task, "grpo", lr, seed) in keys for task, _, lr, seed in keys)


def test_a_seed_is_reported_at_the_learning_rate_that_was_best_on_the_others():
    responses = {(1.0, 0): 10, (1.0, 1): 50, (2.0, 0): 20, (2.0, 1): 40}
    records = [{"lr": lr, "seed": seed, "responses": n, "last_reward": 1} for (lr, seed), n in responses.items()]
    reported = better_credit_table.cross_validated(runs_frame(records, {"task": "lookup"}), [0, 1])
    assert reported["responses_to_target"].tolist() == [20, 50]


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
