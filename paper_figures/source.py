"""`Source`: the rollouts and the runs that figures are computed from, each made once."""

import hashlib
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import credit
from credit.training.config_file import read_settings
from credit.training.data import load_examples
from credit.training.plan import make_plan
from paper_figures.common import Data

SWEEPS = Path(__file__).parent.parent / "experiments/figures"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROBLEMS: tuple[tuple[str, Callable[[int, int], int]], ...] = (
    ("A shelf holds {} books. Someone adds {} more. How many books are on it now?", lambda a, b: a + b),
    ("A baker has {} rolls and sells {}. How many rolls are left?", lambda a, b: a - b),
    ("There are {} boxes with {} pens in each. How many pens are there?", lambda a, b: a * b),
)


def last_number_is_right(completions: Sequence[str], answer: Sequence[int]) -> list[float]:
    return [
        float(re.findall(r"\d+", text)[-1:] == [str(right)]) for text, right in zip(completions, answer, strict=True)
    ]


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
        examples = load_examples(make_plan("gsm8k", {"data": self.data}))[0][: 2 if self.small else 48]
        return self._sample([example["prompt"] for example in examples], 2, None, 40 if self.small else 160, 1.0)

    @cached_property
    def arithmetic(self) -> credit.Rollouts:
        """Sixteen answers to each of some one-step word problems, which a small model gets right at times."""
        rng, problems = random.Random(0), []
        for number in range(3 if self.small else 18):
            (text, solve), pair = _PROBLEMS[number % len(_PROBLEMS)], (rng.randint(11, 39), rng.randint(3, 9))
            problems.append({"prompt": text.format(*pair), "answer": solve(*pair)})
        return self._sample(problems, 16, last_number_is_right, 64, 0.7)

    @cached_property
    def mixed(self) -> credit.Rollouts:
        """The first eight answers to each of those problems, where some are right and some wrong."""
        rollouts = self.arithmetic[torch.arange(len(self.arithmetic)) % 16 < 8]
        rights = rollouts.rewards.view(-1, 8).sum(-1)
        rows = ((rights > 0) & (rights < 8)).repeat_interleave(8)
        if rows.sum() < 16:
            raise credit.CreditError(f"{self.model_name} has mixed outcomes on under two problems. Use another model.")
        return rollouts[rows]

    @cached_property
    def thr(self) -> credit.Credit:
        return credit.estimate(self.mixed, "thr", policy=self.policy)

    def train(self, name: str, metrics: Sequence[str], **base: Any) -> Data:
        """From the sweep experiments/figures/NAME.yaml: its scale, and curves by condition, method and metric."""
        file = SWEEPS / f"{name}.yaml"
        base = base | ({"steps": 4, "eval_prompts": 16} if self.small else {}) | dict(self.settings)
        sweep = credit.sweep(file, base=base, seeds=2 if self.small else None, out=self.folder / name)
        for cause in sweep.failed.values():
            raise credit.CreditError(f"A run of {file.name} failed: {cause.splitlines()[0]}")
        logs, curves = sweep.metrics(), dict[str, Data]()
        logs["condition"] = logs.get("condition", "")
        for (condition, method), runs in logs.groupby(["condition", "method"], sort=False):
            tables = {key: runs.pivot(index="step", columns="seed", values=key).dropna() for key in metrics}
            own = {key: {"step": each.index.tolist(), "seeds": each.T.values.tolist()} for key, each in tables.items()}
            curves.setdefault(condition, {})[method] = own
        about = read_settings(file)["base"] | base
        changes = "".join(f", {key}={value}" for key, value in self.settings.items())
        scale = f"{about['steps']} steps, {logs['seed'].nunique()} seeds{changes}"
        return {"scale": scale, "curves": curves}

    def _sample(self, prompts: Sequence[Any], group_size: int, reward: Any, length: int, temperature: float) -> Any:
        options = {"max_new_tokens": length, "temperature": temperature, "seed": 0}
        key = hashlib.sha256(repr((self.model, prompts, group_size, options)).encode()).hexdigest()[:12]
        if not (file := self.folder / f"rollouts-{key}.parquet").exists():
            chat = bool(self.policy.tokenizer.chat_template)
            self.policy.sample(prompts, group_size, reward, chat=chat, **options).save(file)
        return credit.Rollouts.load(file)
