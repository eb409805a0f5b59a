"""Two real processes over gloo make the updates of one."""

import json

import pytest
import torch
from safetensors.torch import load_file

import credit
from credit import CreditError
from tests.distributed.cases import BATCHES, ON_CPUS, OURS, Drifting, in_two_processes, train_ours
from tests.helpers import PROMPTS, ROOT, python, saved_weights


def moments(folder):
    """Adam's first moments are the gradients themselves, scale and all, which its weights would hide."""
    return {key: value for key, value in load_file(folder / "checkpoint.safetensors").items() if "exp_avg/" in key}


@pytest.mark.integration
def test_two_processes_train_resume_and_fail_as_one_does(model_folder, tmp_path, caplog, subtests):
    both = tmp_path / "both"
    in_two_processes("-m", "tests.distributed.cases", "ours", model_folder, both)
    first, second = (json.loads((both / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    for name, changes in OURS.items():
        with subtests.test(name):
            assert first[name] == second[name]
            alone, shared = train_ours(model_folder, tmp_path / name, **changes), credit.load_run(both / name)
            assert any(row["grad_norm"] for row in alone.metrics)
            for step in (1, 2):
                assert torch.equal(alone.rollouts(step).response_ids, shared.rollouts(step).response_ids)
            torch.testing.assert_close(moments(shared.folder), moments(alone.folder), atol=2e-7, rtol=2e-4)
            for ours, theirs in zip(
                alone.metrics + alone.evaluations, shared.metrics + shared.evaluations, strict=True
            ):
                assert theirs | {"seconds": 0} == pytest.approx(ours | {"seconds": 0}, rel=1e-3, abs=1e-5)

    assert len(set(first["noisy"])) == 8
    with subtests.test("resuming"):
        whole = saved_weights(both / "stateful/model")
        torch.testing.assert_close(saved_weights(both / "resumed/model"), whole, rtol=0, atol=0)
        train_ours(model_folder, both / "handed_over", estimator=Drifting, resume=True)
        assert "had 2 processes and now has 1" in caplog.text
        torch.testing.assert_close(moments(both / "handed_over"), moments(both / "stateful"), atol=2e-7, rtol=2e-4)

    with subtests.test("each rank holds half of the state, and gets only that on resuming"):
        for ends in (first, second):
            assert ends["sharded"]["weights"] == first["whole"]["weights"]
            for size in ("held", "received"):
                assert ends["sharded"][size] / ends["whole"][size] == pytest.approx(0.5, abs=0.02)
        for name in ("sharded", "whole"):
            train_ours(
                model_folder,
                both / f"{name}-after-one",
                precision="bf16",
                resume=True,
                shard_optimizer=name == "sharded",
            )
        alone = [saved_weights(both / f"{name}-after-one/model") for name in ("sharded", "whole")]
        torch.testing.assert_close(*alone, rtol=0, atol=0)
        # In bf16 each micro-batch's gradient is rounded, and one process cuts a batch differently from two.
        in_two, before = saved_weights(both / "sharded/model"), saved_weights(model_folder)
        for name, weight in in_two.items():
            assert (alone[0][name] - weight).norm() < 0.05 * (weight - before[name]).norm()

    with subtests.test("a signal to one rank saves the shards of both"):
        for rank in (0, 1):
            for where, steps in {"reward": 1, "update": 2}.items():
                state = load_file(both / f"stopped-{rank}-{where}/checkpoint.safetensors")
                assert state.keys() == load_file(both / "unsharded/checkpoint.safetensors").keys()
                assert {int(value) for name, value in state.items() if name.startswith("step/")} == {steps}

    with subtests.test("failures reach every process"):
        for name, message in {
            "failed": "the grader is down",
            "taken": "already exists",
            "unlike": "different prompts or starting weights",
            "dpo": "runs in one process",
        }.items():
            assert message in first[name]
            assert message in second[name]
        assert len(credit.load_run(both / "failed").metrics) == 1
        assert (both / "failed/checkpoint.safetensors").exists()


@pytest.mark.slow
def test_curricula_buffers_and_scorers_are_the_same_in_two_processes_and_resume(model_folder, tmp_path, subtests):
    both = tmp_path / "both"
    in_two_processes("-m", "tests.distributed.cases", "batches", model_folder, both)
    first, second = (json.loads((both / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    for name, changes in BATCHES.items():
        with subtests.test(name):
            assert first[name] == second[name]
            whole, resumed = (load_file(both / run / "checkpoint.safetensors") for run in (name, f"{name}-resumed"))
            torch.testing.assert_close(resumed, whole, rtol=0, atol=0, equal_nan=True)
            alone = train_ours(model_folder, tmp_path / name, steps=3, **changes)
            assert torch.equal(alone.rollouts(3).response_ids, credit.load_run(both / name).rollouts(3).response_ids)
            torch.testing.assert_close(moments(both / name), moments(alone.folder), atol=2e-6, rtol=2e-3)


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"])
def test_sharding_is_refused_with_a_pointer_to_trl(variable, settings, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "true")
    with pytest.raises(CreditError, match=r"credit\.trl\.GRPOTrainer"):
        credit.train(out=tmp_path / "run", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_command_line_under_each_launcher(launcher, model_folder, tmp_path):
    (tmp_path / "prompts.csv").write_text("\n".join(["prompt", *PROMPTS]))
    words = [f"model={model_folder}", f"data={tmp_path / 'prompts.csv'}", "steps=2", "max_new_tokens=4"]
    command = [
        "-m",
        "credit",
        "train",
        *words,
        f"reward={ROOT}/tests/helpers.py:share_of_even_ids",
        "--out",
        tmp_path / "run",
    ]
    if launcher == "torchrun":
        done = in_two_processes(*command)
    else:
        options = ["--multi_gpu", "--num_processes=2", "--main_process_port=0"]
        done = python("-m", "accelerate.commands.launch", *options, *command, **ON_CPUS)
    assert done.stdout.count("The run is in") == 1, done.stderr
    assert "processes: 2" in (tmp_path / "run/config.yaml").read_text()
