"""Compares the estimators in training pretrained models. The runs are kept in experiments/results/pretrained.

python -m experiments.pretrained_training lipogram [--estimators NAME ...]
python -m experiments.pretrained_training word_problems --verdicts
"""

import argparse
import math
from collections.abc import Sequence

from credit.paper_figures.claims import Claim
from credit.views.tables import markdown
from experiments.measuring import ROOT
from experiments.tuned_training import Experiment

RESULTS = ROOT / "experiments/results/pretrained"
PAPER_METHODS = ("tempo", "ktae", "thr", "entropy_forks")
# Fixed before the runs. On word problems, GRPO's log responses have a standard deviation of 0.25 over seeds. So a
# difference of two runs has about 0.35, and eight seeds detect this gain four times in five.
SMALLEST_GAIN = 1.5
VERDICT_SEEDS = tuple(range(2, 10))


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


def verdicts(experiment: Experiment, names: Sequence[str], seeds: Sequence[int] = VERDICT_SEEDS) -> str:
    """Makes the runs that are missing, and judges whether each estimator needs fewer responses than GRPO."""
    log_responses = {}
    for name in ("grpo", *names):
        runs = experiment.runs_at(name, experiment.tuned_lr(name), seeds)
        log_responses[name] = experiment.log_responses(runs)
    rows = [["claim", "log of the gain", "smallest that matters", "verdict"]]
    for name in names:
        claim = Claim(f"{name} needs fewer responses than GRPO", math.log(SMALLEST_GAIN), form="+.2f")
        rows.append(list(claim.judge(log_responses["grpo"] - log_responses[name])))
    return markdown(rows, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=EXPERIMENTS)
    parser.add_argument("--estimators", nargs="*", default=())
    parser.add_argument("--verdicts", action="store_true", help="judge the papers' methods, on eight seeds")
    args = parser.parse_args()
    experiment = EXPERIMENTS[args.task]
    if args.verdicts:
        print(verdicts(experiment, args.estimators or PAPER_METHODS))
        return
    experiment.run(args.estimators)
    print(experiment.table())


if __name__ == "__main__":
    main()
