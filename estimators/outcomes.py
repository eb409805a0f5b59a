"""Stages that turn one score a response into another."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Literal
from zlib import crc32

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require, wrap_errors
from credit.core.rollouts import Rollouts
from credit.core.stages import OutcomeStage
from credit.estimators.utils.answers import Answers, agreement


@dataclass(frozen=True)
class ClipOutcome(OutcomeStage, name="clip_outcome"):
    """Cuts each outcome to plus or minus `limit`."""

    evidence = "matches the code of RTO's authors"

    limit: float = 10.0

    def check(self) -> None:
        require(self.limit > 0, "clip_outcome: limit must be above 0.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        return so_far.outcomes.clamp(-self.limit, self.limit)


@dataclass(frozen=True)
class Overlong(OutcomeStage, name="overlong"):
    """Charges a response for coming near the length limit, as in DAPO.

    R <- R - factor clip((L - (max_length - buffer)) / buffer, 0, 1), for L actions. By default `max_length` is the
    sampler's limit, and `buffer` a fifth of it, as the paper's 4,096 is of 20,480.
    """

    paper = "2503.14476"
    evidence = "matches another implementation (TRL)"

    max_length: int | None = None
    buffer: int | None = None
    factor: float = 1.0

    def check(self) -> None:
        sizes = [size for size in (self.max_length, self.buffer) if size is not None]
        require(min(sizes, default=1) >= 1, "overlong: max_length and buffer must be at least 1.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        limit = self.max_length or rollouts.origin.max_new_tokens or 0
        require(limit, "These rollouts do not say how long a response could be. Set overlong(max_length=...).")
        buffer = self.buffer or limit / 5
        require(buffer <= limit, f"overlong: a buffer of {buffer} exceeds the limit of {limit} tokens. Lower it.")
        excess = rollouts.action_mask.sum(-1).double() - (limit - buffer)
        return so_far.outcomes - self.factor * (excess / buffer).clamp(0, 1)


@dataclass(frozen=True)
class PAR(OutcomeStage, name="par"):
    """Preference as reward: the chance of beating a reference response to the same prompt.

    R <- mean over m of sigmoid(k (R - reference[m])), over the first `max_references` in the column
    `reference_rewards`. With `samples`, the reference model writes that many instead, the same ones every time.
    """

    paper = "2502.18770"
    evidence = "matches the authors' code"

    k: float = 1.0
    max_references: int = 10
    samples: int = 0

    def check(self) -> None:
        require(
            self.k > 0 and 0 <= self.samples <= self.max_references > 0,
            "par: it takes k > 0 and samples <= max_references.",
        )

    @property
    def needs_columns(self) -> Sequence[str]:
        return () if self.samples else ("reference_rewards",)

    @property
    def needs_models(self) -> Sequence[str]:
        return ("reference", "reward") if self.samples else ()

    def apply(self, rollouts: Rollouts, so_far: Credit, reference: Any = None, reward: Any = None) -> Tensor:
        given = self._sample(rollouts, reference, reward) if self.samples else rollouts.columns["reference_rewards"]
        shaped = []
        for row, (outcome, own) in enumerate(zip(so_far.outcomes.cpu(), given, strict=True)):
            with wrap_errors(f"par: the reference rewards of response {row} are not numbers", "Give a list for each."):
                references = torch.as_tensor(own, dtype=torch.float64).cpu().flatten()[: self.max_references]
            require(
                len(references) and references.isfinite().all(), f"par: response {row} needs finite reference rewards."
            )
            shaped.append(torch.sigmoid(self.k * (outcome - references)).mean())
        return torch.stack(shaped).to(rollouts.device)

    def _sample(self, rollouts: Rollouts, reference: Any, reward: Any) -> list[list[float]]:
        if reward.has_environment:
            first = rollouts.action_mask & (rollouts.action_mask.cumsum(-1) == 1)
            return reference.continued_rewards(reward, rollouts, first, self.samples, 0, None).sum(1).tolist()
        limit, rescore, scores = rollouts.origin.max_new_tokens, reward.rescorer(rollouts), {}
        require(limit, "These rollouts do not say how long a response could be. Supply the column reference_rewards.")
        for row, key in enumerate(rollouts.prompt_keys):
            if key not in scores:
                prompt = rollouts.prompt_ids[row, : rollouts.prompt_lengths[row]].tolist()
                options = {"max_new_tokens": limit, "temperature": rollouts.temperature, "seed": crc32(key.encode())}
                written = reference.sample([prompt], self.samples, **options)
                scores[key] = rescore(row, written.unpad(written.response_ids))
        return [scores[key] for key in rollouts.prompt_keys]


@dataclass(frozen=True)
class TTRL(Answers, OutcomeStage, name="ttrl"):
    """Needs no label: 1 for giving the group's commonest answer, and otherwise 0.

    A response with no answer does not vote. A tie is settled by a hash of the answers and the prompt; the authors'
    `ties="first"` depends on the order of the rows. `pattern` and `column` say what the answer is.
    """

    paper = "2504.16084"
    evidence = "matches the authors' code, with answers compared as text"
    replaces_reward = True

    ties: Literal["content", "first"] = "content"

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        answers, groups, best = self.answers(rollouts), rollouts.groups.tolist(), dict[int, tuple[Any, ...]]()
        for row, share in enumerate(agreement(answers, rollouts.groups).tolist()):
            if (answer := answers[row]) is not None:
                lot = (
                    -row if self.ties == "first" else sha256(f"{rollouts.prompt_keys[row]} {answer}".encode()).digest()
                )
                best[groups[row]] = max(best.get(groups[row], ()), (share, lot, answer))
        won = [group in best and answer == best[group][2] for group, answer in zip(groups, answers, strict=True)]
        return so_far.outcomes.new_tensor(won)


@dataclass(frozen=True)
class Confidence(OutcomeStage, name="confidence"):
    """Needs no label: rewards a response for being sure of itself.

    R = the sum of its log-probabilities, or minus that of its entropies. Both favour short responses.
    """

    paper = "2505.15134"
    evidence = "follows the paper"
    replaces_reward = True

    measure: Literal["logprobs", "entropy"] = "logprobs"

    @property
    def needs(self) -> Sequence[str]:
        return (self.measure,)

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        sums = rollouts.signals[self.measure].double().where(rollouts.action_mask, 0).sum(-1)
        return -sums if self.measure == "entropy" else sums
