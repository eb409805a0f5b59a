"""Reports, on sweep folders written with known results."""

import csv
import io
import itertools
import json

import numpy as np
import pytest
from scipy import stats

import credit
from credit import CreditError
from credit.cli import main


def write_sweep(folder, score, **grid):
    """A sweep of two-step runs. Where `score` gives None, the run has not finished."""
    entries = []
    for number, choice in enumerate(itertools.product(*grid.values())):
        values = dict(zip(grid, choice, strict=True))
        run = folder / str(number)
        entries.append({"name": run.name, "values": values, "steps": 2})
        result = score(**values)
        if result is not None:
            run.mkdir(parents=True)
            step = {"tokens": 10, "extra_tokens": 5, "extra_samples": 0, "reward_calls": 4, "seconds": 0.5}
            logs = {"metrics": [{"step": n, "reward": result * n / 2, **step} for n in (1, 2)]}
            logs["eval"] = [{"step": 0, "reward": 0}, {"step": 2, "reward": result}]
            for name, rows in logs.items():
                (run / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            (run / "config.yaml").write_text("prompts_per_step: 2\ngroup_size: 2")
            (run / "report.html").touch()
    (folder / "sweep.json").write_text(json.dumps({"format_version": 1, "runs": entries}))
    return credit.load_sweep(folder)


def noise(*keys):
    return np.random.default_rng(list("".join(map(str, keys)).encode())).normal()


@pytest.mark.integration
def test_a_change_of_step_size_is_a_tie_and_a_real_gain_is_not(tmp_path):
    def score(estimator, lr, seed):
        peak, gain = {"grpo": (2, 0), "doubled": (1, 0), "good": (2, 0.05), "bad": (2, -0.05)}[estimator]
        return 1 - abs(lr - peak) / 5 + gain + 0.3 * noise(seed) + 0.005 * noise(estimator, lr, seed)

    sweep = write_sweep(tmp_path, score, estimator=["grpo", "doubled", "good", "bad"], lr=[1, 2, 4], seed=range(6))
    report = sweep.report()
    assert report.table[["lr", "seeds", "verdict"]].values.tolist() == [
        [2, 4, "baseline"],
        [1, 4, "tie"],
        [2, 4, "better"],
        [2, 4, "worse"],
    ]
    differences = [score("good", 2, seed) - score("grpo", 2, seed) for seed in range(2, 6)]
    good = report.table.iloc[2]
    assert (good.difference_low, good.difference_high) == pytest.approx(
        stats.ttest_1samp(differences, 0).confidence_interval()
    )
    assert "estimator=doubled did best at the lowest lr tried." in report.notes
    untuned = sweep.report(tune_seeds=0).table
    assert untuned.query("estimator == 'doubled'")["verdict"].tolist() == ["better", "worse", "worse"]
    assert sweep.report(lower_is_better=True, baseline="GOOD").table["lr"].tolist() == [4] * 4


def test_the_reported_seeds_do_not_choose_the_rate_and_missing_runs_are_not_dropped_quietly(tmp_path):
    def score(estimator, lr, seed):
        if (estimator, lr, seed) in (("fragile", 1, 3), ("unstable", 1, 0)):
            return None
        return 0.5 + (0.1 if seed == 0 else -0.4) * (lr == 1) + (seed - 2) / 100 * (lr == 2)

    report = write_sweep(tmp_path, score, estimator=["grpo", "fragile", "unstable"], lr=[1, 2], seed=range(4)).report()
    assert report.table["lr"].tolist() == [1, 1, 2]
    assert report.table["mean"].tolist() == pytest.approx([0.1, 0.1, 0.5])
    assert report.table["verdict"].tolist() == ["baseline", "incomplete", "better"]
    assert "2 of 24 runs have no result" in report.notes[-1]


def test_other_keys_are_compared_separately_and_curves_take_any_axis(tmp_path):
    def score(max_grad_norm, estimator, seed):
        return (estimator == "b") * (1 if max_grad_norm else -1) + seed / 100

    sweep = write_sweep(tmp_path, score, max_grad_norm=[None, 1.0], estimator=["a", "b"], seed=range(6))
    assert sweep.report().table["verdict"].tolist() == ["baseline", "worse", "baseline", "better"]
    assert sweep.report(by="max_grad_norm", baseline="1").table["verdict"].tolist() == [
        "tie",
        "baseline",
        "worse",
        "baseline",
    ]
    for x, expected_x in {"steps": [1, 2], "tokens": [15, 30], "seconds": [0.5, 1]}.items():
        line = sweep.report(x=x).curves.to_frame().query("name == 'reward (max_grad_norm=1.0)' and line == 'b'")
        assert (line[x].tolist(), line["value"].tolist()) == (expected_x, pytest.approx([0.5125, 1.025]))
        assert (line["low"] < line["value"]).all()
    for options in ({"metric": "rewards"}, {"by": "lr"}, {"baseline": "c"}, {"tune_seeds": 1}, {"tune_seeds": 3}):
        with pytest.raises(CreditError, match=r"Unknown|tune_seeds"):
            sweep.report(**options)


def test_names_stay_text_in_every_form(tmp_path, capsys):
    names = ["a_b | c(x=[1])", "=1+1 <b>$\\&%"]
    write_sweep(tmp_path / "sweep", lambda estimator, seed: seed * len(estimator), estimator=names, seed=range(3))
    suffixes = ("md", "tex", "csv", "html", "png")
    assert main(["report", str(tmp_path / "sweep"), *(f"--out={tmp_path}/r.{suffix}" for suffix in suffixes)]) == 0
    assert names[1] in capsys.readouterr().out
    markdown, latex, table, html = ((tmp_path / f"r.{suffix}").read_text() for suffix in suffixes[:4])
    assert r"| a_b \| c(x=[1]) | 3 | **14.000 [" in markdown
    assert r"| =1+1 \<b>\$\\\&% |" in markdown
    assert r"=1+1 \textless{}b\textgreater{}\$\textbackslash{}\&\% & 3" in latex
    assert [(row["estimator"], row["difference"]) for row in csv.DictReader(io.StringIO(table))][1] == (
        f"'{names[1]}",
        "-2.0",
    )
    assert "&lt;b&gt;$" in html
    assert "<b>$" not in html


def test_several_metrics_with_the_best_of_each_condition_in_bold(tmp_path, capsys):
    def score(clip, estimator, seed):
        if (estimator, seed) == ("lucky", 0):
            return None
        return seed + {"a": clip, "b": 3 - clip, "lucky": 9}[estimator]

    sweep = write_sweep(tmp_path, score, clip=[1, 2], estimator=["a", "b", "lucky"], seed=range(3))
    report = sweep.report(["eval/reward", "reward"], minimize="reward", spread="sd")
    training = sweep.to_frame().query("clip == 1 and estimator == 'b'")["reward"]
    row = report.table.iloc[1]
    assert (row["reward_mean"], row["reward_sd"]) == pytest.approx((np.mean(training), np.std(training, ddof=1)))
    rows = [line.split(" | ") for line in report.markdown().splitlines()[2:8]]
    assert [cells[3] for cells in rows if "**" in cells[3]] == ["**3.000 ± 1.000**"] * 2
    assert [cells[1] for cells in rows if "**" in cells[3]] == ["b", "a"], "an incomplete row cannot be the best"
    assert [cells[1] for cells in rows if "**" in cells[6]] == ["a", "b"]
    assert report.latex().count(r"\textbf{\boldmath 3.000 \ensuremath{\pm} 1.000}") == 2
    assert main(["report", str(tmp_path), "--metric=eval/reward", "--metric=reward", "--spread=sd"]) == 0
    assert capsys.readouterr().out.strip() == str(report)
    with pytest.raises(CreditError, match="Unknown metric to minimize"):
        sweep.report(minimize="reward")


def test_a_key_may_have_the_name_of_a_metric(tmp_path):
    sweep = write_sweep(tmp_path, lambda reward, seed: len(reward) + seed, reward=["a", "bb"], seed=range(6))
    assert sweep.report("reward").table[["reward_", "mean", "verdict"]].values.tolist() == [
        ["a", 3.5, "baseline"],
        ["bb", 4.5, "better"],
    ]
