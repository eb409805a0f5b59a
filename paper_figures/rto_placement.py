"""DPO's reward on each token, at the end of each step, or on the last token."""

from typing import Any

import credit
from paper_figures.common import NO_CONDITION, Data, Finding, above_zero, paired_difference, training_curves

METRICS = {"eval/reward": "reward model's score, held out"}


def compute(source: Any) -> Data:
    settings = {"reward": "chain_model", "groups": 16 if source.small else 256, "progress": False}
    run = credit.train_dpo("chain", out=source.folder / "dpo-chain", resume=True, **settings)
    return source.train("rto", list(METRICS), dpo=run.folder)


def draw(data: Data) -> Any:
    return training_curves(data["curves"], METRICS)


def judge(data: Data) -> Finding:
    methods = data["curves"][NO_CONDITION]
    token_over_sentence = paired_difference(methods, "token", "sentence")
    sentence_over_last = paired_difference(methods, "sentence", "last token")
    token_over_ppo = paired_difference(methods, "token", "PPO")
    return Finding(
        "on AlpacaEval 2, token rewards score 27.0, sentences 23.8, the last token 21.1 and PPO 19.5 (Llama-3-8B).",
        f"chain with its tiny reward model, {data['scale']}. A sentence is a step of three tokens.",
        f"token leads sentence by {token_over_sentence:+.3f}, sentence leads last token by {sentence_over_last:+.3f}, "
        f"and token leads PPO by {token_over_ppo:+.3f}.",
        above_zero(token_over_sentence, sentence_over_last),
    )
