"""Sweeps a home-made estimator beside GRPO and its own controls.

python -m experiments.own_estimator
"""

import argparse

import credit


@credit.stage("modifier", needs=["entropy"])
def hesitant(rollouts, so_far, strength: float = 1.0):
    """More credit where the policy was unsure."""
    return so_far.advantages * (1 + strength * rollouts.signals["entropy"])


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    sweep = credit.sweep(
        preset="chain",
        base={"steps": 20, "eval_prompts": 128},
        grid={"estimator": ["grpo", hesitant, hesitant | "shuffle"], "lr": [3e-4, 1e-3]},
        seeds=4,
        out="runs/hesitant",
    )
    report = sweep.report(baseline="grpo")
    print(report)
    report.save("runs/hesitant/report.html")


if __name__ == "__main__":
    main()
