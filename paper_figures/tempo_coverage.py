"""The share of tokens that get credit from the tree, by group size."""

from typing import Any

import numpy as np
import torch

import credit
from paper_figures.common import COLOURS, Data, Estimate, Finding, above_zero, panels, plot_band

SIZES = (2, 4, 8, 16)


def compute(source: Any) -> Data:
    rollouts = source.arithmetic
    ids = rollouts.unpad(rollouts.response_ids)
    rows = torch.arange(len(rollouts))
    tokens_per_prompt = rollouts.response_lengths.view(-1, 16).sum(-1)
    shares = []
    for size in SIZES:  # each prompt's sixteen responses, cut into groups
        regrouped = credit.Rollouts.from_lists(ids, rollouts.rewards.tolist(), groups=(rows // size).tolist())
        td_errors = credit.estimate(regrouped, "tempo").details["td"]
        credited_per_response = (td_errors.abs() > 1e-6).sum(-1)
        shares.append(credited_per_response.view(-1, 16).sum(-1) / tokens_per_prompt)
    return {
        "model": source.model_name,
        "shares": torch.stack(shares, 1),
        "length": rollouts.response_lengths.float().mean(),
    }


def draw(data: Data) -> Any:
    figure, (axes,) = panels(1, 1)
    plot_band(axes, SIZES, 100 * np.array(data["shares"]), COLOURS[0])
    axes.set(xscale="log", xlabel="responses in a group", ylabel="tokens with tree credit (%)", ylim=(0, None))
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.minorticks_off()
    return figure


def judge(data: Data) -> Finding:
    shares = np.array(data["shares"])
    in_groups_of = dict(zip(SIZES, shares.T, strict=True))
    return Finding(
        "this is its reviewers' claim: samples diverge early, so most tokens get plain GRPO.",
        f"{data['model']} on {len(shares)} word problems, with responses of {data['length']:.0f} tokens on average.",
        f"the tree credits {Estimate.of(in_groups_of[8]):.1%} of the tokens in groups of 8, and "
        f"{Estimate.of(in_groups_of[16]):.1%} in groups of 16.",
        above_zero(Estimate.of(0.5 - in_groups_of[16])),
    )
