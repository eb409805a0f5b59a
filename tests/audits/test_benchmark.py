"""The benchmarks that come with the package."""

import dataclasses
from functools import cache

import pandas as pd
import pytest
import torch

import credit
from credit.audits.benchmark import BUILT_IN, FOLDER
from credit.audits.results import read_rows, write_rows
from credit.audits.token_scores import Score
from credit.cli import main
from credit.estimators.diagnostics.oracle import draw_systematically, inclusion_probabilities
from credit.tasks import Task
from credit.tasks.word_problems import last_number
from experiments.score_checks import oracle_and_truth, rules_blind_to_the_text, rules_for_whole_responses
from tests.views.helpers import explorer_content

load = cache(credit.load_benchmark)
each_benchmark = pytest.mark.parametrize("name", BUILT_IN)


def within(estimate, truth):
    return Score([estimate], [truth], within=True)


@each_benchmark
def test_it_is_small_and_holds_no_answer_for_an_estimator_to_read(name):
    truth = load(name)
    rollouts = truth.rollouts
    assert (FOLDER / f"{name}.parquet").stat().st_size < 2**21
    assert set(rollouts.signals) <= {"logprobs", "sampler_logprobs", "entropy"}
    assert "continuations" not in rollouts.columns
    assert "standard_error" in truth[:2].to_frame()
    assert explorer_content(truth[:1]._repr_html_())["batches"][0]["tokens"] == rollouts[:1].tokens()


@pytest.mark.parametrize(("name", "count"), [("word_problems", 192), ("reasoning", 64)])
def test_it_holds_the_tasks_held_out_prompts_with_their_rewards(name, count):
    rollouts = load(name).rollouts
    training, held_out = Task.build(name).data()
    prompts = list(dict.fromkeys(rollouts.columns["prompt"]))
    assert len(prompts) == count
    assert all(prompt == example["prompt"] for prompt, example in zip(prompts, held_out, strict=False))
    assert not set(prompts) & {example["prompt"] for example in training}
    assert rollouts.rewards.tolist() == last_number(rollouts.columns["completion"], rollouts.columns["answer"])


@each_benchmark
def test_no_tokens_credit_exceeds_the_probability_of_its_alternatives(name):
    truth = load(name)
    bound = 1 - truth.rollouts.signals["logprobs"].exp()
    excess = truth.advantages.abs() - bound  # the two passes round differently in bf16
    known_exceptions = [[292, 7], [1039, 67]] if name == "word_problems" else []
    assert (excess > 0.05).nonzero().tolist() == known_exceptions
    assert excess.max() < 0.07


@each_benchmark
def test_the_oracle_keeps_its_agreement_within_a_response(name):
    oracle, truth = oracle_and_truth(name)
    assert within(oracle, truth).interval().low > 0.6
    shuffled = credit.estimate(truth.rollouts.with_signals(oracle=oracle.advantages), "oracle | shuffle")
    assert abs(within(shuffled, truth).value) < 0.1
    flipped = dataclasses.replace(oracle, advantages=-oracle.advantages)
    assert within(flipped, truth).value == pytest.approx(-within(oracle, truth).value)


@each_benchmark
def test_weighting_whole_responses_can_beat_grpos_score_but_earns_nothing_within(name):
    truth = load(name)
    rules = rules_for_whole_responses(truth)
    assert {rule: within(each, truth).value for rule, each in rules.items()} == dict.fromkeys(rules, 0)
    cheat = Score([rules["the best constant, read from the truth"]], [truth])
    assert cheat.lead_over(Score([rules["grpo"]], [truth])).low > 0


@each_benchmark
def test_rules_that_never_read_the_text_stay_far_below_the_oracle(name):
    truth = load(name)
    scores = {rule: within(each, truth).value for rule, each in rules_blind_to_the_text(truth).items()}
    assert scores["surprise_share"] == scores["reward_blind"] == 0
    assert max(scores.values()) < 0.2, scores


def test_the_first_responses_to_word_problems_give_the_scores_of_a_plain_least_squares_fit():
    truth = load("word_problems")[:256]
    for estimator, score, expected in [("tempo", 0.32, 0.07), ("ktae", 0.26, -0.01), ("entropy_forks", 0.19, -0.10)]:
        estimate = credit.estimate(truth.rollouts, estimator)
        assert Score([estimate], [truth]).value == pytest.approx(score, abs=0.005)
        assert within(estimate, truth).value == pytest.approx(expected, abs=0.005)


def test_a_weighted_sample_of_tokens_gives_the_scores_of_all_of_them():
    oracle, truth = oracle_and_truth("word_problems")
    surprise = (1 - truth.rollouts.signals["logprobs"].double().exp()).clamp(min=1e-6) * truth.loss_mask
    inclusion = inclusion_probabilities(surprise, 8)
    uniforms = torch.rand(8, len(inclusion), 1, generator=torch.Generator().manual_seed(0)).double()
    samples = [
        dataclasses.replace(truth, loss_mask=draw_systematically(inclusion, each), details={"inclusion": inclusion})
        for each in uniforms
    ]
    for estimate in (oracle, credit.estimate(truth.rollouts, "tempo")):
        for options in ({}, {"within": True}):
            mean = sum(Score([estimate], [sample], **options).value for sample in samples) / len(samples)
            assert mean == pytest.approx(Score([estimate], [truth], **options).value, abs=0.015)


def test_an_audit_reads_it_without_loading_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(credit.Policy, "load", None)
    file = tmp_path / "audit.csv"
    for _ in range(2):  # the second reads the rows back
        assert main(["audit", "tempo", "--task", "word_problems", "batches=16", "--add-to", str(file)]) == 0
    table = pd.read_csv(file).set_index("estimator")
    assert table["verdict"][["grpo", "oracle", "reward_blind"]].tolist() == ["equivalent", "better", "worse"]
    assert table["within_verdict"][["surprise_share", "oracle"]].tolist() == ["equivalent", "better"]
    assert table.loc["oracle", "score"] < 0.99
    printed = capsys.readouterr()
    assert "read from the benchmark word_problems" in printed.err
    assert printed.out.index("within") < printed.out.index("score")
    assert "auroc" not in printed.out.lower()
    audit = credit.audit("tempo", "word_problems", batches=4, progress=False)
    assert torch.equal(audit.credits["oracle"].advantages, load("word_problems")[:16].advantages)
    for suffix in ("png", "html", "tex"):
        audit.save(tmp_path / f"audit.{suffix}")


def test_a_tokenizer_that_is_named_reaches_the_stage(model_folder):
    seen = []

    @credit.stage("modifier")
    def with_text(rollouts, so_far):
        seen.append(rollouts.tokenizer.name_or_path)
        return so_far.advantages

    credit.audit(with_text, benchmark="sentiment", batches=3, tokenizer=model_folder, progress=False)
    assert seen == [str(model_folder)] * 3


@pytest.mark.integration
@pytest.mark.parametrize(("batches", "is_used_up"), [(31, False), (32, True)])
def test_an_inconclusive_audit_says_when_the_benchmark_has_no_more_batches(batches, is_used_up):
    audit = credit.audit("entropy_forks", benchmark="sentiment", batches=batches, progress=False)
    assert "inconclusive" in str(audit)
    assert ("all that the benchmark has" in str(audit)) == is_used_up


@pytest.mark.parametrize(("task", "is_read"), [("reasoning", True), ("sentiment", False)])
def test_a_task_reads_its_benchmark_only_if_that_has_its_prompts(task, is_read):
    assert ("read from the benchmark" in str(credit.audit("tempo", task, dry_run=True))) == is_read


def test_a_stored_row_without_within_gains_it_and_keeps_its_training(tmp_path):
    file = tmp_path / "audit.csv"
    settings = {"benchmark": "word_problems", "batches": 3, "add_to": file, "progress": False}
    expected = credit.audit("tempo", **settings).table["within"].tolist()
    rows = [{key: value for key, value in row.items() if "within" not in key} for row in read_rows(file)]
    write_rows([row | {"gain": 2.0} for row in rows], file)
    table = credit.audit("tempo", **settings).table
    assert table["within"].tolist() == expected
    assert (table["gain"] == 2).all()


@pytest.mark.parametrize("changes", [{"temperature": 1.0}, {"depth": 2}, {"samples": 8}, {"batches": 97}, {"seed": 1}])
def test_other_settings_get_a_ground_truth_of_their_own(changes):
    assert "batches to make" in str(credit.audit("tempo", "word_problems", dry_run=True, **changes))


def test_the_cost_names_the_entries_that_cannot_use_the_stored_truth():
    entries = {"tempo": "tempo", "em_rl_sequence": "em_rl_sequence"}
    entries["trees"] = {"estimator": "grpo", "branching": [2, 4], "branch_tokens": 8}
    lines = credit.audit(entries, "word_problems", dry_run=True).notes
    of_the_recipe, of_the_trees = [line for line in lines if "can take hours" in line]
    assert "em_rl_sequence has group_size=4, so it samples its own responses" in of_the_recipe
    assert "trees has branching=" in of_the_trees
