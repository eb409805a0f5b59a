"""Learning curves of the estimators that read a model, beside sparse GRPO and PPO.

    python -m experiments.model_learning chain_model --out chain_model.json
    python -m experiments.model_learning chain_answer --out chain_answer.json
    python -m experiments.model_learning sentiment --seeds 1 --out sentiment.json

All use the preset's learning rate, untuned: this shows which learn, not which is best. The first two train on chain,
with its tiny reward model or its true grader; the curves and held-out figures of both are the true grader's. Runs
that `--out` already holds are not repeated.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import torch

import credit
from experiments.measuring import write

EXPLAINED = ("abc", "shap(budget=32)", "lime(budget=32)", "integrated_gradients(budget=8)", "red")
ESTIMATORS = {
    "chain_model": (
        "grpo",
        "dr_grpo",
        "gae",
        "uniform",
        *EXPLAINED,
        "abc | gae",
        "abc(attention=policy)",
        "shap(budget=32) | gae",
        "shap(budget=32) | group_returns(gamma=0)",
        "red | group_returns(gamma=0)",
        "thr(threshold=0.5)",
        "thr(p=0.1, threshold=0.5)",
        "thr(p=-0.1, threshold=0.5)",
        "thr(variant=nthr, threshold=0.5)",
        "preplan_anchor(horizon_lo=2)",
        "dpo_reward",
        "rto",
        "prime",
        "prime(batch_norm=False)",
        "mix(shap=0.3, lime=0.2, attention=0.3, budget=32)",
    ),
    "chain_answer": ("grpo", "gae", "prime", "prime(batch_norm=False)"),
    "sentiment": ("grpo", "gae", *EXPLAINED),
}
NEED_A_DPO_MODEL = ("dpo_reward", "rto")
SETTINGS = {
    "chain_answer": {"steps": 60, "eval_prompts": 0},
    "chain_model": {"steps": 60, "reward": "chain_model,chain_answer", "reward_weights": (1, 0), "eval_prompts": 0},
    "sentiment": {"steps": 20},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=ESTIMATORS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = json.loads(args.out.read_text())["runs"] if args.out.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(args.seeds):
            for index, estimator in enumerate(ESTIMATORS[args.suite]):
                runs = results.setdefault(estimator, [])
                if len(runs) != seed:  # already recorded
                    continue
                runs.append(learn(args.suite, estimator, seed, Path(folder), run_name=f"{index}-{seed}"))
                print(estimator, seed, runs[-1]["held_out"], flush=True)
                write({"runs": results}, args.out)


def learn(suite: str, estimator: str, seed: int, folder: Path, run_name: str) -> dict[str, object]:
    task, _, _ = suite.partition("_")
    settings = SETTINGS[suite] | {"seed": seed, "eval_every": 0, "rollouts_every": 0, "progress": False}
    if estimator in NEED_A_DPO_MODEL:
        settings["dpo"] = folder / f"dpo-{seed}"
        credit.train_dpo(task, reward="chain_model", seed=seed, progress=False, out=settings["dpo"], resume=True)
    run = credit.train(task, estimator=estimator, **settings, out=folder / run_name)

    held_out = true_held_out_reward(run.policy) if task == "chain" else run.evaluations[-1]["reward"]
    responses_per_step = run.settings["prompts_per_step"] * run.settings["group_size"]
    true_rewards = [row.get("reward/chain_answer", row["reward"]) for row in run.metrics]
    return {
        "held_out": held_out,
        "last_training_reward": fmean(row["reward"] for row in run.metrics[-5:]),
        "seconds_a_step": fmean(row["seconds"] for row in run.metrics[1:]),
        "reward_calls_a_response": fmean(row["reward_calls"] for row in run.metrics) / responses_per_step,
        "curve": " ".join(f"{reward:.2f}" for reward in true_rewards),
    }


def true_held_out_reward(policy: credit.Policy) -> float:
    """On chain, by its true grader, whatever the policy was trained on."""
    task = credit.Task.build("chain")
    _, prompts = task.data()
    rollouts = policy.sample(prompts, group_size=4, reward=task.reward("chain_answer"), max_new_tokens=13, seed=0)
    return float(rollouts.rewards.mean())


if __name__ == "__main__":
    main()
