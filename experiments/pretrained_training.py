"""Compares the estimators in training pretrained models. The runs are kept in experiments/results/pretrained.

python -m experiments.pretrained_training lipogram [--estimators NAME ...]
"""

import argparse

from experiments.measuring import ROOT
from experiments.tuned_training import Experiment

RESULTS = ROOT / "experiments/results/pretrained"


def _estimators(threshold: float | None) -> dict[str, str]:
    split = "" if threshold is None else f"(threshold={threshold})"
    plain = {name: name for name in ("grpo", "control_variate", "counterfactual", "tempo", "entropy_forks", "gae")}
    return plain | {"ktae": f"ktae{split}", "thr": f"thr{split}"}


EXPERIMENTS = {
    "lipogram": Experiment(
        RESULTS / "lipogram.jsonl",
        {"task": "lipogram", "lr": 1.6e-3, "target": 0.6, "steps": 40},
        _estimators(threshold=0.5),  # half-way from the starting reward to the target
    ),
    "word_problems": Experiment(
        RESULTS / "word_problems.jsonl",
        {
            "task": "word_problems",
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "depth": 1,
            "max_new_tokens": 48,
            "eval_samples": 2,
            "lr": 3e-5,
            "target": 0.5,
            "steps": 48,
        },
        _estimators(threshold=None),
        keeps_curves=True,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=EXPERIMENTS)
    parser.add_argument("--estimators", nargs="*", default=())
    args = parser.parse_args()
    experiment = EXPERIMENTS[args.task]
    experiment.run(args.estimators)
    print(experiment.table())


if __name__ == "__main__":
    main()
