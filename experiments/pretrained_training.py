"""Compares the estimators in training pretrained models. The runs are kept in experiments/results/pretrained.

python -m experiments.pretrained_training lipogram [--estimators NAME ...]
python -m experiments.pretrained_training word_problems --figure    # the runs of the gallery's word_problem_training
"""

import argparse

from experiments.measuring import ROOT
from experiments.tuned_training import Experiment

RESULTS = ROOT / "experiments/results/pretrained"
# The figure's claim, for each of four papers: on word problems its method needs fewer responses than GRPO.
# The smallest gain that matters is 1.5 times. GRPO's log responses have a standard deviation of 0.25 over seeds,
# so a difference of two runs has about 0.35, and eight seeds detect that gain four times in five.
FIGURE_ESTIMATORS = ("grpo", "tempo", "ktae", "thr", "entropy_forks")
FIGURE_SEEDS = tuple(range(2, 10))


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
    parser.add_argument("--figure", action="store_true")
    args = parser.parse_args()
    experiment = EXPERIMENTS[args.task]
    if args.figure:
        for name in args.estimators or FIGURE_ESTIMATORS:
            experiment.runs_at(name, experiment.tuned_lr(name), FIGURE_SEEDS)
        return
    experiment.run(args.estimators)
    print(experiment.table())


if __name__ == "__main__":
    main()
