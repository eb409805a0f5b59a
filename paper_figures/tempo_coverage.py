"""The share of tokens that get credit from the tree, by group size."""

from typing import Any

import numpy as np
import torch

import credit
from paper_figures.common import Data, Estimate, Finding, above_zero, band, panels

SIZES = (2, 4, 8, 16)


def compute(source: Any) -> Data:
    rollouts, shares = source.arithmetic, []
    rows = torch.arange(len(rollouts))
    for size in SIZES:  # each prompt's sixteen responses, cut into groups
        ids = rollouts.unpad(rollouts.response_ids)
        cut = credit.Rollouts.from_lists(ids, rollouts.rewards.tolist(), (rows // size).tolist())
        credited = (credit.estimate(cut, "tempo").details["td"].abs() > 1e-6).sum(-1)
        shares.append(credited.view(-1, 16).sum(-1) / rollouts.response_lengths.view(-1, 16).sum(-1))
    return {
        "model": source.model_name,
        "shares": torch.stack(shares, 1),
        "length": rollouts.response_lengths.float().mean(),
    }


def draw(data: Data) -> Any:
    figure, ((axes,),) = panels(1, 1)
    band(axes, SIZES, 100 * np.array(data["shares"]), 0)
    axes.set(xscale="log", xlabel="responses in a group", ylabel="tokens with tree credit (%)", ylim=(0, None))
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.minorticks_off()
    return figure


def judge(data: Data) -> Finding:
    shares = np.array(data["shares"])
    return Finding(
        "this is its reviewers' claim: samples part early, so most tokens get plain GRPO.",
        f"{data['model']} on {len(shares)} word problems, with responses of {data['length']:.0f} tokens on average.",
        f"the tree credits {Estimate.of(shares[:, 2]):.1%} of the tokens in groups of 8, and "
        f"{Estimate.of(shares[:, 3]):.1%} in groups of 16.",
        above_zero(Estimate.of(0.5 - shares[:, 3])),
    )
