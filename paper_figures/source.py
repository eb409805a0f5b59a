"""`Source`: the rollouts and the runs that figures are computed from, each made once."""

import hashlib
import operator
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml

import credit
from credit.training.data import load_examples
from credit.training.plan import make_plan
from paper_figures.common import NO_CONDITION, Data

SWEEPS = Path(__file__).parent.parent / "experiments/figures"
ANSWERS_PER_PROBLEM = 16
MIXED_GROUP_SIZE = 8
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROBLEMS = (
    ("A shelf holds {} books. Someone adds {} more. How many books are on it now?", operator.add),
    ("A baker has {} rolls and sells {}. How many rolls are left?", operator.sub),
    ("There are {} boxes with {} pens in each. How many pens are there?", operator.mul),
)


def last_number_is_right(completions: Sequence[str], answer: Sequence[int]) -> list[float]:
    rewards = []
    for text, expected in zip(completions, answer, strict=True):
        numbers = re.findall(r"\d+", text)
        rewards.append(float(bool(numbers) and numbers[-1] == str(expected)))
    return rewards


@dataclass
class Source:
    """What to compute with.

    Attributes:
        folder: where runs and rollouts are kept.
        model, data: in place of the analysis figures' pretrained model, and of the hub's GSM8K.
        settings: laid over those of every training run.
        small: the least work that still makes each figure.
    """

    folder: Path
    model: str | None = None
    data: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    small: bool = False

    @cached_property
    def policy(self) -> credit.Policy:
        policy = credit.Policy.load(self.model or MODEL)
        policy.sample_batch = 128
        return policy

    @property
    def model_name(self) -> str:
        return Path(self.model or MODEL).name

    @cached_property
    def gsm8k(self) -> credit.Rollouts:
        """Unscored answers, since a small model's are nearly all wrong. Figures keep only statistics of them."""
        examples, _ = load_examples(make_plan("gsm8k", {"data": self.data}))
        count = 2 if self.small else 48
        prompts = [example["prompt"] for example in examples[:count]]
        max_new_tokens = 40 if self.small else 160
        return self._sample(prompts, group_size=2, reward=None, max_new_tokens=max_new_tokens, temperature=1.0)

    @cached_property
    def arithmetic(self) -> credit.Rollouts:
        """Sixteen answers to each of some one-step word problems, which a small model gets right at times."""
        rng = random.Random(0)
        problems = []
        for index in range(3 if self.small else 18):
            template, solve = _PROBLEMS[index % len(_PROBLEMS)]
            first = rng.randint(11, 39)
            second = rng.randint(3, 9)
            problems.append({"prompt": template.format(first, second), "answer": solve(first, second)})
        return self._sample(problems, ANSWERS_PER_PROBLEM, last_number_is_right, max_new_tokens=64, temperature=0.7)

    @cached_property
    def longest_answer(self) -> credit.Rollouts:
        return self.arithmetic[int(self.arithmetic.response_lengths.argmax())]

    @cached_property
    def mixed(self) -> credit.Rollouts:
        """The first eight answers to each of those problems, where some are right and some wrong."""
        index_in_group = torch.arange(len(self.arithmetic)) % ANSWERS_PER_PROBLEM
        rollouts = self.arithmetic[index_in_group < MIXED_GROUP_SIZE]
        num_right = rollouts.rewards.view(-1, MIXED_GROUP_SIZE).sum(-1)
        is_mixed = (num_right > 0) & (num_right < MIXED_GROUP_SIZE)
        if is_mixed.sum() < 2:
            raise credit.CreditError(f"{self.model_name} has mixed outcomes on under two problems. Use another model.")
        return rollouts[is_mixed.repeat_interleave(MIXED_GROUP_SIZE)]

    @cached_property
    def thr(self) -> credit.Credit:
        return credit.estimate(self.mixed, "thr", policy=self.policy)

    def train(self, name: str, metrics: Sequence[str], **base: Any) -> Data:
        """Run the sweep experiments/figures/NAME.yaml.

        Returns its `scale` in words, and its `curves`. curves[condition][method][metric] holds `step`, and `seeds`
        with a list of values for each seed.
        """
        file = SWEEPS / f"{name}.yaml"
        if self.small:
            base.update(steps=4, eval_prompts=16)
        base.update(self.settings)
        sweep = credit.sweep(file, base=base, seeds=2 if self.small else None, out=self.folder / name)
        if sweep.failed:
            cause = next(iter(sweep.failed.values()))
            raise credit.CreditError(f"A run of {file.name} failed: {cause.splitlines()[0]}")

        logs = sweep.metrics()
        if "condition" not in logs:
            logs["condition"] = NO_CONDITION
        curves: dict[str, Data] = {}
        for (condition, method), runs in logs.groupby(["condition", "method"], sort=False):
            curves.setdefault(condition, {})[method] = {metric: _curve(runs, metric) for metric in metrics}

        settings = yaml.safe_load(file.read_text(encoding="utf-8"))["base"] | base
        changes = "".join(f", {key}={value}" for key, value in self.settings.items())
        scale = f"{settings['steps']} steps, {logs['seed'].nunique()} seeds{changes}"
        return {"scale": scale, "curves": curves}

    def _sample(
        self, prompts: Sequence[Any], group_size: int, reward: Any, max_new_tokens: int, temperature: float
    ) -> credit.Rollouts:
        options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": 0}
        key = hashlib.sha256(repr((self.model, prompts, group_size, options)).encode()).hexdigest()[:12]
        file = self.folder / f"rollouts-{key}.parquet"
        if not file.exists():
            chat = bool(self.policy.tokenizer.chat_template)
            self.policy.sample(prompts, group_size, reward, chat=chat, **options).save(file)
        return credit.Rollouts.load(file)


def _curve(runs: Any, metric: str) -> Data:
    """From a DataFrame with a row for each seed and step. Steps at which a seed lacks the metric are left out."""
    table = runs.pivot(index="step", columns="seed", values=metric).dropna()
    return {"step": table.index.tolist(), "seeds": table.T.values.tolist()}
