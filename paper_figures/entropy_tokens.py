"""The tokens with the highest and the lowest mean entropy."""

from collections import defaultdict
from typing import Any

import numpy as np

from paper_figures.common import COLOURS, Data, Estimate, Finding, above_zero, panels

READS_GSM8K = True
CONNECTIVES = set("wait however thus so since therefore but because now then first next if also let suppose".split())  # noqa: SIM905
SHOWN = 15


def compute(source: Any) -> Data:
    rollouts, least = source.gsm8k, 2 if source.small else 20
    seen, by_prompt = defaultdict(list), defaultdict(lambda: defaultdict(list))
    rows = zip(rollouts.groups.tolist(), rollouts.tokens(), rollouts.unpad(rollouts.signals["entropy"]), strict=True)
    for group, tokens, entropies in rows:
        for token, entropy in zip(tokens, entropies, strict=True):
            seen[token].append(entropy)
            if token.strip().lower() in CONNECTIVES:
                by_prompt[group]["connective"].append(entropy)
            elif token.strip() and not token[0].isspace() and token.isalnum():
                by_prompt[group]["fragment"].append(entropy)
    ranked = sorted((*Estimate.of(each), token) for token, each in seen.items() if len(each) >= least)
    gaps = [np.mean(own["connective"]) - np.mean(own["fragment"]) for own in by_prompt.values() if len(own) == 2]
    return {
        "model": source.model_name,
        "least": least,
        "highest": ranked[::-1][:SHOWN],
        "lowest": ranked[:SHOWN],
        "gaps": gaps,
    }


def draw(data: Data) -> Any:
    figure, (row,) = panels(1, 2, 2.6, sharex=True)
    for axes, side, colour in zip(row, ("highest", "lowest"), COLOURS[1::-1], strict=True):
        means, lows, highs, tokens = zip(*data[side], strict=True)
        axes.barh(range(len(tokens)), means, color=colour)
        axes.hlines(range(len(tokens)), lows, highs, color="0.2", linewidth=0.8)
        axes.set_yticks(range(len(tokens)), map(repr, tokens), family="monospace")
        axes.set(xlabel="mean entropy (nats)", title=side, ylim=(len(tokens) - 0.5, -0.5))
    return figure


def judge(data: Data) -> Finding:
    gap = Estimate.of(data["gaps"])
    return Finding(
        'connectives such as "wait" and "however" have the most entropy; word endings and maths the least (Qwen3-8B).',
        f"{data['model']} on GSM8K; tokens seen at least {data['least']} times, with intervals over their occurrences.",
        f"{len(CONNECTIVES)} listed connectives exceed digits and word endings by {gap:.2f} nats.",
        above_zero(gap),
    )
