import logging
import shutil
import subprocess
import sys

import pytest
import yaml

from credit.cli import main
from credit.planning.plan import make_plan
from tests.helpers import ROOT, python

USER_CODE = """
import credit
def length(completions, **kwargs): return [len(text) for text in completions]
def raises(**kwargs): raise RuntimeError("the grader is down")
def short(**kwargs): return [1.0]
def reads_solution(completions, solution, **kwargs): return [0] * len(completions)
@credit.stage("modifier", needs=["saliency"])
def salient(rollouts, so_far): return so_far.advantages
@credit.stage("modifier")
def halved(rollouts, so_far): return so_far.advantages / 2
"""


@pytest.fixture
def command(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("credit"), "handlers", [])
    (tmp_path / "my.py").write_text(USER_CODE)
    (tmp_path / "data.csv").write_text("prompt,answer\na b,1\nc,2\n")
    base = {"model": model_folder, "data": "data.csv", "reward": "my.py:length", "steps": 2, "max_new_tokens": 4}
    return lambda **changes: ["train", *(f"{key}={value}" for key, value in (base | changes).items()), "--out", "run"]


def test_a_run_from_the_users_files_and_again_from_its_own_config(command, tmp_path, capsys):
    assert main([*command(estimator="tempo | my.py:halved", objective="clip(eps_high=0.28)"), "lr=1e-4"]) == 0
    assert "kernels: " in capsys.readouterr().err
    assert main(["train", "run/config.yaml", "--out", "again"]) == 0
    first, second = (yaml.safe_load((tmp_path / name / "config.yaml").read_text()) for name in ("run", "again"))
    assert first == second
    assert (first["lr"], first["eps_high"], first["about"]["chain"]) == (1e-4, 0.28, "tempo | halved")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"estimator": "tempoo"}, "Did you mean 'tempo'"),
        ({"stpes": 3}, "Did you mean 'steps'"),
        ({"num_generations": 3}, "ours is group_size"),
        ({"actor_rollout_ref.rollout.n": 3}, "our names for verl's"),
        ({"reward": "math_anwser"}, "Did you mean 'math_answer'"),
        ({"warm_restarts": 3}, "Unknown setting 'warm_restarts'. `credit train --help` lists them all."),
        ({"kl_coeff": 0.1}, "Did you mean 'kl_coef'"),
        ({"recipe": "dapo", "objective": "sapo"}, "recipe=dapo sets dual_clip"),
        ({"prompts_per_step": 10**8}, "over the limit"),
        ({"steps": "many"}, "steps must be a whole number"),
        ({"steps": 0}, "steps must be above 0"),
        ({"lr": "inf"}, "lr must be"),
        ({"disable": "packin"}, "'packing'"),
        ({"device": "cuda:99"}, "device"),
        ({"task": "chian"}, "Did you mean 'chain'"),
        ({"estimator": "my.py:salient"}, "needs the signal 'saliency'"),
        ({"estimator": "my.py:length"}, "@credit.stage"),
        ({"estimator": "ktae"}, "threshold"),
        ({"prompt_column": "question"}, "no column 'question'"),
        ({"reward": "my.py:reads_solution"}, "takes 'solution'"),
        ({"reward": "my.py:raises"}, "the grader is down"),
        ({"reward": "my.py:short"}, "returned 1 values for 64"),
        ({"reward": "my.py:lenght"}, "Did you mean 'length'"),
        ({"reward": ""}, "how responses are scored"),
        ({"max_new_tokens": 255}, "too long"),
        ({"data": "absent.csv"}, "does not exist"),
        ({"model": "."}, "Cannot load the model"),
        ({"eval_every": 5}, "needs held-out prompts"),
    ],
    ids=str,
)
def test_bad_input_gives_one_message_and_leaves_nothing_behind(command, changes, message, tmp_path, capsys):
    assert main(command(**changes)) == 1
    errors = capsys.readouterr().err
    assert message in errors.partition("error: ")[2]
    assert "Traceback" not in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.integration
def test_the_exit_status_reaches_the_shell(command, tmp_path):
    result = python("-m", "credit", *command(reward="my.py:raises"), cwd=tmp_path)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "error: The reward function raises failed" in result.stderr


def test_a_config_file_sits_between_the_preset_and_the_overrides(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "\ufeffpreset: chain\r\nlr: 1e-3\r\nsteps: 7\r\nfillers: 3\r\naggregation: constant\r\n"
    )
    plan = make_plan(tmp_path / "a.yaml", {"steps": "9"})
    assert (plan.config.lr, plan.config.steps, plan.task.fillers, plan.objective.max_length) == (1e-3, 9, 3, 13)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a\n", "key: value"),
        ("lr: [1\n", "as YAML"),
        ("lr: 1\nlr: 2\n", "more than once"),
        ("format_version: 2\n", "Upgrade"),
        ("lr: !!python/name:os.getpid\n", "as YAML"),
        ("steps: 2\n", "Say what to train on"),
    ],
)
def test_bad_config_files(text, message, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text(text)
    assert main(["train", str(tmp_path / "a.yaml"), "--out", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err


def test_methods_lists_each_estimator_with_its_evidence(capsys):
    assert main(["methods"]) == 0
    assert "arXiv 2509.18314; matches the authors' code" in capsys.readouterr().out


@pytest.mark.slow
def test_a_reader_that_stops_early_causes_no_message():
    command = [sys.executable, "-m", "credit", "methods"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(source, tmp_path):
    package = f"git+file://{ROOT}"
    if source == "wheel":
        generated = shutil.ignore_patterns(".*", "runs", "build", "site", "*.egg-info")

        def ignore(folder, names):
            return generated(folder, names) if folder == str(ROOT) else ()

        shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignore)
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "source"], check=True)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package], check=True)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "credit", "token_credit"}
    where = python("-c", "import credit.kernels.head as head; print(head.__file__)", cwd=tmp_path, PYTHONPATH=str(site))
    assert where.stdout.startswith(str(site))
    result = python(site / "bin/credit", "train", "chain", "steps=3", cwd=tmp_path, PYTHONPATH=str(site))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "runs/chain-1/model/model.safetensors").exists()

    python(site / "bin/credit", "train", "chain", "steps=3", "estimator=ktae", cwd=tmp_path, PYTHONPATH=str(site))
    words = ["--draw", "ktae_training", "--method", "GRPO", "runs/chain-1", "--method", "KTAE", "runs/chain-2"]
    result = python(site / "bin/credit", "figures", *words, "--out", "mine", cwd=tmp_path, PYTHONPATH=str(site))
    assert (tmp_path / "mine/images/ktae_training.pdf").exists(), result.stderr
    words = ["thr_density", "--rollouts", "runs/chain-1", "--model", "runs/chain-1/model", "--out", "mine"]
    result = python(site / "bin/credit", "figures", *words, cwd=tmp_path, PYTHONPATH=str(site))
    assert (tmp_path / "mine/images/thr_density.pdf").exists(), result.stderr
