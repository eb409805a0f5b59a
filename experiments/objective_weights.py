"""Draws each objective's gradient weight against the ratio, by differentiating its loss.

python -m experiments.objective_weights [--out docs/objective_weights.png]
"""

import argparse
import math

import torch
from matplotlib import pyplot

import credit
from experiments.measuring import ROOT

# For each panel: the objective, and the `constants` that its loss reads.
PANELS = {
    "clip": ("clip", {}),
    "DAPO": ("clip(eps_high=0.28, dual_clip=10)", {}),
    "gspo_token (the response's ratio)": ("gspo_token", {}),
    "cispo": ("cispo", {}),
    "sapo": ("sapo", {}),
    "ce_gppo": ("ce_gppo", {}),
    "archer, an uncertain token": ("archer", {"high_entropy": True}),
    "aspo, a sure token": ("aspo", {"high_entropy": False}),
    "dcpo, old probability 0.1": ("dcpo", {}),
    "lp_reg, a rare token, proxy at r = 1.5": ("lp_reg", {"proxy": math.log(0.15)}),
    "kl_cov, chosen": ("kl_cov", {"chosen": True}),
    "clip_cov, chosen": ("clip_cov", {"chosen": True}),
}


def gradient_weights(
    objective: str, constants: dict[str, float], ratios: torch.Tensor, advantage: float
) -> torch.Tensor:
    """-(d loss / d logprob) / A, for tokens that each had the probability 0.1 and are a response of their own."""
    old_logprobs = torch.full_like(ratios, math.log(0.1))
    logprobs = (old_logprobs + ratios.log()).requires_grad_()
    per_token = {name: torch.full(ratios.shape, value) for name, value in constants.items()}
    if "proxy" in per_token:
        per_token["chosen"] = logprobs < per_token["proxy"]
    tokens = credit.Tokens(
        logprobs=logprobs,
        entropy=torch.ones_like(ratios),
        old_logprobs=old_logprobs,
        advantages=torch.full_like(ratios, advantage),
        rows=torch.arange(len(ratios)),
        constants=per_token,
    )
    loss = credit.Objective.build(objective).token_loss(tokens).sum()
    (gradient,) = torch.autograd.grad(loss, logprobs)
    return -gradient / advantage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=ROOT / "docs/objective_weights.png")
    args = parser.parse_args()
    ratios = torch.logspace(-0.8, 0.99, 2000, dtype=torch.float64)
    figure, panels = pyplot.subplots(3, 4, figsize=(11, 6.6), sharex=True, sharey=True, layout="constrained")
    for axes, (title, (objective, constants)) in zip(panels.flat, PANELS.items(), strict=True):
        for advantage, style in ((1, "-"), (-1, "--")):
            weights = gradient_weights(objective, constants, ratios, advantage)
            axes.plot(ratios, weights, style, label=f"A = {advantage:+}")
        axes.axvline(1, color="grey", linewidth=0.5)
        axes.set(xscale="log", ylim=(-1, 5.5))
        axes.set_title(title, fontsize=10)
        axes.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["1/4", "1/2", "1", "2", "4", "8"])
        axes.minorticks_off()
    panels[0, 0].legend(loc="upper left")
    figure.supxlabel("ratio r")
    figure.supylabel("weight: -(d loss / d logprob) / A")
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
