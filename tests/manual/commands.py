"""Runs the manual's commands in this process. Those that cannot run here are listed in `CANNOT_RUN`."""

import io
import re
import shlex
import subprocess
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import credit
from credit.cli import main
from tests.helpers import ROOT
from tests.manual.stand_ins import train_missing_runs


def run(words):
    """Run one command in the working directory, or else the check that takes its place."""
    for pattern, check in CANNOT_RUN.items():
        if re.match(pattern, shlex.join(words)):
            check(words)
            return
    assert words[0] == "credit", f"Nothing runs or checks: {shlex.join(words)}"
    if words[-2:-1] == [">"]:
        with redirect_stdout(io.StringIO()) as printed:
            run(words[:-2])
        Path(words[-1]).write_text(printed.getvalue())
        return
    words = [re.sub(r"^teacher=\w+/[\w.-]+$", "teacher=TEACHER", word) for word in words]
    train_missing_runs(words, Path.cwd())
    assert main([*words[1:], "--traceback"]) == 0, shlex.join(words)


def _torchrun(words):
    """torchrun's own parser reads the line, and the command runs as one process. tests/distributed starts several."""
    from torch.distributed.run import get_args_parser

    launch = get_args_parser().parse_args(words[1:])
    assert launch.module
    run([launch.training_script, *launch.training_script_args])


def _vllm(words):
    """The command runs with the built-in sampler. `make test-vllm` trains with vLLM's."""
    run([word for word in words if not word.startswith(("sampler=", "vllm_kwargs"))])


def _slurm(words):
    """The commands in the file that the job array reads are run in turn."""
    (file,) = set(re.findall(r"\w+\.txt", shlex.join(words)))
    lines = Path(file).read_text().splitlines()
    assert lines
    for line in lines:
        assert main([*shlex.split(line)[1:], "--traceback"]) == 0


def _verl(words):
    """The chain is built, and the example that `make test-verl` gives to verl has the same keys."""
    overrides = dict(word.split("=", 1) for word in words if "=" in word)
    credit.Chain(overrides["+credit.estimator"].strip("'"))
    example = (ROOT / "examples/verl_8_gpus.sh").read_text()
    assert [key for key in overrides if f"{key}=" not in example] == []


def _pip(words):
    """The package has that name and those extras. Another test installs its wheel."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    name, extras = re.match(r"([\w-]+)(?:\[(.*)\])?", words[2]).groups(default="")
    assert name in (project["name"], "git")
    assert set(re.findall(r"\w+", extras)) <= set(project["optional-dependencies"])


def _make(words):
    """make says what it would do, and of that the `credit` commands are run. The rest installs or runs these tests."""
    recipe = subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    for line in re.findall(r"^\.venv/bin/(credit .*)", recipe, re.MULTILINE):
        run(shlex.split(line))


# By how the command begins, what is checked in its place.
CANNOT_RUN = {
    "torchrun ": _torchrun,
    "credit train .* sampler=vllm": _vllm,
    "sbatch ": _slurm,
    "python -m verl.trainer.main_ppo ": _verl,
    "pip install ": _pip,
    "make ": _make,
}
