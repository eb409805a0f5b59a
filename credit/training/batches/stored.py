"""Training on a file of rollouts, ours or another trainer's."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from credit.core.columns import POLICY_VERSION, TEACHER_PROMPT_IDS
from credit.core.concatenate import concatenate
from credit.core.digests import digest_of
from credit.core.errors import require
from credit.core.objective import Objective
from credit.core.ops import group_index
from credit.core.origin import Origin
from credit.core.rollouts import Rollouts
from credit.interop.parquet import is_rollouts_file
from credit.models.limits import require_rollouts_fit
from credit.text.prompts import Example, examples_of
from credit.training.batches.parts import Batches, RunParts
from credit.training.batches.source import Batch
from credit.training.config import Config

# These describe the responses themselves. Any other signal describes the models of another time, and is dropped.
_LASTING_SIGNALS = ("sampler_logprobs", "token_rewards", "turn_rewards", "turn", "state", "node")
_UNKNOWN_VERSION = -1
_STEP_FILE = re.compile(r"step-(?P<step>[0-9]+)")


@dataclass(frozen=True)
class Stored(Batches):
    """Generates nothing: a step takes `prompts_per_step` whole groups of the file, with their rewards."""

    generates = False
    keeps_groups = False
    serves_curricula = False

    # The file's rollouts, under "rollouts"; and under "mismatch", whether the objective corrects for their sampler.
    _loaded: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check_run(self, config: Config, objective: Objective, *, has_environment: bool) -> None:
        super().check_run(config, objective, has_environment=has_environment)
        require(
            config.data is None, "The prompts of rollouts= are in its file. Drop data=; to evaluate, set eval_data."
        )
        self._loaded["mismatch"] = getattr(objective, "mismatch", None)

    def examples(self, config: Config, tokenizer: Any, *, chat: bool) -> list[Example]:
        """Reads the file. There is one example for each group, with a digest by which a changed file is noticed."""
        rollouts = config.rollouts
        if not isinstance(rollouts, Rollouts):
            require(isinstance(rollouts, str | os.PathLike), "rollouts must be a file, a folder or credit.Rollouts.")
            path = Path(rollouts).expanduser()
            if (path / "rollouts").is_dir():  # a run's folder
                path = path / "rollouts"
            holds_ids = any(map(is_rollouts_file, [path, *path.glob("*.parquet")]))
            rollouts = _read_ours(path, tokenizer) if holds_ids else Rollouts.load(path, tokenizer, chat=chat)
        rollouts = _without_stale_signals(rollouts.to("cpu"), config.temperature)
        self._check(rollouts, config)
        self._loaded["rollouts"] = rollouts

        rows_of_group: dict[int, list[int]] = {}
        for row, group in enumerate(rollouts.groups.tolist()):
            rows_of_group.setdefault(group, []).append(row)
        own_columns = examples_of(rollouts)
        examples = []
        for rows in rows_of_group.values():
            group = rollouts[rows]
            digest = digest_of([group.unpad(group.response_ids), repr(group.rewards.tolist())])
            examples.append(own_columns[rows[0]] | {"prompt": group.prompt_of(0), "rows": rows, "digest": digest})
        return examples

    def start(self, run: RunParts) -> None:
        require_rollouts_fit(run.policy.model, self._loaded["rollouts"])

    def from_examples(self, run: RunParts, examples: Sequence[Example]) -> Batch:
        rollouts = self._loaded["rollouts"][[row for example in examples for row in example["rows"]]]
        # A small file may give a step the same group twice.
        groups = torch.tensor([number for number, example in enumerate(examples) for _ in example["rows"]])
        origin = Origin(run.policy.tokenizer, max_new_tokens=run.config.max_new_tokens, stop=run.config.stop)
        rollouts = dataclasses.replace(rollouts, groups=groups, origin=origin)
        return Batch(rollouts.to(run.policy.device), {}, fresh_rows=slice(0))

    def _check(self, rollouts: Rollouts, config: Config) -> None:
        require(rollouts.prompt_lengths.min() > 0, "A model can only train on stored responses that have prompts.")
        longest = int(rollouts.response_lengths.max())
        require(
            longest <= config.max_new_tokens or "turn" in rollouts.signals,
            f"The longest stored response has {longest} tokens, and memory is planned by max_new_tokens, which is "
            f"{config.max_new_tokens}. Raise that.",
        )
        require(
            "sampler_logprobs" in rollouts.signals or not self._loaded["mismatch"],
            "The stored rollouts do not hold their sampler's log-probabilities. Set mismatch=none.",
        )


def _read_ours(path: Path, tokenizer: Any) -> Rollouts:
    """A file that `Rollouts.save` wrote; or a folder of those, such as a run's, whose groups stay apart."""
    batches = []
    next_group = 0
    for file in sorted(path.glob("*.parquet")) if path.is_dir() else [path]:
        rollouts = Rollouts.load(file, tokenizer)
        step = _STEP_FILE.fullmatch(file.stem)
        if step and POLICY_VERSION not in rollouts.columns:
            rollouts = rollouts.with_columns(**{POLICY_VERSION: [int(step["step"]) - 1] * len(rollouts)})
        groups = next_group + group_index(rollouts.groups)
        next_group = int(groups.max()) + 1
        batches.append(dataclasses.replace(rollouts, groups=groups))
    shared_signals = set.intersection(*(set(batch.signals) for batch in batches))
    return concatenate([batch.without_signals(*batch.signals.keys() - shared_signals) for batch in batches])


def _without_stale_signals(rollouts: Rollouts, temperature: float) -> Rollouts:
    """The stored `logprobs` become the sampler's, if it left none of its own."""
    signals = {"sampler_logprobs": rollouts.signals["logprobs"]} if "logprobs" in rollouts.signals else {}
    signals |= {name: values for name, values in rollouts.signals.items() if name in _LASTING_SIGNALS}
    columns = {POLICY_VERSION: (_UNKNOWN_VERSION,) * len(rollouts), **rollouts.columns}
    columns.pop(TEACHER_PROMPT_IDS, None)
    return dataclasses.replace(rollouts, signals=signals, columns=columns, temperature=temperature)


Stored.name = "stored"  # for messages. It is chosen by the setting rollouts, and so is not registered
