"""Audits every estimator on every task with known credit, and writes the tables of docs/leaderboard.md.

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
from credit.audits.results import training_cells
from credit.sweeps.intervals import mean_interval, with_ends
from credit.views.tables import interval_text, markdown
from experiments.measuring import ROOT

RESULTS, PAGE = ROOT / "experiments/results/leaderboard", ROOT / "docs/leaderboard.md"
TASKS = ("relay", "lookup", "memo", "chain(fillers=3)", "chain", "pivot")
TRAINED_ON = ("lookup", "relay", "memo")
# Deleting a token would move every later one to another item.
BLANK, LOCAL = "placeholder='='", "group_returns(gamma=0)"
OURS = {
    "counterfactual": "counterfactual",
    "counterfactual(edits=4)": "counterfactual(edits=4)",
    "probe": "probe",
}
TRAINED = [*OURS, "leave_one_out", "tempo", "gae", "red"]
# For --confirm. Chosen from trials on the warm starts numbered 0 and 100; our estimators were developed on the second.
FIXED_RATES = {
    "lookup": {"grpo": 2e-3, "oracle": 4e-3, "counterfactual": 4e-3, "counterfactual(edits=4)": 4e-3, "probe": 2e-3},
    "relay": {"grpo": 1e-3, "oracle": 4e-3, "counterfactual": 4e-3, "counterfactual(edits=4)": 2e-3, "probe": 2e-3},
    "memo": {"grpo": 1e-3, "oracle": 1e-3, "probe": 1e-3},
}


def estimators(task: str, dpo: Path) -> dict[str, Any]:
    """Those that apply: some need rewards of 0 or 1, and some a final answer to vote on."""
    recipes = ["bnpo", "dler", "em_rl_sequence", "em_rl_token", "endogenous", "gtpo_conflict", "hapo", "hicra", "lopti"]
    recipes += ["pf_ppo", "rl_zvp", *(["copo", "spine"] if "chain" in task else [])]
    stages = ["advantage_reweighting", "d3s", "t_spmo", "vppo", *(["ttrl"] if "chain" in task else [])]
    stages += [] if task in ("lookup", "relay") else ["noisy_backward", "noisy_forward"]
    plain = ("dr_grpo", "rloo", "reinforce_pp", "gae", "tempo", "entropy_forks", "preplan_anchor", "uniform", "prime")
    chain = "chain" in task
    steps = f"segments=tokens, every={3 if chain else 4}"
    return {
        **OURS,
        "leave_one_out": f"leave_one_out({BLANK}) | {LOCAL}",
        **{name: name for name in plain},
        "ktae": "ktae(threshold=0.5)",
        "thr": "thr(threshold=0.5)",
        "nthr": "thr(variant=nthr, threshold=0.5)",
        "abc": "abc(attention=policy)",
        "red": f"red({BLANK}) | {LOCAL}",
        "shap": f"shap({BLANK}, budget=65, keep_sum=False) | {LOCAL}",
        "lime": f"lime({BLANK}, budget=65, keep_sum=False) | {LOCAL}",
        "mix": f"mix({BLANK}, budget=65, shap=0.5)",
        **{name: {"recipe": name} for name in recipes},
        **{name: name for name in stages},
        "decs": "decs(chunk=4, threshold=0.5)",
        "effective_rank": "effective_rank(stride=3)",
        "entropy_gtpo": "entropy_gtpo(threshold=0.5)",
        "grpo_s": "grpo_s(threshold=0.5)",
        "par": "par(samples=4) | gae",
        "dcpo": "dcpo",
        "ma_rlhf": {"recipe": "ma_rlhf"},
        "segment_reward": f"segment_reward({steps}) | {LOCAL}",
        "vineppo": f"vineppo({steps})",
        "spo_chain": "spo_chain",
        **{name: {"estimator": name, "branching": (2, 2, 2) if chain else (2, 2)} for name in ("spo_tree", "treepo")},
        "spans": {"estimator": f"spans(outcome=0) | {LOCAL}", "reward": "marked"},
        "text2grad": {"recipe": "text2grad", "reward": "marked"},
        "fspo": {"estimator": "fspo(threshold=0.5)", "reward": "marked"},
        "rlmec": {"estimator": "rlmec(threshold=0.5)", "reward": "marked"},
        "rank_grpo": {"estimator": "rank_grpo(delimiter=' ', items=32, length_bonus=0)", "reward": "marked"},
        "dpo_reward": {"estimator": f"dpo_reward | {LOCAL}", "dpo": dpo},
        "rto": {"estimator": "rto", "dpo": dpo},
    }


ON_THE_MAZE = {
    **{name: name for name in ("dr_grpo", "tempo", "gae", "gigpo", "poad", "turn_gae", "entropy_forks")},
    "gigpo(gamma=1)": "gigpo(gamma=1)",
    "poad(bootstrap=False)": "poad(bootstrap=False)",
    "vineppo": "vineppo(segments=turns, every=4, samples=4)",
}


def file_of(task: str) -> Path:
    return RESULTS / f"{re.sub(r'[^a-z0-9]+', '-', task).strip('-')}.csv"


def audit_task(task: str) -> None:
    torch.set_num_threads(1)
    if task == "maze":
        credit.audit(ON_THE_MAZE, task, add_to=file_of(task), progress=False)
        return
    dpo = Path("runs", "leaderboard", f"dpo-{file_of(task).stem}")
    made = set(pd.read_csv(file_of(task))["estimator"]) if file_of(task).exists() else set()
    if not made >= {"dpo_reward", "rto"}:
        credit.train_dpo(task, out=dpo, resume=True, progress=False)
    training = {"train": TRAINED, "workers": 1} if task in TRAINED_ON else {}
    credit.audit(estimators(task, dpo), task, add_to=file_of(task), progress=False, **training)


def confirm(task: str) -> None:
    """On a warm start that no tuning has seen."""
    torch.set_num_threads(1)
    rates = FIXED_RATES[task.partition("(")[0]]
    done = credit.sweep(
        preset=task,
        base={"target": 0.9, "steps": 200, "eval_every": 0, "save_every": 0, "rollouts_every": 0},
        grid={"method": {name: {"estimator": name, "lr": rate} for name, rate in rates.items()}},
        seeds=4,
        out=Path("runs", "leaderboard", file_of(task).stem),
        workers=1,
        threads=1,
    )
    columns = ["method", "seed", "responses_to_target", "responses", "reward_calls"]
    done.to_frame()[columns].round(1).to_csv(file_of(task), index=False)


def screen_table(frames: dict[str, pd.DataFrame], column: str) -> str:
    def cell(row: Any) -> str:
        reach = max(row[f"{column}_high"] - row[column], row[column] - row[f"{column}_low"])
        return "" if math.isnan(row[column]) else f"{row[column]:.2f} ± {reach:.2f}"

    order = pd.concat(frame["over_grpo"] for frame in frames.values()).groupby(level=0).mean().sort_values()[::-1]
    rows = [
        [name, *(cell(frame.loc[name]) if name in frame.index else "n/a" for frame in frames.values())]
        for name in order.index
    ]
    return markdown([["estimator", *frames], *rows], [])


def cost_table(frame: pd.DataFrame) -> str:
    rows = [
        [
            name,
            row["chain"].partition(";")[0],
            f"{1000 * row['seconds']:.2g}",
            f"{row['extra_samples']:.0f}",
            f"{row['reward_calls']:.0f}",
            *(f"{row[column]:.2f}" for column in ("correlation", "auroc")),
        ]
        for name, row in frame.iterrows()
    ]
    return markdown([["estimator", "chain", "ms", "extra samples", "reward calls", "correlation", "AUROC"], *rows], [])


def maze_table(frame: pd.DataFrame) -> str:
    columns = ("batch_cosine", "limit_cosine", "correlation")
    rows = [
        [row["estimator"], *(interval_text(row, column, ".2f") for column in columns), f"{row['extra_samples']:.0f}"]
        for row in frame.to_dict("records")
    ]
    return markdown([["estimator", "batch cosine", "limit cosine", "correlation", "extra samples"], *rows], [])


def training_table(frames: dict[str, pd.DataFrame]) -> str:
    rows = []
    for task in TRAINED_ON:
        trained = frames[task].dropna(subset="training").sort_values("responses")
        for name, row in trained.iterrows():
            rate, *figures = training_cells(row.to_dict())
            calls = "" if math.isnan(row["training_calls"]) else f"{row['training_calls']:.1f}"
            rows.append([task, name, rate + " (edge)" * (row["lr_at_edge"] == 1), *figures, calls])
    return markdown([["task", "estimator", "lr", "responses", "gain", "reward calls"], *rows], [])


def confirmation_table() -> str:
    rows = []
    for task in TRAINED_ON:
        runs = pd.concat(pd.read_csv(file_of(f"{task}(start={start})")) for start in (1, 2))
        runs["needed"] = np.log(runs["responses_to_target"].fillna(runs["responses"]))
        theirs = runs[runs["method"] == "grpo"]["needed"].to_numpy()
        for name, own in runs.groupby("method", sort=False):
            row = with_ends("responses", np.exp(mean_interval(own["needed"])))
            row |= with_ends("gain", np.exp(mean_interval(theirs - own["needed"].to_numpy())))
            arrived = f"{own['responses_to_target'].count()} of {len(own)}"
            rows.append(
                [task, name, interval_text(row, "responses", ".0f"), interval_text(row, "gain", ".1f"), arrived]
            )
    return markdown([["task", "estimator", "responses", "gain", "arrived"], *rows], [])


def write_page() -> None:
    frames = {task: pd.read_csv(file_of(task)).set_index("estimator") for task in sorted(TASKS)}
    tables = {column: screen_table(frames, column) for column in ("batch_cosine", "limit_cosine")}
    tables |= {"training": training_table(frames), "costs": cost_table(frames["lookup"])}
    tables["maze"] = maze_table(pd.read_csv(file_of("maze")).sort_values("batch_cosine", ascending=False))
    tables |= {"confirmation": confirmation_table()} if file_of("memo(start=2)").exists() else {}
    text = PAGE.read_text(encoding="utf-8")
    for name, table in tables.items():
        before, opening, rest = text.partition(f"<!-- {name} -->\n")
        text = before + opening + table.rstrip() + "\n" + rest[rest.index("<!-- end -->") :]
    PAGE.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=(*TASKS, "maze"))
    parser.add_argument("--confirm", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    args, started = parser.parse_args(), time.perf_counter()
    fresh = [f"{task}(start={start})" for task in TRAINED_ON for start in (1, 2)]
    work, tasks = (confirm, fresh) if args.confirm else (audit_task, args.tasks)
    list(get_reusable_executor(args.workers, env={"OMP_NUM_THREADS": "1"}).map(work, tasks))
    print(f"{(time.perf_counter() - started) / 60:.1f} minutes")
    if all(file_of(task).exists() for task in (*TASKS, "maze")):
        write_page()


if __name__ == "__main__":
    main()
