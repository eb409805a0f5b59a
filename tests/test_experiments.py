"""Scripts beyond the manual's commands run, at sizes too small to mean anything."""

import json

import pytest

from tests.helpers import ROOT, python

pytestmark = pytest.mark.slow


def results(tmp_path, *arguments):
    done = python("-m", *arguments, "--out", tmp_path / "results.json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((tmp_path / "results.json").read_text())


def test_the_head_benchmarks_implementations_agree(tmp_path):
    head = results(tmp_path, "experiments.head_benchmark", "--size", "small")
    from_hidden = next(result for name, result in head.items() if name.startswith("width"))
    assert from_hidden["token_stats"]["gradient_difference"] < 0.02
    assert from_hidden["trl"]["gradient_difference"] < 0.02


def test_the_step_benchmark_refuses_a_folder_that_is_no_checkout(tmp_path):
    done = python("-m", "experiments.step_benchmark", "tiny", "--against", tmp_path, "--out", tmp_path / "out.json")
    assert done.returncode != 0
    assert "is not a checkout" in done.stderr


def test_sweeping_ones_own_estimator(tmp_path):
    done = python("-m", "experiments.own_estimator", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "hesitant | shuffle" in done.stdout


def test_the_cost_of_the_ground_truth(tmp_path):
    chain = results(tmp_path, "experiments.truth_cost", "chain")["chain"]
    assert chain["adaptive"]["slope_on_truth"] == pytest.approx(1, abs=0.2)


def test_every_script_imports():
    modules = [f"experiments.{file.stem}" for file in (ROOT / "experiments").glob("*.py")]
    done = python("-c", f"import {', '.join(modules)}")
    assert done.returncode == 0, done.stderr
