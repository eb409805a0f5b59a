"""Whatever a reward function does, the run stays correct or ends with a clear error."""

import asyncio
import os
import sys
import time

import pytest
import torch

import credit
from credit import CreditError
from tests.helpers import saved_weights, share_of_even_ids


def misbehaving(action, from_step=0):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step >= from_step:
            action()
        return share_of_even_ids(completion_ids)

    return reward


@pytest.mark.parametrize("leave", [sys.exit, lambda: os._exit(0)])
def test_ending_the_process_is_an_error_and_the_run_is_saved(leave, settings, tmp_path):
    with pytest.raises(CreditError, match="tried to end the process"):
        credit.train(**settings | {"reward": misbehaving(leave, from_step=2)}, out=tmp_path)
    resumed = credit.train(**settings | {"reward": misbehaving(leave, from_step=3)}, out=tmp_path, resume=True)
    assert len(resumed.metrics) == 3


def test_changes_to_the_arguments_reach_neither_later_steps_nor_the_caller(settings, tmp_path):
    data = [{"prompt": "a b", "tests": list(range(20))}]

    def pops(completions, tests, completion_ids):
        rewards = [float(len(cell)) for cell in tests]
        for cell, ids in zip(tests, completion_ids, strict=True):
            cell.pop()
            ids.clear()
        return rewards

    run = credit.train(**settings | {"data": data, "reward": pops}, out=tmp_path)
    assert [row["reward"] for row in run.metrics] == [20, 20, 20]
    assert data[0]["tests"] == list(range(20))


def test_changes_to_the_process_are_undone(settings, tmp_path, monkeypatch):
    def disturb():
        os.chdir(tmp_path / "elsewhere")
        os.replace = None
        sys.stdout = None
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    credit.train(**settings, out="calm")
    credit.train(**settings | {"reward": misbehaving(disturb)}, out="disturbed")
    torch.testing.assert_close(saved_weights("disturbed/model"), saved_weights("calm/model"), rtol=0, atol=0)


async def hangs_async(completions):
    await asyncio.sleep(600)


def hangs_and_swallows_errors(completions):
    for _ in range(600):
        try:
            time.sleep(1)
        except Exception:
            continue


@pytest.mark.parametrize("reward", [hangs_async, hangs_and_swallows_errors])
def test_a_time_limit(reward, settings, tmp_path):
    with pytest.raises(CreditError, match=r"no answer within 0\.2 seconds\nRaise reward_timeout"):
        credit.train(**settings | {"reward": reward}, reward_timeout=0.2, out=tmp_path)


def test_a_column_from_log_extra_can_be_read_by_a_stage(settings, tmp_path):
    def reward(completion_ids, log_extra):
        log_extra("length", [len(ids) for ids in completion_ids])
        return share_of_even_ids(completion_ids)

    @credit.stage("baseline", needs_columns="length", logged="summed_length")
    def by_length(rollouts, so_far):
        lengths = so_far.totals.new_tensor(rollouts.columns["length"])
        return credit.Output(lengths, details={"summed_length": lengths})

    run = credit.train(**settings | {"reward": reward, "steps": 1}, estimator=by_length, out=tmp_path)
    assert run.credit(1).advantages[:, 0].tolist() == run.rollouts(1).response_lengths.tolist()
    assert run.metrics[0]["summed_length"] == run.metrics[0]["tokens"]
