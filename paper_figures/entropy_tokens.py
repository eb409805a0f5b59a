"""The tokens with the highest and the lowest mean entropy."""

from collections import defaultdict
from typing import Any

import numpy as np

from credit.paper_figures.claims import Claim, Estimate, Finding
from credit.paper_figures.common import COLOURS, Data, panels

READS_GSM8K = True
CONNECTIVES = set("wait however thus so since therefore but because now then first next if also let suppose".split())  # noqa: SIM905
SHOWN = 15


def is_fragment(token: str) -> bool:
    """A digit, or the end of a word: letters or digits with no space before them."""
    return token.isalnum()


def compute(source: Any) -> Data:
    rollouts = source.gsm8k
    by_token = defaultdict(list)
    connectives_by_prompt = defaultdict(list)
    fragments_by_prompt = defaultdict(list)
    rows = zip(rollouts.groups.tolist(), rollouts.tokens(), rollouts.unpad(rollouts.signals["entropy"]), strict=True)
    for prompt, tokens, entropies in rows:
        for token, entropy in zip(tokens, entropies, strict=True):
            by_token[token].append(entropy)
            if token.strip().lower() in CONNECTIVES:
                connectives_by_prompt[prompt].append(entropy)
            elif is_fragment(token):
                fragments_by_prompt[prompt].append(entropy)

    min_count = 2 if source.small else 20
    frequent = {token: Estimate.of(values) for token, values in by_token.items() if len(values) >= min_count}
    ranked = sorted((entropy.mean, entropy.low, entropy.high, token) for token, entropy in frequent.items())
    gaps = [
        np.mean(connectives) - np.mean(fragments_by_prompt[prompt])
        for prompt, connectives in connectives_by_prompt.items()
        if prompt in fragments_by_prompt
    ]
    return {
        "model": source.model_name,
        "least": min_count,
        "highest": ranked[::-1][:SHOWN],
        "lowest": ranked[:SHOWN],
        "gaps": gaps,
    }


def draw(data: Data) -> Any:
    figure, all_axes = panels(1, 2, height=2.6, sharex=True)
    colours = {"highest": COLOURS[1], "lowest": COLOURS[0]}
    for axes, (side, colour) in zip(all_axes, colours.items(), strict=True):
        means, lows, highs, tokens = zip(*data[side], strict=True)
        axes.barh(range(len(tokens)), means, color=colour)
        axes.hlines(range(len(tokens)), lows, highs, color="0.2", linewidth=0.8)
        axes.set_yticks(range(len(tokens)), map(repr, tokens), family="monospace")
        axes.set(xlabel="mean entropy (nats)", title=side, ylim=(len(tokens) - 0.5, -0.5))
    return figure


def judge(data: Data) -> Finding:
    claim = Claim("Connectives have more entropy than digits and word endings", 0.2, form="+.2f", samples="prompts")
    return Finding(
        paper='connectives such as "wait" and "however" have the most entropy; word endings and maths the least '
        "(Qwen3-8B).",
        model=data["model"],
        scale=f"GSM8K, in nats, with {len(CONNECTIVES)} listed connectives. The plot has the tokens seen at least "
        f"{data['least']} times, with intervals over their occurrences.",
        results=(claim.judge(data["gaps"]),),
    )
