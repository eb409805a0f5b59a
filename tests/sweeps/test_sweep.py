import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import yaml

import credit
from credit import CreditError
from credit.cli import main
from tests.helpers import PROMPTS, ROOT, python

REWARD = """
import time

def even(completion_ids):
    time.sleep(0.02)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""
GRID = {"estimator": ["grpo", "tempo", "gae", "entropy_forks | shuffle"], "lr": ["1e-3", "1e-2"], "seed": [0, 1, 2]}


@pytest.fixture
def sweep_file(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(REWARD)
    (tmp_path / "data.csv").write_text("\n".join(["prompt", *PROMPTS]))
    base = {"model": str(model_folder), "data": "data.csv", "reward": "my.py:even", "held_out": 2, "steps": 6}
    base |= {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 5, "save_every": 2, "device": "cpu"}
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump({"base": base, "grid": GRID}, sort_keys=False))
    return tmp_path / "grid.yaml"


def finished(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/report.html")}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["locally", "on-ray"])
def test_a_sweep_killed_halfway_gives_the_table_of_one_that_was_not(sweep_file, tmp_path, flags):
    whole = credit.sweep(sweep_file, out="whole", workers=2, threads=1)
    assert list(whole.status.values()) == ["finished"] * 24
    arguments = ["-m", "credit", "sweep", sweep_file, "--out", "cut", "--workers", "2", "--threads", "1"]
    out = tmp_path / "cut"
    with subprocess.Popen([sys.executable, *arguments, *flags], env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        while len(finished(out)) < 12 or len(list(out.glob("*/checkpoint.safetensors"))) == len(finished(out)):
            assert process.poll() is None
            time.sleep(0.01)
        family = psutil.Process(process.pid).children(recursive=True)
        agents = [member for member in family if "Agent" in member.name()]  # Ray's, which linger but run no jobs
        family = [member for member in family if member not in agents]
        process.send_signal(signal.SIGKILL)
    for _ in range(600):
        with suppress(psutil.NoSuchProcess):
            family = [member for member in family if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]
        if not family:
            break
        time.sleep(0.1)
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    assert not family, "workers outlived their sweep"
    before = finished(out)
    assert len(before) < 24

    done = python(*arguments, *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert before.items() <= finished(out).items(), "a finished run was repeated"
    cut = credit.load_sweep(out)
    pd.testing.assert_frame_equal(
        whole.metrics().drop(columns="seconds"), cut.metrics().drop(columns="seconds"), check_exact=True
    )
    assert cut.report().csv() == whole.report().csv()
    assert len(cut.report().table) == 4


@pytest.mark.slow
@pytest.mark.parametrize("ray", [False, True], ids=["locally", "on-ray"])
def test_a_notebooks_stage_is_swept_its_costs_counted_and_failures_stop_nothing_else(settings, tmp_path, ray):
    fixed = tmp_path / "fixed"

    @credit.stage("modifier", needs_models=["policy", "reward"])
    def costly(rollouts, so_far, policy, reward, fault: str = ""):
        if fault and not fixed.exists():
            os._exit(1) if fault == "dies" else 1 / 0
        policy.sample(["a"], len(rollouts) // 2, reward, max_new_tokens=2)
        return so_far.advantages

    def even(completion_ids):
        return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

    estimators = ["costly(fault=dies)", costly(fault="raises"), "grpo", "tempo | costly"]
    arguments = {"base": settings | {"reward": even}, "grid": {"estimator": estimators}, "out": tmp_path / "sweep"}
    sweep = credit.sweep(**arguments, workers=1, threads=1, ray=ray)
    assert list(sweep.status.values()) == ["failed", "failed", "finished", "finished"]
    died, raised = sweep.failed.values()
    assert "process died" in died
    assert "costly failed: ZeroDivisionError" in raised
    table = sweep.report(baseline="grpo").table
    assert table["verdict"].tolist() == ["incomplete", "incomplete", "baseline", "too few seeds"]
    assert table[["extra_samples", "reward_calls"]][2:].values.tolist() == [[0, 1], [0.5, 1.5]]

    fixed.touch()
    before = finished(tmp_path / "sweep")
    assert not credit.sweep(**arguments, workers=1, threads=1, ray=ray).failed
    assert before.items() < finished(tmp_path / "sweep").items()
    with pytest.raises(CreditError, match=r"lr was 0\.001 and is now 0\.5"):
        credit.sweep(**arguments | {"base": arguments["base"] | {"lr": 0.5}})


def test_a_dry_run_lists_the_runs_and_writes_nothing(sweep_file, capsys):
    assert main(["sweep", str(sweep_file), "--dry-run"]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert len(listed) == 25
    assert listed[1].startswith("waiting  estimator=grpo, lr=0.01, seed=0")
    assert not (sweep_file.parent / "runs").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  lr:", "  lrr:", "Unknown setting 'lrr'"),
        ("- 1e-2", "- fast", "lr=fast.*must be a number"),
        ("- 1e-2", "- 0.001", "twice"),
        ("- gae", "- shap | grpo", "undoes shap"),
        ("- gae", "- rto", "set dpo=DIR"),
        ("grid:", "grids:", "Did you mean 'grid'"),
        ("grid:", "grid:\n  steps: [1]", "steps is in both"),
        ("grid:", "grid:\n  epochs: 2", "epochs must be a list"),
        ("grid:", "grid:\n  lr: [1]", "sets lr more than once"),
        ("grid:", "seeds: 2\ngrid:", "both seeds and a seed"),
        ("grid:", f"grid:\n  epochs: {list(range(1, 500))}", "11,976 runs"),
        ("data.csv", "gone.csv", "gone.csv does not exist"),
        ("my.py:even", "my.py:odd", "Unknown name in my.py: 'odd'"),
    ],
)
def test_a_bad_sweep_fails_before_any_run_starts(sweep_file, old, new, message):
    assert old in sweep_file.read_text()
    sweep_file.write_text(sweep_file.read_text().replace(old, new))
    with pytest.raises(CreditError, match=message):
        credit.sweep(sweep_file)
    assert not (sweep_file.parent / "runs").exists()
