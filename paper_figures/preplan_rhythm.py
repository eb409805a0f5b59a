"""WAAD, FAI and entropy along one response."""

from typing import Any

import numpy as np
import torch

from credit.estimators.preplan_anchor import Rhythm
from credit.views.curves import by_position
from paper_figures.common import UNTOLD, Data, Finding, as_text, from_text

NAMES = ("WAAD (tokens)", "FAI (weight)", "entropy (nats)")
SHOWN = 54  # the last ten tokens of a response have no FAI


def compute(source: Any) -> Data:
    response = source.arithmetic[int(source.arithmetic.response_lengths.argmax())]
    with torch.no_grad():
        read = Rhythm()(source.policy, response, 1.0)
    data = as_text(response, **dict(zip(NAMES, (read["waad"], read["fai"], response.signals["entropy"]), strict=True)))
    for rows in (data["ids"], data["tokens"], *data["values"].values()):
        rows[0] = rows[0][:-10][:SHOWN]
    return {"model": source.model_name, **data}


def draw(data: Data) -> Any:
    rollouts = from_text(data)
    return by_position(rollouts, rollouts.signals, NAMES, 0).figure()


def judge(data: Data) -> Finding:
    waad, _, entropy = (data["values"][name][0] for name in NAMES)
    return Finding(
        "WAAD peaks where a phrase opens and entropy is high, and an FAI peak follows (Qwen3-4B-Base).",
        f"{data['model']}: the response of the maps above.",
        f"WAAD and entropy correlate at {np.corrcoef(waad, entropy)[0, 1]:.2f} here. The next figure counts many.",
        UNTOLD,
    )
