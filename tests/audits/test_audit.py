import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import credit
from credit import CreditError
from credit.audits import cosines
from credit.audits.gradient_audit import GradientAudit
from credit.audits.results import read_rows
from credit.cli import main
from credit.training.run import steps_to_reach
from tests.helpers import PROMPTS, ROOT, saved_weights

CONTROLS = ["grpo", "oracle", "random_mask", "reward_blind"]


@credit.stage("modifier")
def sign_flipped(rollouts, so_far):
    return -so_far.advantages


@pytest.fixture
def quick(settings):
    """Any model and reward, so the oracle is sampled."""
    return {key: value for key, value in settings.items() if key != "steps"} | {"batches": 3, "samples": 8}


def test_the_audit_exposes_a_sign_flipped_and_a_shuffled_estimator(tmp_path):
    audit = credit.audit([sign_flipped, "oracle | shuffle"], "chain", batches=16, progress=False)
    table = audit.table.set_index("estimator")
    assert list(table.index) == [*CONTROLS, "sign_flipped", "oracle | shuffle"]
    grpo, oracle, _, blind, flipped, shuffled = (row for _, row in table.iterrows())
    assert flipped["batch_cosine"] == pytest.approx(-grpo["batch_cosine"])
    assert flipped["mean_cosine_high"] < -0.5
    assert flipped["auroc"] == grpo["auroc"]  # which is why AUROC is not to be trusted
    assert shuffled["over_grpo_high"] < 0 < grpo["batch_cosine_low"]
    assert shuffled["batch_cosine_high"] < oracle["batch_cosine_low"]
    assert min(grpo["limit_cosine"], oracle["limit_cosine"], grpo["gradient_reliability"]) > 0.9
    assert blind["limit_cosine_high"] < 0.9
    assert blind["correlation"] > grpo["correlation"]
    assert oracle["correlation"] == pytest.approx(1)
    assert list(audit.compare("sign_flipped").credits) == ["oracle", "sign_flipped"]
    for suffix in ("md", "tex", "html", "png"):
        audit.save(tmp_path / f"audit.{suffix}")
    assert "reward_blind" in (tmp_path / "audit.md").read_text()


def test_any_model_and_reward_with_costs_and_stages_that_learn_and_the_policy_left_alone(quick):
    policy = credit.Policy.load(quick["model"])
    before = {name: weight.clone() for name, weight in policy.model.state_dict().items()}
    audit = credit.audit(["gae", "counterfactual(edits=1)", "probe"], **quick | {"model": policy, "critic": "shared"})
    table = audit.table.set_index("estimator")
    assert table.loc["oracle", "extra_samples"] > 8
    assert 0 < table.loc["oracle", "oracle_reliability"] < 1
    assert table.loc["probe", ["extra_samples", "reward_calls"]].tolist() == [0, 1]
    assert 1.5 < table.loc["counterfactual(edits=1)", "reward_calls"] <= 2
    assert audit.credits["gae"].rollouts.signals["values"].max() > 0.2  # the critic had its warm-up
    assert "The oracle is sampled" in str(audit)
    torch.testing.assert_close(policy.model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in policy.model.parameters())


def test_cosines_tell_noise_from_bias():
    generator, truth, aside = torch.Generator().manual_seed(0), torch.eye(2000)[0], torch.eye(2000)[1]

    def noisy(mean, count, noise):
        return mean + noise * torch.randn(count, 2000, generator=generator) / 2000**0.5

    halves = noisy(truth, 2, 0.5)
    assert cosines.batch_cosines(noisy(truth, 48, 4), halves).mean() == pytest.approx(17**-0.5 / 1.06, abs=0.02)
    mean, limit = cosines.pooled_cosines(noisy(truth, 48, 4), halves)
    assert mean[2] < 0.9 < 0.95 < limit[0]
    mean, limit = cosines.pooled_cosines(noisy(0.6 * truth + 0.8 * aside, 48, 2), halves)
    assert limit[1] - 0.02 < 0.6 < limit[2] + 0.02 < 0.7
    mean, limit = cosines.pooled_cosines(torch.zeros(5, 2000), halves)
    assert mean == (0, 0, 0)
    assert np.isnan(limit).all()


def test_a_sketch_keeps_the_cosine_of_long_gradients():
    first, other = torch.randn(2, 3 * cosines.SKETCH + 5, generator=torch.Generator().manual_seed(0)) + 1
    short = [cosines.sketch(each.chunk(3)) for each in (first, other)]
    assert len(short[0]) == cosines.SKETCH
    assert abs(torch.cosine_similarity(*short, 0) - torch.cosine_similarity(first, other, 0)) < 0.01


@pytest.fixture
def command(quick, tmp_path):
    (tmp_path / "prompts.csv").write_text("\n".join(["prompt", *PROMPTS]))
    words = quick | {"data": tmp_path / "prompts.csv", "reward": f"{ROOT}/tests/helpers.py:share_of_even_ids"}
    return lambda *more: main(["audit", *map(str, more), *(f"{key}={value}" for key, value in words.items())])


def test_adding_to_a_file_makes_only_the_missing_rows(command, tmp_path, monkeypatch, capsys):
    file, read, plain = tmp_path / "rows.csv", [], GradientAudit.read
    monkeypatch.setattr(GradientAudit, "read", lambda self, plan, name: read.append(name) or plain(self, plan, name))
    assert command("tempo", "sign_flipped", "--add-to", file, "--out", tmp_path / "out.csv") == 0
    assert {"estimator", "batch_cosine", "mean_cosine"} <= set(pd.read_csv(tmp_path / "out.csv"))
    first = file.read_text()
    read.clear()
    assert command("tempo", "--add-to", file) == 0
    assert not read
    assert command("tempo", "rloo", "--add-to", file) == 0
    assert read == ["grpo", "oracle", "rloo"]
    assert file.read_text().startswith(first)
    assert command("sign_flipped", "--add-to", file) == 0  # a user's own code may have changed
    assert read[-1] == "sign_flipped"
    assert command("tempo", "seed=1", "--add-to", file) == 0
    assert len(read_rows(file)) == 7 + 5
    assert "batch cosine" in capsys.readouterr().out


def test_a_users_own_column_stays_text_and_a_damaged_number_is_named(tmp_path):
    frame = pd.read_csv(ROOT / "tests/stored/audit-v1.csv")
    frame.assign(remark="007").to_csv(tmp_path / "rows.csv", index=False, sep=";")
    assert read_rows(tmp_path / "rows.csv")[0]["remark"] == "007"
    frame.assign(auroc="0,5").to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(CreditError, match="line 2: auroc is not a plain number"):
        read_rows(tmp_path / "rows.csv")


def test_a_stored_audit_opens(tmp_path):
    stored = shutil.copy(ROOT / "tests/stored/audit-v1.csv", tmp_path)
    settings = {"target": 0.5, "max_responses": 320, "rates": [1e-3, 2e-3], "seeds": 2, "tune_seeds": 1, "batches": 8}
    audit = credit.audit("counterfactual", "memo(start=100)", train=True, add_to=stored, **settings)
    assert not audit.credits
    assert audit.table["batch_cosine"].round(2).tolist() == [0.44, 0.61, 0.19, 0.17, 0.01]
    assert "never (ends at 0.17)" in str(audit)


@pytest.mark.parametrize(
    ("estimators", "changes", "message"),
    [
        ("tmepo", {}, "Did you mean 'tempo'"),
        ("rto", {}, "Cannot audit rto.*DPO model"),
        ("shap | grpo", {}, "undoes shap"),
        ({"oracle": "tempo"}, {}, "name of a control"),
        ({"mine": {"estimator": "tempo", "group_size": 2}}, {}, "for mine alone"),
        ("tempo", {"target": 0.8}, "Add --train"),
        ("tempo", {"train": True}, "target needs held-out prompts"),
        ("tempo", {"train": ["ktae"]}, "estimator to train"),
        ("tempo", {"batches": 1}, "at least 3"),
        ("tempo", {"add_to": ROOT / "tests/stored/run-v1/data.csv"}, "estimator"),
        ("tempo", {"reward": lambda completions: [1.0] * len(completions)}, "true gradient is 0"),
    ],
)
def test_refusals(estimators, changes, message, quick):
    with pytest.raises(CreditError, match=message):
        credit.audit(estimators, **quick | changes)


def test_where_a_curve_reaches_its_target():
    rows = [{"step": step, "reward": reward} for step, reward in [(0, 0.2), (4, 0.6), (6, None), (8, 1.0), (9, 0.1)]]
    assert [steps_to_reach(target, rows) for target in (0.1, 0.4, 0.9, 1.1, None)] == [0, 2, 7, None, None]


def test_a_run_stops_at_its_target_as_the_same_run_without_one_stood_then(settings, tmp_path):
    settings |= {"eval_data": PROMPTS, "lr": 1e-2, "device": "cpu"}
    run = credit.train(out=tmp_path / "run", **settings | {"steps": 60, "target": 0.85})
    steps = len(run.metrics)
    assert 1 < steps < 60
    assert run.evaluations[-2]["reward"] < 0.85 <= run.evaluations[-1]["reward"]
    assert run.evaluations[-2]["step"] * 12 < run.responses_to_target <= steps * 12
    plain = credit.train(out=tmp_path / "plain", **settings | {"steps": steps})
    again = credit.train(out=run.folder, resume=True, **settings | {"steps": 90, "target": 0.85})
    assert again.evaluations == run.evaluations
    torch.testing.assert_close(saved_weights(again.folder / "model"), saved_weights(plain.folder / "model"))


@pytest.mark.slow
def test_training_tunes_on_other_seeds_than_it_reports(quick, tmp_path):
    racing = {"target": 0.85, "max_responses": 480, "rates": [1e-6, 1e-2], "tune_seeds": 1, "seeds": 2, "workers": 1}
    audit = credit.audit(sign_flipped, train=True, runs=tmp_path / "runs", eval_data=PROMPTS, **quick, **racing)
    table = audit.table.set_index("estimator")
    assert table.loc["grpo", ["lr", "arrived", "gain", "training_calls"]].tolist() == [1e-2, 2, 1, 1]
    assert np.isnan(table.loc["sign_flipped", "responses"])
    assert "never" in str(audit)

    def runs(part):
        return [credit.load_run(path.parent) for path in (tmp_path / "runs" / part).glob("*/config.yaml")]

    assert {run.settings["seed"] for run in runs("tuning")} == {0}
    assert {run.settings["seed"] for run in runs("reported")} == {1, 2}
    needed = [run.responses_to_target for run in runs("reported") if run.settings["estimator"] == "grpo"]
    assert table.loc["grpo", "responses"] == pytest.approx(np.prod(needed) ** 0.5)
    assert audit.figure().axes[-1].get_xlabel() == "gain"
