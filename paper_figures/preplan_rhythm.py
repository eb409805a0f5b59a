"""WAAD, FAI and entropy along one response."""

from typing import Any

import numpy as np

import credit
from credit.paper_figures.claims import Finding
from credit.paper_figures.common import Data, rollouts_from_data, rollouts_to_data

WAAD = "WAAD (tokens)"
FAI = "FAI (weight)"
ENTROPY = "entropy (nats)"
TAIL = 10  # the last tokens of a response, which have no FAI
SHOWN = 54


def compute(source: Any) -> Data:
    response = source.longest_answer
    details = credit.estimate(response, "preplan_anchor", policy=source.policy).details
    signals = {WAAD: details["waad"], FAI: details["fai"], ENTROPY: response.signals["entropy"]}
    data = rollouts_to_data(response, **signals)
    for rows in (data["ids"], data["tokens"], *data["values"].values()):
        rows[0] = rows[0][:-TAIL][:SHOWN]
    return {"model": source.model_name, **data}


def draw(data: Data) -> Any:
    return credit.estimate(rollouts_from_data(data)).plot(WAAD, FAI, ENTROPY).figure()


def judge(data: Data) -> Finding:
    (waad,) = data["values"][WAAD]
    (entropy,) = data["values"][ENTROPY]
    return Finding(
        paper="WAAD peaks where a phrase opens and entropy is high, and an FAI peak follows (Qwen3-4B-Base).",
        model=data["model"],
        scale="the response of the maps above.",
        remark=f"WAAD and entropy correlate at {np.corrcoef(waad, entropy)[0, 1]:.2f} here. The next figure counts "
        "many.",
    )
