"""The benchmark that comes with the package."""

import pandas as pd
import pytest
import torch

import credit
from credit.audits.benchmark import FILE
from credit.audits.token_scores import Score
from credit.cli import main
from credit.tasks import Task
from credit.tasks.word_problems import last_number
from experiments.score_checks import control_credits
from tests.views.helpers import explorer_content


def test_it_holds_the_tasks_held_out_prompts_with_their_rewards_and_no_answer_for_an_estimator_to_read():
    truth = credit.load_benchmark()
    rollouts = truth.rollouts
    _, held_out = Task.build("word_problems").data()
    assert len(rollouts) >= 256
    assert FILE.stat().st_size < 2**21
    assert list(rollouts.columns["answer"][::8]) == [example["answer"] for example in held_out[: len(rollouts) // 8]]
    assert rollouts.rewards.tolist() == last_number(rollouts.columns["completion"], rollouts.columns["answer"])
    assert set(rollouts.signals) == {"logprobs", "sampler_logprobs", "entropy"}
    assert "standard_error" in truth.to_frame()
    assert explorer_content(truth[:1]._repr_html_())["batches"][0]["tokens"] == rollouts[:1].tokens()


def test_no_tokens_credit_exceeds_the_probability_of_its_alternatives():
    truth = credit.load_benchmark()
    bound = 1 - truth.rollouts.signals["logprobs"].exp()
    assert (truth.advantages.abs() <= bound + 0.05).all()  # the two passes round differently in bf16


def test_the_score_ranks_the_oracle_clearly_above_grpo_and_every_control_below():
    credits, truth = control_credits()
    grpo = Score([credits.pop("grpo")], [truth])
    assert Score([credits.pop("oracle")], [truth]).lead_over(grpo).low > 0.2
    # It has GRPO's information, so it need not be worse. But weighting unlikely tokens must not pass for credit.
    assert Score([credits.pop("grpo times surprisal")], [truth]).lead_over(grpo).low < 0
    for name, control in credits.items():
        assert Score([control], [truth]).lead_over(grpo).high < 0, name


def test_an_audit_reads_it_without_loading_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(credit.Policy, "load", None)
    file = tmp_path / "audit.csv"
    for _ in range(2):  # the second reads the rows back
        assert main(["audit", "tempo", "--task", "word_problems", "--add-to", str(file)]) == 0
    table = pd.read_csv(file).set_index("estimator")
    assert table["verdict"][["grpo", "oracle", "reward_blind"]].tolist() == ["equivalent", "better", "worse"]
    assert table.loc["oracle", "score"] < 0.99
    assert "comes with the package" in capsys.readouterr().err
    audit = credit.audit("tempo", "word_problems", batches=4, progress=False)
    assert torch.equal(audit.credits["oracle"].advantages, credit.load_benchmark()[:16].advantages)
    for suffix in ("png", "html", "tex"):
        audit.save(tmp_path / f"audit.{suffix}")


@pytest.mark.parametrize("changes", [{"temperature": 1.0}, {"depth": 2}, {"samples": 8}, {"batches": 17}, {"seed": 1}])
def test_other_settings_get_a_ground_truth_of_their_own(changes):
    assert "batches to make" in str(credit.audit("tempo", "word_problems", dry_run=True, **changes))


def test_the_cost_names_the_entries_that_cannot_use_the_stored_truth():
    entries = {"tempo": "tempo", "em_rl_sequence": "em_rl_sequence"}
    entries["trees"] = {"estimator": "grpo", "branching": [2, 4], "branch_tokens": 8}
    lines = credit.audit(entries, "word_problems", dry_run=True).notes
    of_the_recipe, of_the_trees = [line for line in lines if "can take hours" in line]
    assert "em_rl_sequence has group_size=4, so it samples its own responses" in of_the_recipe
    assert "trees has branching=" in of_the_trees
