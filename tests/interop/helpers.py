"""One small table of responses, in several forms."""

import json

ROWS = [("Q; 1", "NA", 1.0), ("Q2", ' a,"b"\nc', 0.5), ("Q; 1", "007", 0.0), ("Q2", "", None)]
CSV = 'prompt,response,reward\nQ; 1,NA,1\nQ2," a,""b""\nc",0.5\nQ; 1,007,0\nQ2,,\n'
DICTS = [dict(zip(("prompt", "response", "reward"), row, strict=True)) for row in ROWS]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def summary(rollouts):
    rewards = [None if reward != reward else reward for reward in rollouts.rewards.tolist()]
    return list(zip(rollouts.columns["prompt"], map("".join, rollouts.tokens()), rewards, strict=True))
