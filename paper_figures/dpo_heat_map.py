"""A DPO model's implicit reward on sentences that differ in one word."""

from itertools import product
from typing import Any

import numpy as np

import credit
from paper_figures.common import Data, Estimate, Finding, above_zero, as_text, from_text

FRAMES = (
    ("The movie was", " two hours long and {} from the first scene."),
    ("This hotel is", " near the station, and the rooms are {} in winter."),
    ("The book is", " a {} story about two sisters and a farm."),
    ("This meal was", " served at noon and it was {} as usual."),
)
WORDS = (("wonderful", "terrible"), ("great", "awful"), ("beautiful", "boring"), ("good", "bad"), ("lovely", "dull"))


def compute(source: Any) -> Data:
    settings = {"groups": 8 if source.small else 96, "epochs": 3, "progress": False}
    settings |= {"model": source.model} if source.model else {}
    run = credit.train_dpo("sentiment", out=source.folder / "dpo-sentiment", resume=True, **settings)
    cases = [(prompt, frame.format(word), word) for (prompt, frame), pair in product(FRAMES, WORDS) for word in pair]
    prompts, texts, words = zip(*cases, strict=True)
    rollouts = credit.Rollouts.from_texts(run.policy.tokenizer, prompts, texts, [1, 0] * (len(cases) // 2))
    reward = credit.estimate(rollouts, "dpo_reward", dpo=run.policy, reference=run.settings["model"]).details[
        "dpo_reward"
    ]
    ranks = []
    for text, word, tokens, values in list(zip(texts, words, rollouts.tokens(), rollouts.unpad(reward), strict=True))[
        1::2
    ]:
        place = np.searchsorted(np.cumsum(list(map(len, tokens))), text.index(word), side="right")
        ranks.append((np.delete(values, place) > values[place]).mean())
    shown = [2 * (len(WORDS) + 1) * frame + side for frame in range(len(FRAMES)) for side in (0, 1)]
    return {
        "model": run.settings["model"].split("/")[-1],
        "steps": len(run.metrics),
        "ranks": ranks,
        **as_text(rollouts[shown], dpo_reward=reward[shown]),
    }


def draw(data: Data) -> Any:
    return from_text(data).show("dpo_reward").figure()


def judge(data: Data) -> Finding:
    return Finding(
        "the implicit reward singles out errors put into a response (Pythia 2.8B on summaries, as we recall).",
        f"{data['model']} after {data['steps']} steps of DPO towards positive text; {len(data['ranks'])} sentences "
        f"with one negative word, from {len(FRAMES)} frames, and an interval over sentences.",
        f"that word's reward is below {Estimate.of(data['ranks']):.0%} of the sentence's others, against half.",
        above_zero(Estimate.of(np.array(data["ranks"]) - 0.5)),
    )
