"""The picture at the top of the README: `credit.compare` on distilgpt2 and a sentiment classifier.

python -m experiments.readme_picture --out docs/compare.png
"""

import argparse
from pathlib import Path

import credit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    policy = credit.Policy.load("distilbert/distilgpt2")
    classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rollouts = policy.sample(
        ["The movie was"], group_size=8, reward=classifier, max_new_tokens=16, temperature=0.8, seed=0
    )
    chains = {
        "grpo": "grpo",
        "entropy_forks": "entropy_forks",
        "thr": "thr(threshold=0.5)",
        "abc": "abc(beta=1) | group_returns(gamma=0)",
        "shap": "shap(keep_sum=False) | group_returns(gamma=0)",
    }
    best_and_worst = [int(rollouts.rewards.argmax()), int(rollouts.rewards.argmin())]
    view = credit.compare(rollouts, chains).show(shared=False).only(best_and_worst)
    view.save(args.out, width=8.5, font_size=10)


if __name__ == "__main__":
    main()
