"""Files of format 1 that other tests do not open."""

import shutil

import pytest

import credit
from tests.helpers import ROOT, close


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "stored"))


def test_episodes_keep_their_turns_and_annotations():
    episodes = credit.Rollouts.load(ROOT / "tests/stored/episodes-v1.parquet")
    assert episodes.signals["advantages"].any()
    close(credit.estimate(episodes, "gigpo").advantages, episodes.signals["advantages"])
    assert episodes.columns["annotations"][0] == [{"phrases": [["a", 1.0]]}]


def test_a_dpo_run_serves_and_goes_on(stored):
    rollouts = credit.load_run("run").rollouts()
    assert credit.estimate(rollouts, "dpo_reward", dpo="dpo", reference="start").details["dpo_reward"].any()
    before = credit.load_run("dpo").metrics
    assert credit.train_dpo(out="dpo", resume=True, steps=3).metrics[:-1] == before


def test_a_search_trains_its_best_and_goes_on(stored):
    assert credit.train("search/best.yaml", out="best").settings["estimator"].startswith("mix(budget=8, lime=")
    assert [row["trial"] for row in credit.search(out="search", resume=True, trials=2)] == [1, 2]
