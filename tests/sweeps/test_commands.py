"""`credit sweep --commands`, whose lines a scheduler runs."""

import shlex

import pytest
import yaml

import credit
from credit.cli import main
from tests.helpers import PROMPTS, ROOT


@pytest.mark.slow
def test_the_commands_make_the_sweep_that_workers_would(model_folder, tmp_path, capsys):
    reward = f"{ROOT}/tests/helpers.py:share_of_even_ids"
    base = {
        "model": str(model_folder),
        "data": PROMPTS,
        "reward": reward,
        "steps": 2,
        "max_new_tokens": 6,
        "lr": "1e-3",
    }
    file = tmp_path / "grid.yaml"
    file.write_text(
        yaml.safe_dump({"base": base, "grid": {"estimator": ["grpo", "tempo | entropy_forks(top_ratio=0.5)"]}})
    )
    out = tmp_path / "my runs"

    def commands():
        capsys.readouterr()
        assert main(["sweep", str(file), "--out", str(out), "--commands"]) == 0
        return capsys.readouterr().out.splitlines()

    first, second = commands()
    assert main(shlex.split(first)[1:]) == 0
    assert commands() == [second]
    for _ in range(2):  # as when a job is queued again
        assert main(shlex.split(second)[1:]) == 0
    assert commands() == []

    by_workers = credit.sweep(file, out=tmp_path / "workers", workers=1, threads=1).to_frame()
    by_commands = credit.load_sweep(out).to_frame()
    assert by_commands[["run", "status"]].equals(by_workers[["run", "status"]])
    assert by_commands["grad_norm"].tolist() == pytest.approx(by_workers["grad_norm"].tolist(), rel=1e-4)
    assert main(["sweep", str(file), "--commands", "--workers", "2"]) != 0
