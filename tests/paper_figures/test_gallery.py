import json

import numpy as np
import pytest
import yaml

from credit.cli import main
from credit.paper_figures import NAMES
from credit.paper_figures.common import TINY_MODEL
from credit.paper_figures.key_tokens import SHARES, shares_held
from tests.helpers import ROOT

FOLDER = ROOT / "paper_figures"


@pytest.mark.integration
def test_redrawing_gives_every_figure_and_the_committed_gallery(tmp_path):
    assert main(["figures", "--out", str(tmp_path)]) == 0
    files = sorted(f"{name}.{form}" for name in NAMES for form in ("pdf", "png"))
    for folder in (tmp_path, FOLDER):
        assert sorted(file.name for file in (folder / "images").iterdir()) == files
    assert (tmp_path / "README.md").read_text() == (FOLDER / "README.md").read_text()
    assert {file.stem for file in FOLDER.glob("*.py") if "def judge(data" in file.read_text()} == set(NAMES)


def test_recomputing_an_analysis_figure_with_another_model_and_other_questions(tmp_path, capsys):
    from tests.helpers import tiny_model
    from tests.scorers import trained_tokenizer

    tokenizer = trained_tokenizer("bytes")
    tiny_model("gpt2", vocab_size=len(tokenizer), eos_token_id=None).save_pretrained(tmp_path / "mine")
    tokenizer.save_pretrained(tmp_path / "mine")
    (tmp_path / "questions.csv").write_text("question,answer\nOne and one?,2\nTwo and two?,4\n")
    options = {"model": tmp_path / "mine", "data": tmp_path / "questions.csv", "out": tmp_path / "out"}
    arguments = [f"--{key}={value}" for key, value in options.items()]
    assert (
        main(["figures", "--recompute", "entropy_histogram", "--recompute", "preplan_peaks", "--small", *arguments])
        == 0
    )
    assert len(json.loads((tmp_path / "out/data/preplan_peaks.json").read_text())["entropy"]) == 2
    data = json.loads((tmp_path / "out/data/entropy_histogram.json").read_text())
    assert data["model"] == "mine"
    assert data["certain"] == [0, 0]  # random weights are never certain
    assert 0 < sum(data["counts"]) <= 2 * 40
    assert (
        "| 0% | 43% | undecided: too few prompts, all with the same effect |"
        in (tmp_path / "out/README.md").read_text()
    )
    assert len(list((tmp_path / "out/images").iterdir())) == 4


@pytest.mark.slow
def test_recomputing_a_training_figure(tmp_path):
    assert main(["figures", "--recompute", "ktae_training", "--small", "steps=3", "--out", str(tmp_path)]) == 0
    data = json.loads((tmp_path / "data/ktae_training.json").read_text())
    assert data["curves"][""]["KTAE"]["length"]["step"] == [1, 2, 3]
    page = (tmp_path / "README.md").read_text()
    assert "3 steps, 2 seeds" in page
    assert f"| KTAE trains better than GRPO | {TINY_MODEL} |" in page  # alone, it has its row in the opening table


@pytest.mark.slow
def test_a_search_is_confirmed_on_seeds_that_no_search_used(tmp_path):
    runs = tmp_path / "runs"
    assert (
        main(["figures", "--recompute", "explained_search", "--small", "--runs", str(runs), "--out", str(tmp_path)])
        == 0
    )

    def seeds_of(pattern):
        return [yaml.safe_load(file.read_text())["seed"] for file in sorted(runs.glob(f"{pattern}/config.yaml"))]

    fresh_seeds = seeds_of("search-*-best-*")
    assert fresh_seeds == seeds_of("search-*-sparse-*")
    assert len(set(fresh_seeds)) == 6
    assert set(seeds_of("search-*/trial-*")) == {0, 1}
    assert min(fresh_seeds) > 1
    assert len(json.loads((tmp_path / "data/explained_search.json").read_text())["confirmed_gains"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recompute", "abc_rewards"], "Did you mean 'abc_reward'"),
        (["--recompute", "abc_reward", "--small"], "--out DIR"),
        (["--model", "mine"], "Name a figure"),
        (["abc_reward"], "Write --recompute NAME"),
        (["--recompute", "thr_density", "--threshold", "0"], "--rollouts FILE"),
    ],
)
def test_refusals(arguments, message, capsys):
    assert main(["figures", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_share_of_the_true_credit_that_the_top_tokens_hold():
    squared_credit = np.zeros(20)
    squared_credit[[3, 7]] = [0.3, 0.1]
    assert shares_held(squared_credit, squared_credit) == pytest.approx([0.75, 1, 1, 1, 1, 1])
    assert shares_held(-squared_credit, squared_credit) == pytest.approx([0] * len(SHARES))
    assert shares_held(np.ones(20), squared_credit) == pytest.approx(SHARES), "a signal that says nothing is at chance"
