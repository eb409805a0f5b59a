"""Audits every estimator on every task with known credit, and writes the tables of docs/results.md.

    python -m experiments.leaderboard [TASK ...]

Each task's rows are kept in experiments/results/leaderboard, and only those missing there are made. Delete a row, or
a file, to make it again. `--confirm` runs our own estimators on fresh warm starts, at learning rates fixed beforehand.
"""

import argparse
import math
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from loky import get_reusable_executor

import credit
from credit.audits.compute import flops_per_response
from credit.audits.results import training_cells, verdict_cell
from credit.audits.sample_efficiency import gain_per_flop
from credit.audits.settings import CONTROLS
from credit.sweeps.intervals import mean_interval, with_ends
from credit.views.tables import interval_text, markdown
from experiments import pretrained_training, score_checks
from experiments.measuring import ROOT, fill_tables

RESULTS = ROOT / "experiments/results/leaderboard"
PAGE = ROOT / "docs/results.md"
TASKS = ("relay", "lookup", "memo", "chain(fillers=3)", "chain", "pivot")
TRAINING_TASKS = ("lookup", "relay", "memo")
FRESH_STARTS = (1, 2)  # the warm starts of --confirm
# Edited tokens are replaced, since deleting one would move every later label to another word.
PLACEHOLDER = "placeholder='='"
# A token's advantage comes from its own reward alone.
IMMEDIATE = "group_returns(gamma=0)"
OUR_ESTIMATORS = ["counterfactual", "counterfactual(edits=4)", "probe"]
# Their teacher is the task's own model after a default run with GRPO.
TAUGHT_STAGES = ["opd", "iw_opd", "rlsd", "sdar"]
TRAINED_ESTIMATORS = [*OUR_ESTIMATORS, "leave_one_out", "tempo", "gae", "red"]
# For --confirm. Chosen from trials on the warm starts numbered 0 and 100; our estimators were developed on the second.
FIXED_LRS = {
    "lookup": {"grpo": 2e-3, "oracle": 4e-3, "counterfactual": 4e-3, "counterfactual(edits=4)": 4e-3, "probe": 2e-3},
    "relay": {"grpo": 1e-3, "oracle": 4e-3, "counterfactual": 4e-3, "counterfactual(edits=4)": 2e-3, "probe": 2e-3},
    "memo": {"grpo": 1e-3, "oracle": 1e-3, "probe": 1e-3},
}


def by_name(names: list[str]) -> dict[str, Any]:
    return {name: name for name in names}


def estimators(task: str, dpo: Path, teacher: Path) -> dict[str, Any]:
    """The audit's entries, by the name of their row: those that apply to the task."""
    is_chain = "chain" in task
    plain = ["dr_grpo", "rloo", "reinforce_pp", "gae", "tempo", "entropy_forks", "preplan_anchor", "uniform", "prime"]
    recipes = [
        "bnpo",
        "dler",
        "em_rl_sequence",
        "em_rl_token",
        "endogenous",
        "gtpo_conflict",
        "hapo",
        "hicra",
        "lopti",
        "pf_ppo",
        "rl_zvp",
    ]
    stages = ["advantage_reweighting", "d3s", "t_spmo", "vppo", "otb", "opo", "remax", "maxrl", "passk_best"]
    stages += ["control_variate", "tw_grpo", "rlfr", "prefix_scorer", "reinforce"]
    if is_chain:  # these need a final answer to vote on
        recipes += ["copo", "spine"]
        stages += ["ttrl"]
    if task not in ("lookup", "relay"):  # these need rewards of 0 or 1
        stages += ["noisy_backward", "noisy_forward", "passk"]
    segments = f"segments=tokens, every={3 if is_chain else 4}"
    branching = (2, 2, 2) if is_chain else (2, 2)
    return {
        **by_name(OUR_ESTIMATORS),
        "leave_one_out": f"leave_one_out({PLACEHOLDER}) | {IMMEDIATE}",
        **by_name(plain),
        "ktae": "ktae(threshold=0.5)",
        "thr": "thr(threshold=0.5)",
        "nthr": "thr(variant=nthr, threshold=0.5)",
        "abc": "abc(attention=policy)",
        "red": f"red({PLACEHOLDER}) | {IMMEDIATE}",
        "shap": f"shap({PLACEHOLDER}, budget=65, keep_sum=False) | {IMMEDIATE}",
        "lime": f"lime({PLACEHOLDER}, budget=65, keep_sum=False) | {IMMEDIATE}",
        "mix": f"mix({PLACEHOLDER}, budget=65, shap=0.5)",
        **{name: {"recipe": name} for name in recipes},
        **by_name(stages),
        "decs": "decs(chunk=4, threshold=0.5)",
        "effective_rank": "effective_rank(stride=3)",
        "entropy_gtpo": "entropy_gtpo(threshold=0.5)",
        "grpo_s": "grpo_s(threshold=0.5)",
        "par": "par(samples=4) | gae",
        "dcpo": "dcpo",
        "ma_rlhf": {"recipe": "ma_rlhf"},
        "segment_reward": f"segment_reward({segments}) | {IMMEDIATE}",
        "vineppo": f"vineppo({segments})",
        "spo_chain": "spo_chain",
        "spo_tree": {"estimator": "spo_tree", "branching": branching},
        "treepo": {"estimator": "treepo", "branching": branching},
        "spans": {"estimator": f"spans(outcome=0) | {IMMEDIATE}", "reward": "marked"},
        "text2grad": {"recipe": "text2grad", "reward": "marked"},
        "fspo": {"estimator": "fspo(threshold=0.5)", "reward": "marked"},
        "rlmec": {"estimator": "rlmec(threshold=0.5)", "reward": "marked"},
        "rank_grpo": {"estimator": "rank_grpo(delimiter=' ', items=32, length_bonus=0)", "reward": "marked"},
        "vapo_gae": "vapo_gae(alpha=1.5)",
        **{name: {"estimator": name, "teacher": teacher} for name in TAUGHT_STAGES},
        "gkd": {"recipe": "gkd", "teacher": teacher},
        "dpo_reward": {"estimator": f"dpo_reward | {IMMEDIATE}", "dpo": dpo},
        "rto": {"estimator": "rto", "dpo": dpo},
    }


MAZE_ESTIMATORS = {
    **by_name(["dr_grpo", "tempo", "gae", "gigpo", "poad", "turn_gae", "entropy_forks"]),
    **by_name(["gigpo(gamma=1)", "poad(bootstrap=False)"]),
    "vineppo": "vineppo(segments=turns, every=4, samples=4)",
}


# The seven families that the project began with come first, and those that sample or warm up a model last.
BENCHMARK_ESTIMATORS = {
    **by_name(["tempo", "ktae", "entropy_forks", "thr", "preplan_anchor"]),
    "abc": "abc(attention=policy)",
    "shap": f"shap(budget=256, keep_sum=False) | {IMMEDIATE}",
    "lime": f"lime(budget=256, keep_sum=False) | {IMMEDIATE}",
    "leave_one_out": f"leave_one_out | {IMMEDIATE}",
    "red": f"red | {IMMEDIATE}",
    **by_name(["dr_grpo", "rloo", "reinforce_pp", "uniform", "opo", "maxrl", "passk", "passk_best"]),
    **by_name(["advantage_reweighting", "d3s", "t_spmo", "entropy_gtpo", "grpo_s", "noisy_backward"]),
    **by_name(["bnpo", "dler", "gtpo_conflict", "hapo", "hicra", "rl_zvp"]),
    **by_name(["copo", "spine", "ttrl", "counterfactual", "otb", "vppo", "endogenous", "intro"]),
    "effective_rank": "effective_rank(stride=8)",
    "nthr": "thr(variant=nthr)",
    "answer_progress": "answer_progress(segments=tokens, every=4)",
    "rlsd": {"estimator": "rlsd(context=answer)", "teacher": "policy"},
    "vineppo": "vineppo(segments=sentences, samples=4)",
    "spo_chain": "spo_chain(samples=4)",
    **by_name(["remax", "tw_grpo", "control_variate", "dcpo", "pf_ppo", "probe", "gae"]),
    # The recipes' chains, on the benchmark's groups of eight. Their own groups of four would need another ground truth.
    "em_rl_sequence": "confidence | rloo",
    "em_rl_token": "confidence(measure=entropy) | rloo",
}


def results_file(task: str) -> Path:
    stem = re.sub(r"[^a-z0-9]+", "-", task).strip("-")
    return RESULTS / f"{stem}.csv"


def on_fresh_starts(task: str) -> list[str]:
    return [f"{task}(start={start})" for start in FRESH_STARTS]


def audit_task(task: str) -> None:
    torch.set_num_threads(1)
    file = results_file(task)
    if task == "maze":
        credit.audit(MAZE_ESTIMATORS, task, add_to=file, progress=False)
        return
    if task == "word_problems":
        recorded = set(pd.read_csv(file)["estimator"]) if file.exists() else set()
        entries = {name: entry for name, entry in BENCHMARK_ESTIMATORS.items() if name not in recorded}
        credit.audit(entries or "grpo", task, add_to=file, progress=False, precision="fp32")
        return
    dpo = Path("runs", "leaderboard", f"dpo-{file.stem}")
    recorded = set(pd.read_csv(file)["estimator"]) if file.exists() else set()
    if not recorded.issuperset(["dpo_reward", "rto"]):
        credit.train_dpo(task, out=dpo, resume=True, progress=False)
    teacher = Path("runs", "leaderboard", f"teacher-{file.stem}")
    if not recorded.issuperset([*TAUGHT_STAGES, "gkd"]):
        credit.train(task, out=teacher, resume=True, progress=False, rollouts_every=0)
    training = {"train": TRAINED_ESTIMATORS, "workers": 1} if task in TRAINING_TASKS else {}
    # The audit would make again a row whose model it cannot find.
    entries = estimators(task, dpo, teacher)
    entries = {name: entry for name, entry in entries.items() if name not in recorded or name in TRAINED_ESTIMATORS}
    credit.audit(entries, task, add_to=file, progress=False, **training)
    if training:
        measure_trained(task, entries)


def trained_file(task: str) -> Path:
    return results_file(f"{task} trained")


def measure_trained(task: str, entries: dict[str, Any]) -> None:
    """The score, the verdict and the compute of the estimators that were trained."""
    if trained_file(task).exists():
        return
    trained = {name: entries[name] for name in TRAINED_ESTIMATORS}
    table = credit.audit(trained, task, progress=False).table
    chains = by_name(list(CONTROLS)) | trained
    settings = {"task": task, "progress": False}
    table["flops"] = [flops_per_response(settings | {"estimator": chains[name]}) for name in table["estimator"]]
    columns = ["estimator", "score", "score_low", "score_high", "verdict", "flops"]
    table[columns].to_csv(trained_file(task), index=False, float_format="%.5g")


def confirm(task: str) -> None:
    """Train at fixed learning rates, on a warm start that no tuning has seen."""
    torch.set_num_threads(1)
    task_name, _, _ = task.partition("(")
    methods = {name: {"estimator": name, "lr": lr} for name, lr in FIXED_LRS[task_name].items()}
    sweep = credit.sweep(
        preset=task,
        base={"target": 0.9, "steps": 200, "eval_every": 0, "save_every": 0, "rollouts_every": 0},
        grid={"method": methods},
        seeds=4,
        out=Path("runs", "leaderboard", results_file(task).stem),
        workers=1,
        threads=1,
    )
    columns = ["method", "seed", "responses_to_target", "responses", "reward_calls"]
    sweep.to_frame()[columns].round(1).to_csv(results_file(task), index=False)


def cosine_cell(frame: pd.DataFrame, estimator: str, column: str) -> str:
    """The value, plus or minus the longer side of its interval."""
    if estimator not in frame.index:
        return "n/a"
    row = frame.loc[estimator]
    value = row[column]
    if math.isnan(value):
        return ""
    margin = max(row[f"{column}_high"] - value, value - row[f"{column}_low"])
    return f"{value:.2f} ± {margin:.2f}"


def cosine_table(frames: dict[str, pd.DataFrame], column: str) -> str:
    """A column for each task, and the estimators in the order of their mean lead over GRPO."""
    leads = pd.concat(frame["over_grpo"] for frame in frames.values())
    mean_leads = leads.groupby(level="estimator").mean()
    rows = [["estimator", *frames]]
    for estimator in mean_leads.sort_values().index[::-1]:
        cells = [cosine_cell(frame, estimator, column) for frame in frames.values()]
        rows.append([estimator, *cells])
    return markdown(rows, [])


def cost_table(frame: pd.DataFrame) -> str:
    rows = [["estimator", "chain", "ms", "extra samples", "reward calls", "correlation", "AUROC"]]
    for estimator, row in frame.iterrows():
        chain, _, _ = row["chain"].partition(";")
        costs = [f"{1000 * row['seconds']:.2g}", f"{row['extra_samples']:.0f}", f"{row['reward_calls']:.0f}"]
        rows.append([estimator, chain, *costs, f"{row['correlation']:.2f}", f"{row['auroc']:.2f}"])
    return markdown(rows, [])


def maze_table(frame: pd.DataFrame) -> str:
    rows = [["estimator", "batch cosine", "limit cosine", "correlation", "extra samples"]]
    for row in frame.sort_values("batch_cosine", ascending=False).to_dict("records"):
        cells = [interval_text(row, column, ".2f") for column in ("batch_cosine", "limit_cosine", "correlation")]
        rows.append([row["estimator"], *cells, f"{row['extra_samples']:.0f}"])
    return markdown(rows, [])


def trained_rows(task: str, frame: pd.DataFrame) -> pd.DataFrame:
    measured = pd.read_csv(trained_file(task)).set_index("estimator")
    trained = frame.dropna(subset="training").drop(columns=measured.columns, errors="ignore")
    return trained.join(measured).sort_values("responses")


def training_table(trained: dict[str, pd.DataFrame]) -> str:
    rows = [["task", "estimator", "lr", "responses", "gain", "gain per FLOP", "reward calls", "score", "verdict"]]
    for task, frame in trained.items():
        for estimator, row in frame.iterrows():
            lr, responses, gain = training_cells(row.to_dict())
            if row["lr_at_edge"] == 1:
                lr += " (edge)"
            per_flop = interval_text(gain_per_flop(row, row["flops"], frame["flops"]["grpo"]), "gain_per_flop", ".1f")
            calls = "" if math.isnan(row["training_calls"]) else f"{row['training_calls']:.1f}"
            rows.append([task, estimator, lr, responses, gain, per_flop, calls, f"{row['score']:.2f}", row["verdict"]])
    return markdown(rows, [])


def benchmark_table(frame: pd.DataFrame) -> str:
    rows = [["estimator", "score", "over GRPO", "extra samples", "reward calls", "verdict"]]
    for row in frame.sort_values("score", ascending=False, kind="stable").to_dict("records"):
        scores = [interval_text(row, "score", ".2f"), interval_text(row, "score_over_grpo", "+.2f")]
        costs = [f"{row['extra_samples']:.0f}", f"{row['reward_calls']:.0f}"]
        rows.append([row["estimator"], *scores, *costs, verdict_cell(row)])
    return markdown(rows, [])


def geometric_mean_cell(logs: np.ndarray, form: str) -> str:
    """The geometric mean and its interval, from the logarithms of the samples."""
    return interval_text(with_ends("mean", np.exp(mean_interval(logs))), "mean", form)


def confirmation_table() -> str:
    rows = [["task", "estimator", "responses", "gain", "reached the target"]]
    for task in TRAINING_TASKS:
        runs = pd.concat(pd.read_csv(results_file(name)) for name in on_fresh_starts(task))
        # A run that never reaches the target counts with all the responses that it used.
        runs["log_responses"] = np.log(runs["responses_to_target"].fillna(runs["responses"]))
        grpo_logs = runs[runs["method"] == "grpo"]["log_responses"].to_numpy()
        for estimator, estimator_runs in runs.groupby("method", sort=False):
            logs = estimator_runs["log_responses"].to_numpy()
            responses = geometric_mean_cell(logs, ".0f")
            gain = geometric_mean_cell(grpo_logs - logs, ".1f")  # paired by warm start and seed
            reached = f"{estimator_runs['responses_to_target'].count()} of {len(estimator_runs)}"
            rows.append([task, estimator, responses, gain, reached])
    return markdown(rows, [])


def write_page() -> None:
    frames = {task: pd.read_csv(results_file(task)).set_index("estimator") for task in sorted(TASKS)}
    trained = {task: trained_rows(task, frames[task]) for task in TRAINING_TASKS}
    tables = {
        "word_problems": benchmark_table(pd.read_csv(results_file("word_problems"))),
        "lipogram": pretrained_training.EXPERIMENTS["lipogram"].table(),
        "trained_word_problems": pretrained_training.EXPERIMENTS["word_problems"].table(),
        "benchmark_facts": score_checks.benchmark_facts(),
        "controls": score_checks.controls_table(),
        "predictions": score_checks.prediction_table(trained),
        "batch_cosine": cosine_table(frames, "batch_cosine"),
        "limit_cosine": cosine_table(frames, "limit_cosine"),
        "training": training_table(trained),
        "costs": cost_table(frames["lookup"]),
        "maze": maze_table(pd.read_csv(results_file("maze"))),
    }
    if results_file("memo(start=2)").exists():  # the last that --confirm starts
        tables["confirmation"] = confirmation_table()
    fill_tables(PAGE, tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=(*TASKS, "maze", "word_problems"))
    parser.add_argument("--confirm", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    started = time.perf_counter()
    executor = get_reusable_executor(args.workers, env={"OMP_NUM_THREADS": "1"})
    if args.confirm:
        fresh_tasks = [name for task in TRAINING_TASKS for name in on_fresh_starts(task)]
        list(executor.map(confirm, fresh_tasks))
    else:
        list(executor.map(audit_task, args.tasks))
    print(f"{(time.perf_counter() - started) / 60:.1f} minutes")
    if all(results_file(task).exists() for task in (*TASKS, "maze", "word_problems")):
        write_page()


if __name__ == "__main__":
    main()
