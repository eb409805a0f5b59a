"""What a host wrote opens as a run, and any runs can be compared. test_verl.py does the same for verl."""

import shutil

import pytest
import yaml

import credit
from credit import CreditError
from credit.cli import main
from tests.distributed.cases import train_ours, trl_trainer
from tests.helpers import PROMPTS, close

pytest.importorskip("trl")
pytestmark = pytest.mark.integration


def train_trl(model, out, estimator, resume=None, **changes):
    import datasets

    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    options = {"eval_dataset": datasets.Dataset.from_dict({"prompt": PROMPTS[:2]})}
    trainer = trl_trainer(model, out, estimator, options=options, logging_steps=1, **evaluating | changes)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.fixture(scope="module")
def runs(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for estimator in ("grpo", "tempo"):
        for seed in (0, 1):
            train_trl(
                model_folder,
                folder / f"{estimator}{seed}",
                estimator,
                seed=seed,
                data_seed=seed,
                run_name=f"{estimator}{seed}",
            )
    return folder


def test_trls_output_opens_as_a_run_whatever_else_it_holds(model_folder, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true")
    trainer = train_trl(model_folder, tmp_path, "tempo", hub_token="a secret", model_init_kwargs={"token": "a secret"})
    run = credit.load_run(tmp_path)
    logged = trainer.state.log_history
    assert [row["reward"] for row in run.metrics] == pytest.approx([row["reward"] for row in logged if "reward" in row])
    assert run.evaluations == [
        {"step": 2, "reward": next(row["eval_reward"] for row in logged if "eval_reward" in row)}
    ]
    close(run.credit(2).advantages, credit.estimate(run.rollouts(2), "tempo").advantages)
    assert run.rollouts().tokenizer is not None
    assert (run.settings["estimator"], run.settings["trl.loss_type"]) == ("tempo", "dapo")
    assert "tempo inside trl, 2 steps" in (tmp_path / "token-credit/report.html").read_text()
    assert (tmp_path / "config.yaml").read_text() == "mine: true"
    assert "secret" not in str(run.settings)
    with pytest.raises(CreditError, match="trl's own"):
        _ = run.policy


def test_a_resumed_run_goes_on_and_a_new_one_sets_the_old_one_aside(model_folder, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    train_trl(model_folder, tmp_path, "tempo", max_steps=3, **saving)
    train_trl(model_folder, tmp_path, "tempo", str(tmp_path / "checkpoint-2"), max_steps=4, **saving)
    resumed = credit.load_run(tmp_path)
    assert [row["step"] for row in resumed.metrics] == resumed.steps == [1, 2, 3, 4]

    train_trl(model_folder, tmp_path, "grpo")
    assert credit.load_run(tmp_path).steps == [1, 2]
    earlier = credit.load_run(tmp_path / "earlier-run-1")
    assert (earlier.metrics, earlier.steps) == (resumed.metrics, resumed.steps)


def test_a_host_does_not_write_into_a_run_of_our_trainer(model_folder, tmp_path):
    train_ours(model_folder, tmp_path, steps=1)
    with pytest.raises(CreditError, match="holds a run of credit train"):
        train_trl(model_folder, tmp_path, "grpo")


def test_explain_and_report_take_a_run(runs, tmp_path, capsys):
    run = runs / "tempo0"
    for step, words in ((2, []), (1, ["--step", "1"])):
        assert main(["explain", str(run), "--estimator", "rloo", "--out", str(tmp_path / "a.parquet"), *words]) == 0
        expected = credit.estimate(credit.load_run(run).rollouts(step), "rloo").advantages
        close(credit.Rollouts.load(tmp_path / "a.parquet").signals["advantages"], expected)
    assert main(["explain", str(run), "--centred", "--window", "1", "3", "--out", str(tmp_path / "a.tex")]) == 0
    heat_map = credit.estimate(credit.load_run(run).rollouts()).show()
    assert (tmp_path / "a.tex").read_text(encoding="utf-8") == heat_map.window(1, 3).centred().latex()
    assert main(["explain", str(run), "--step", "3"]) != 0
    assert "no rollouts of step 3" in capsys.readouterr().err
    assert main(["report", str(run), "--out", str(tmp_path / "run.html"), "--out", str(tmp_path / "run.svg")]) == 0
    assert "Step 1, 2." in (tmp_path / "run.html").read_text()


def test_runs_are_compared_by_the_settings_in_which_they_differ(runs, tmp_path):
    report = credit.load_runs(runs).report()
    rewards = {folder.name: credit.load_run(folder).evaluations[-1]["reward"] for folder in runs.iterdir()}
    expected = (rewards["tempo0"] - rewards["grpo0"] + rewards["tempo1"] - rewards["grpo1"]) / 2
    assert report.table[["estimator", "seeds"]].to_numpy().tolist() == [["grpo", 2], ["tempo", 2]]
    assert report.table["difference"][1] == pytest.approx(expected)
    assert len(report.notes) == 1

    folders = [str(runs / name) for name in ("tempo1", "grpo1")]
    assert main(["report", *folders, "--out", str(tmp_path / "table.csv")]) == 0
    assert "baseline" in (tmp_path / "table.csv").read_text().splitlines()[1]


def test_a_papers_figure_is_drawn_from_trls_runs(runs, tmp_path):
    methods = {"GRPO": "grpo", "KTAE": "tempo"}  # a figure takes the names on trust
    words = [word for name in methods for seed in "01" for word in ("--method", name, f"{runs}/{methods[name]}{seed}")]
    assert main(["figures", "--draw", "ktae_training", *words, "--out", str(tmp_path)]) == 0
    effect = credit.load_runs(runs).report().table["difference"][1]  # there is one evaluation
    assert f"| {effect:+.3f} [" in (tmp_path / "README.md").read_text()


def test_a_setting_that_changes_with_the_method_gets_a_note(runs, model_folder, tmp_path):
    train_ours(model_folder, tmp_path / "ours", estimator="rloo", lr=2e-3, eval_data=PROMPTS[:2])
    report = credit.load_runs(runs / "grpo0", tmp_path / "ours").report()
    assert report.table["verdict"].tolist() == ["baseline", "too few seeds"]
    assert [note.split()[0] for note in report.notes[1:]] == ["host", "reward", "lr"]


def test_other_data_under_the_same_name_gives_no_verdict(model_folder, tmp_path):
    data = tmp_path / "data.txt"
    for estimator, prompts in (("grpo", PROMPTS), ("tempo", PROMPTS[1:])):
        data.write_text("\n".join(prompts))
        train_ours(model_folder, tmp_path / estimator, estimator=estimator, data=data, steps=1)
    assert credit.load_runs(tmp_path).report().table["verdict"].tolist() == ["baseline", "different inputs"]


def test_what_cannot_be_compared_is_said(runs, tmp_path):
    for name in ("copy", "unfinished"):
        shutil.copytree(runs / "tempo0", tmp_path / name)
    with pytest.raises(CreditError, match="same settings and seed"):
        credit.load_runs(runs, tmp_path / "copy").report()
    with pytest.raises(CreditError, match="only in their seeds"):
        credit.load_runs(runs / "grpo0", runs / "grpo1").report()
    with pytest.raises(CreditError, match="holds no runs"):
        credit.load_runs(tmp_path / "copy/rollouts")

    config = tmp_path / "unfinished/token-credit/config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"estimator": "rloo"}))
    (tmp_path / "unfinished/token-credit/report.html").unlink()
    report = credit.load_runs(runs, tmp_path / "unfinished").report()
    assert report.table["verdict"].tolist()[-1] == "incomplete"
