"""The benchmarks run, at sizes too small to mean anything."""

import json

import pytest

from tests.helpers import python

pytestmark = pytest.mark.slow


def results(tmp_path, *arguments):
    done = python("-m", *arguments, "--out", tmp_path / "results.json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((tmp_path / "results.json").read_text())


def test_the_gpu_check_and_its_contenders_agree(tmp_path):
    head = results(tmp_path, "experiments.gpu_check", "--seconds", "3600")["benchmark"]["results"]
    race = next(part for name, part in head.items() if name.startswith("width"))
    assert race["token_stats"]["gradient_difference"] < 0.02
    assert race["trl"]["gradient_difference"] < 0.02


def test_the_step_benchmark(tmp_path):
    tiny = results(tmp_path, "experiments.step_benchmark", "tiny", "--trl-splits", "4")["tiny"]
    assert len(tiny["ours"]["each_step"]) == len(tiny["trl_by_micro_batches"]["4"]["each_step"]) == 3


def test_sweeping_ones_own_estimator(tmp_path):
    done = python("-m", "experiments.own_estimator", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "hesitant | shuffle" in done.stdout


def test_the_costs_of_reading_a_model(tmp_path, model_folder):
    costs = results(tmp_path, "experiments.model_costs", "--model", model_folder, "--tokens", "16")
    assert costs["thr"]["forward_passes"] > 0


def test_a_real_model_annotates(tmp_path):
    done = python("-m", "experiments.sentence_annotator", "--steps", "1", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Held-out reward" in done.stdout
