"""The mean attention of the most local heads, and of the most global."""

from typing import Any

import numpy as np
import torch

from credit.estimators.preplan_anchor import Rhythm, middle_layers
from paper_figures.common import UNTOLD, Data, Finding, panels


def compute(source: Any) -> Data:
    response, rhythm = source.arithmetic[int(source.arithmetic.response_lengths.argmax())], Rhythm()
    maps = source.policy.read_attention(response, middle_layers, lambda layer: layer)[0].cpu()
    order, count = rhythm.per_head(maps)[:, 0].mean(-1).argsort(), max(1, int(rhythm.head_fraction * len(maps)))
    thousandths = [
        (1000 * maps[heads].mean(0)[:, -maps.shape[1] :]).round() for heads in (order[:count], order[-count:])
    ]
    local, far = (each.to(torch.int) for each in thousandths)
    return {"model": source.model_name, "heads": [count, len(maps)], "local": local, "global": far}


def draw(data: Data) -> Any:
    figure, (row,) = panels(1, 2, 2.4)
    for axes, name in zip(row, ("local", "global"), strict=True):
        weights = np.array(data[name]) / 1000
        image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=np.quantile(weights, 0.995))
        axes.set(title=f"{name} heads", xlabel="response token attended to", ylabel="response token attending")
        figure.colorbar(image, label="attention weight", extend="max", shrink=0.85)
    return figure


def judge(data: Data) -> Finding:
    local, far = (np.array(data[name]) / 1000 for name in ("local", "global"))
    near = [np.triu(each, -3).sum() / len(each) for each in (local, far)]
    return Finding(
        "local heads make a sawtooth along the diagonal, and global heads vertical stripes (Qwen3-4B-Base).",
        f"{data['model']}: a response of {len(local)} tokens; {data['heads'][0]} of {data['heads'][1]} heads each.",
        f"{near[0]:.0%} of the local heads' attention is within three tokens, and {near[1]:.0%} of the global heads'. "
        f"{1 - far.sum() / len(far):.0%} of the latter goes to the prompt, which is not drawn.",
        UNTOLD,
    )
