"""Credit from reading the same response after another prompt."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import compact, length_mask, row_means, uncompact
from credit.core.padding import pad_ids
from credit.core.ppo import kl_estimate
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, read_by, resolve
from credit.core.stages import Modifier, Output, RewardStage
from credit.core.user_code import load_object
from credit.estimators.utils.logits import Head, on_actions
from credit.estimators.utils.rng import prompt_uniform
from credit.estimators.utils.selection import top_of_each_row


def with_context(rollouts: Rollouts, context: Any) -> Rollouts:
    """`context`, a function or "file.py:name", turns a prompt's token ids into others. It may take `tokenizer`."""
    change = load_object(context) if isinstance(context, str) else context
    more = {"tokenizer": rollouts.tokenizer} if "tokenizer" in signature(change).parameters else {}
    prompts = zip(rollouts.prompt_ids.tolist(), rollouts.prompt_lengths.tolist(), strict=True)
    ids, lengths = pad_ids("The changed prompts", [change(row[:length], **more) for row, length in prompts])
    return dataclasses.replace(rollouts, prompt_ids=ids.to(rollouts.device), prompt_lengths=lengths.to(rollouts.device))


@dataclass(frozen=True)
class Ablation:
    """Reads log-probabilities after `context`, or after deleting prompt tokens by chance. The last one stays."""

    context: Any = None
    drop: float = 0.5
    seed: int = 0

    def __call__(self, policy: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        if self.context is None:
            lengths, width = rollouts.prompt_lengths, rollouts.prompt_ids.shape[1]
            kept = (prompt_uniform(rollouts, self.seed) >= self.drop) | ~length_mask(lengths - 1, width)
            kept &= length_mask(lengths, width)
            shown = dataclasses.replace(
                rollouts, prompt_ids=compact(rollouts.prompt_ids, kept), prompt_lengths=kept.sum(-1)
            )
        else:
            shown = with_context(rollouts, self.context)
        return {"ablated_logprobs": policy.read(shown, temperature)["logprobs"]}


@dataclass(frozen=True)
class VPPO(Modifier, name="vppo"):
    """Keeps the tokens that lean most on a part of the prompt, and favours responses that lean on it more.

    With d the change in a token's log-probability once that part is gone, S = min(exp(d) - d - 1, 10). With u each
    response's mean S, scaled over the batch to run from 0 to 1:

        A <- A (scale_min + (1 - scale_min) u / mean u) [S is in the response's top `top_fraction`]

    The denominator keeps every token. The paper damages an image; here `context` changes a prompt's ids, and by default
    the share `drop` of them is deleted. Details: `dependency`, `token_mask` and `response_scale`.
    """

    paper = "2510.09285"
    evidence = "matches the authors' code; ablating text is our own"

    top_fraction: float = 0.4
    scale_min: float = 0.9
    context: Any = None
    drop: float = 0.5
    seed: int = 0

    def check(self) -> None:
        for key in ("top_fraction", "scale_min", "drop"):
            require(0 <= getattr(self, key) <= 1, f"vppo: {key} must be between 0 and 1.")
        _require_context(self.name, self.context)

    @property
    def needs(self) -> Sequence[str | Signal]:
        return (read_by(Ablation(self.context, self.drop, self.seed), "ablated_logprobs", "policy"), "logprobs")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask, (ablated, plain) = rollouts.action_mask, (rollouts.signals[need.name] for need in resolve(self.needs))
        dependency = kl_estimate(plain - ablated, "k3", 10).clamp(min=0)
        kept = top_of_each_row(dependency, mask, self.top_fraction, mask.sum(-1))
        means, written = row_means(dependency, mask), mask.any(-1)
        raised = means - means[written].min()
        shares = raised / raised[written].mean() if raised[written].max() > 1e-6 else torch.ones_like(means)
        scales = self.scale_min + (1 - self.scale_min) * shares
        details = {"dependency": dependency, "token_mask": kept, "response_scale": scales}
        return Output(so_far.advantages * scales[:, None] * kept, details=details)


@dataclass(frozen=True)
class SoftValues:
    """Reads each token's raw logit, and alpha logsumexp(logits / alpha) before it."""

    alpha: float = 1.0
    context: Any = None

    def __call__(self, model: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        outputs = torch.zeros(2, *rollouts.action_mask.shape, device=rollouts.device)
        if rollouts.action_mask.any():
            head = Head(rollouts if self.context is None else with_context(rollouts, self.context), model, "endogenous")
            parts = [
                torch.cat(
                    [logits.gather(1, head.tokens[chunk, None]), self.alpha * (logits / self.alpha).logsumexp(1, True)],
                    1,
                )
                for chunk, logits in head.logits()
            ]
            outputs = on_actions(torch.cat(parts), rollouts.action_mask).movedim(-1, 0)
        return {"token_logit": outputs[0], "soft_value": outputs[1]}


@dataclass(frozen=True)
class Endogenous(RewardStage, name="endogenous"):
    """Takes a frozen language model's logits as soft Q-values, in place of the task's reward.

    With z its logits and V[t] = alpha logsumexp(z[t] / alpha), r[t] = z[t][token] - V[t + 1], and V is 0 after the end.
    These sum to alpha log p(response) + V[0], so it ranks by likelihood, and favours short responses. The model is the
    reference; `context` may add an instruction to its prompt.
    """

    paper = "2506.23235"
    evidence = "our reading of a summary"
    redistributes = True

    alpha: float = 1.0
    context: Any = None

    def check(self) -> None:
        require(self.alpha > 0, "endogenous: alpha must be above 0.")
        _require_context(self.name, self.context)

    @property
    def needs(self) -> Sequence[Signal]:
        return [
            read_by(SoftValues(self.alpha, self.context), name, "reference") for name in ("token_logit", "soft_value")
        ]

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        mask, (logits, values) = rollouts.action_mask, (rollouts.signals[need.name] for need in self.needs)
        return logits - uncompact(F.pad(compact(values, mask)[:, 1:], (0, 1)), mask)


def _require_context(stage: str, context: Any) -> None:
    change = load_object(context) if isinstance(context, str) else context
    require(
        change is None or callable(change), f"{stage}: context must be a function of a prompt's ids, or file.py:name."
    )
