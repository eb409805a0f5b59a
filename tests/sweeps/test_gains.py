import json
import math

import pandas as pd
import pytest
import torch
from scipy import stats

import credit
from credit.audits.compute import flops_per_response
from credit.sweeps.flops import flop_counter
from credit.sweeps.gains import TO_TARGET
from credit.sweeps.report import Report
from credit.sweeps.tuning import MAX_DOUBLINGS, propose_doublings, rank_lrs
from tests.helpers import PROMPTS
from tests.sweeps.test_report import write_sweep


def report_of(**methods):
    """Each method has its responses to the target by seed, its budget and its FLOPs per response."""
    rows = [
        [f"{name}{seed}", name, seed, needed, budget, flops, 0.9]
        for name, (by_seed, budget, flops) in methods.items()
        for seed, needed in enumerate(by_seed)
    ]
    columns = ["run", "estimator", "seed", TO_TARGET, "max_responses", "flops_per_response", "eval/reward"]
    return Report(pd.DataFrame(rows, columns=columns), pd.DataFrame(columns=["run", "step"]), ["estimator", "seed"])


def test_a_gain_is_a_paired_geometric_mean_in_which_a_miss_counts_with_the_budget():
    row = report_of(grpo=([400, 800, None], 1000, 10), fast=([100, 160, 250], 1000, 20)).table.iloc[1]
    low, high = stats.ttest_1samp([math.log(ratio) for ratio in (4, 5, 4)], 0).confidence_interval()
    assert [row.gain, row.gain_low, row.gain_high] == pytest.approx([80 ** (1 / 3), math.exp(low), math.exp(high)])
    assert (row.gain_per_flop, row.verdict) == (pytest.approx(row.gain / 2), "better")


@pytest.mark.parametrize(("seeds", "verdict"), [(2, "too few seeds"), (5, "too few seeds"), (6, "better")])
def test_equal_gains_decide_only_where_a_sign_test_does(seeds, verdict):
    baseline = [128 * (seed + 1) for seed in range(seeds)]
    row = report_of(grpo=(baseline, 1000, 1), fast=([each / 2 for each in baseline], 1000, 1)).table.iloc[1]
    is_significant = stats.binomtest(seeds, seeds).pvalue < 0.05
    assert (row.gain, row.verdict) == (pytest.approx(2), verdict)
    assert math.isfinite(row.gain_low) == math.isfinite(row.difference_low) == is_significant


def test_a_smaller_budget_is_no_gain():
    table = report_of(grpo=([400, 410, 420], 1000, 1), short=([None] * 3, 100, 1), one=([None, None, 90], 100, 1)).table
    assert table["verdict"].tolist() == ["baseline", "never reached it", "tie"]
    assert table["gain"].max() == 1


def test_a_run_that_diverged_missed_the_target_and_one_that_failed_has_no_result(tmp_path):
    write_sweep(tmp_path, lambda estimator, seed: 1, estimator=["grpo", "diverged", "failed"], seed=range(2))
    for config in tmp_path.glob("*/config.yaml"):
        config.write_text(config.read_text() + "\ntarget: 0.5\nsteps: 2")
    for name in ("2", "4"):
        (tmp_path / name / "report.html").unlink()
        (tmp_path / name / "eval.jsonl").write_text(json.dumps({"step": 0, "reward": 0}) + "\n")
        (tmp_path / f"{name}.failed.txt").touch()
    (tmp_path / "2.diverged").touch()
    table = credit.load_sweep(tmp_path).report().table
    assert table[["seeds", "reached", "verdict"]].values.tolist()[1:] == [[2, 1, "tie"], [1, 1, "incomplete"]]
    assert table["gain"][1] == pytest.approx((4 / 8 * 4 / 4) ** 0.5)


def test_learning_rates_rank_by_misses_then_responses_then_last_reward():
    results = {1: ([10, None], 0.9), 2: ([90, 90], 0.9), 3: ([90, 90], 0.95), 4: ([50, 99], 0.9), 5: ([1], 1.0)}
    rows = [[lr, seed, each, 100, last] for lr, (needed, last) in results.items() for seed, each in enumerate(needed)]
    runs = pd.DataFrame(rows, columns=["lr", "seed", TO_TARGET, "max_responses", "eval/reward"])
    assert rank_lrs(runs, [0, 1], TO_TARGET) == [4, 3, 2, 1]


@pytest.mark.parametrize(("ideal", "found"), [(1, 1), (4.5, 4), (0.3, 0.25), (1000, 2**MAX_DOUBLINGS)])
def test_doubling_ends_at_the_nearest_power_of_two(ideal, found):
    ranked = []
    while proposed := propose_doublings(1, ranked):
        ranked = sorted(ranked + proposed, key=lambda lr: abs(math.log(lr / ideal)))
    assert ranked[0] == found


@pytest.mark.slow
def test_counting_flops_changes_no_run_and_agrees_with_the_audits_count(settings, tmp_path):
    base = settings | {"eval_data": PROMPTS, "eval_every": 1, "steps": 4}
    arguments = {"base": base, "grid": {"estimator": ["grpo", "gae"]}, "workers": 1, "threads": 1}
    counted = credit.sweep(**arguments, out=tmp_path / "counted", count_flops=True).to_frame()
    plain = credit.sweep(**arguments, out=tmp_path / "plain").to_frame()
    assert counted["grad_norm"].tolist() == pytest.approx(plain["grad_norm"].tolist(), rel=1e-4)
    expected = [flops_per_response(base | {"estimator": name}) for name in ("grpo", "gae")]
    assert counted["flops_per_response"].tolist() == pytest.approx(expected, rel=0.15)


def test_flops_are_counted_for_the_products_that_only_a_gpu_uses():
    """PyTorch's own formulas fail on an `out_dtype`, and on fewer KV heads than query heads."""
    queries, keys = torch.empty(2, 6, 5, 8, device="meta"), torch.empty(2, 3, 7, 8, device="meta")
    with flop_counter() as counter:
        torch.bmm(queries[0].bfloat16(), queries[0].mT.bfloat16(), out_dtype=torch.float32)
    assert counter.get_total_flops() == 2 * 6 * 5 * 8 * 5
    with flop_counter() as counter:
        torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, keys)
    assert counter.get_total_flops() == 2 * (2 * 2 * 6 * 5 * 7 * 8)
