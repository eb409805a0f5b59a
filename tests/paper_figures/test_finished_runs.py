"""`credit figures --draw`. tests/hosts does the same with runs of TRL and verl."""

import json
from importlib import import_module

import numpy as np
import pytest
import yaml

import credit
from credit.cli import main
from credit.paper_figures import NAMES
from tests.helpers import ROOT, share_of_even_ids

pytestmark = pytest.mark.integration
METHODS = {"GRPO": "grpo", "KTAE": "ktae(threshold=0.5)"}


def settings(model_folder):
    prompts = {"data": ["a b", "b c"], "eval_data": ["c a"], "prompts_per_step": 2, "group_size": 4}
    sizes = {"steps": 2, "eval_every": 1, "max_new_tokens": 5, "save_every": 0, "rollouts_every": 0}
    return {"model": str(model_folder), "reward": share_of_even_ids, **prompts, **sizes, "progress": False}


@pytest.fixture(scope="module")
def sweep(model_folder, tmp_path_factory):
    grid = {"method": {name: {"estimator": chain} for name, chain in METHODS.items()}, "lr": [1e-4, 3e-2]}
    return credit.sweep(
        base=settings(model_folder), grid=grid, seeds=3, workers=1, threads=1, out=tmp_path_factory.mktemp("runs")
    )


def folder_of(sweep, method, seed, lr=3e-2):
    runs = sweep.to_frame().set_index(["method", "seed", "lr"])
    return sweep.folder / runs["run"][method, seed, lr]


def named(sweep, *runs):
    return [word for run in runs for word in ("--method", run[0], str(folder_of(sweep, *run)))]


def draw(out, *words, figure="ktae_training"):
    return main(["figures", "--draw", figure, *words, "--out", str(out)])


def stored_curve(out, method):
    return json.loads((out / "data/ktae_training.json").read_text())["curves"][""][method]["eval/reward"]


def held_out_rewards(folder):
    return [row["reward"] for row in credit.load_run(folder).evaluations]


def test_a_sweep_is_drawn_at_each_methods_tuned_rate_without_the_tuning_seed(sweep, tmp_path):
    assert draw(tmp_path, "--sweep", str(sweep.folder)) == 0
    for method in METHODS:
        best_lr = max((1e-4, 3e-2), key=lambda lr: held_out_rewards(folder_of(sweep, method, 0, lr))[-1])
        expected = [held_out_rewards(folder_of(sweep, method, seed, best_lr)) for seed in (1, 2)]
        np.testing.assert_allclose(stored_curve(tmp_path, method)["seeds"], expected, atol=1e-3)
    page = (tmp_path / "README.md").read_text()
    assert "2 steps, 2 seeds. Learning rates, chosen on other seeds" in page
    assert "chain" not in page and "84,000" not in page
    assert (tmp_path / "images/ktae_training.pdf").exists()


def test_named_runs_are_paired_by_seed_and_cut_to_the_steps_that_all_have(sweep, model_folder, tmp_path):
    longer = credit.train(**settings(model_folder) | {"steps": 3}, estimator=METHODS["KTAE"], out=tmp_path / "longer")
    words = named(sweep, ("GRPO", 0), ("GRPO", 1), ("KTAE", 1))
    assert draw(tmp_path, *words, "--method", "KTAE", str(longer.folder)) == 0
    curve = stored_curve(tmp_path, "KTAE")
    assert curve["step"] == [0, 1, 2]
    expected = [held_out_rewards(longer.folder)[:3], held_out_rewards(folder_of(sweep, "KTAE", 1))]
    np.testing.assert_allclose(curve["seeds"], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("figure", "runs", "message"),
    [
        ("ktae_training", [("GRPO", 0), ("KTAE", 1)], "paired by seed"),
        ("ktae_training", [("GRPO", 0), ("GRPO", 0, 1e-4), ("KTAE", 0)], "several runs with one seed"),
        ("ktae_training", [("GRPO", 0), ("GRPO", 0)], "named twice"),
        ("tempo_training", [("GRPO", 0), ("KTAE", 0)], "compares ['TEMPO', 'GRPO', 'PPO']"),
        ("ktae_grid", [("GRPO", 0)], "not drawn from runs"),
        ("ktae_training", [], "either --sweep DIR or --method"),
    ],
)
def test_refusals_write_nothing(figure, runs, message, sweep, tmp_path, capsys):
    assert draw(tmp_path, *named(sweep, *runs), figure=figure) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_metric_that_was_not_logged_is_named(sweep, tmp_path, capsys):
    words = []
    for seed, method in enumerate(("sparse", "SHAP", "LIME")):
        words += ["--method", method, str(folder_of(sweep, ("GRPO", "KTAE")[seed % 2], 0, (1e-4, 3e-2)[seed // 2]))]
    assert draw(tmp_path, *words, figure="explained_training") == 1
    assert "draws value_loss, which these runs did not log" in capsys.readouterr().err


def test_a_search_is_drawn_from_its_folder_and_a_run_is_refused(sweep, model_folder, tmp_path, capsys):
    options = {"estimator": "mix(budget=16) | gae", "signals": ["shap"], "trials": 2, "random_trials": 1}
    trials = credit.search(**settings(model_folder), **options, out=tmp_path / "search")
    assert draw(tmp_path, "--method", "search", str(tmp_path / "search"), figure="explained_search") == 0
    data = json.loads((tmp_path / "data/explained_search.json").read_text())
    np.testing.assert_allclose(data["scores"], [[trial["score"] for trial in trials]], atol=1e-3)
    assert "fresh seeds" not in (tmp_path / "README.md").read_text()

    assert draw(tmp_path, *named(sweep, ("GRPO", 0)), figure="explained_search") == 1
    assert "not a finished search" in capsys.readouterr().err


def test_each_training_figure_has_a_config_at_the_papers_scale_with_its_methods():
    rows = [
        line.split("|") for line in (ROOT / "paper_figures/method.md").read_text().splitlines() if ".yaml` |" in line
    ]
    configs = {row[1].strip(" `"): row[2].strip(" `") for row in rows}
    scripts = {name: import_module(f"credit.paper_figures.{name}") for name in NAMES}
    assert set(configs) == {name for name, script in scripts.items() if hasattr(script, "METHODS")}
    assert (ROOT / "experiments/papers" / configs.pop("explained_search")).exists()  # it has no grid
    for name, config in configs.items():
        grid = yaml.safe_load((ROOT / "experiments/papers" / config).read_text())["grid"]
        assert set(scripts[name].METHODS) <= set(grid["method"]), name
