"""Credit from one reward a response: a Gaussian process that regresses the rewards on the tokens that earned them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.core.stages import Baseline, Output
from credit.estimators.utils.logits import Head, on_actions

_DIRECTIONS, _CODE_SIZE, _PAIRS_AT_ONCE = 64, 32, 2**19
_TYPICAL_CHANCE, _LIKELIHOOD_WEIGHT = 0.4, 0.5
# Variances, as shares of what the tokens explain: of the mean, and those tried for a group's luck and a response's.
_MEAN, _GROUP_LUCK, _OWN_LUCK = 10.0, (0.05, 0.5), (0.05, 0.2, 0.8, 3.2)


class Memory(NamedTuple):
    """R responses and their N actions, as the reference model reads them."""

    centre: Tensor  # [d]
    whitening: Tensor  # [d, at most 64]
    states: Tensor  # [N, ...], of unit length
    choices: Tensor  # [N, 33]
    owners: Tensor  # [N], rising
    rewards: Tensor  # [R]
    groups: Tensor  # [R]
    kernel: Tensor  # [R, R]

    def latest(self, count: int) -> "Memory":
        first = max(0, len(self.rewards) - count)
        kept = self.owners >= first
        tokens = (self.states[kept], self.choices[kept], self.owners[kept] - first)
        return Memory(*self[:2], *tokens, self.rewards[first:], self.groups[first:], self.kernel[first:, first:])


@dataclass(frozen=True)
class Probe(Baseline, name="probe"):
    """Learns which choices pay in which states from recent rewards, with no further sample or reward call.

    R = sum over t of f(state[t], token[t]) + the group's luck + noise, where f is a Gaussian process:

        cov(f(s, a), f(s', a')) = exp(sharpness (s . s' - 1)) c(a) . c(a') + d(a) d(a')
        A[t] = the posterior mean of f(state[t], token[t]) - sum over a of pi(a) f(state[t], a)

    All is read by the run's starting model, with probabilities p. A state s joins its whitened hidden state to a sketch
    of sqrt(p), and c(a) is a random code of the token times sqrt(p(a)). d(a) is p(a) / 2. The
    data are this batch and, in training, the last `memory` responses. Marginal likelihood picks the noise, which is
    the detail `noise`. It is biased: it knows only what states that look alike have in common.
    """

    evidence = "our own"

    sharpness: float = 8.0
    memory: int = 384
    _learnt: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check(self) -> None:
        require(self.sharpness >= 0 and self.memory >= 0, "probe: sharpness and memory must be at least 0.")

    @property
    def needs_models(self) -> Sequence[str]:
        return ("policy",)

    @property
    def instead_of_models(self) -> Sequence[str]:
        return ("hidden", "logits")

    def apply(self, rollouts: Rollouts, so_far: Credit, policy: Any = None) -> Output:
        now = Head(rollouts, policy, self.name)
        start = Head(rollouts, self._learnt["reference"], self.name) if self._learnt and policy else now
        memory, shares = self._observe(so_far, start, now)
        weights, noise = _solve(memory)
        advantages = on_actions(weights @ shares.double(), rollouts.action_mask)
        return Output(advantages, details={"noise": torch.full_like(so_far.totals, noise)})

    def start(self, models: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        self._learnt.clear()
        self._learnt["reference"] = models.get("reference") or models["policy"].frozen_copy()
        return {}

    @torch.no_grad()
    def update(self, credit: Credit) -> None:
        scored = credit[~credit.outcomes.isnan()]
        if scored.rollouts.action_mask.any():
            head = Head(scored.rollouts, self._learnt["reference"], self.name)
            self._learnt["memory"] = self._observe(scored, head, None)[0].latest(self.memory)

    def state_dict(self) -> Mapping[str, Tensor]:
        memory = self._learnt["memory"]._asdict() if "memory" in self._learnt else {}
        return {"reference": self._learnt["reference"].weight_sample(), **memory}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        require(
            torch.equal(state["reference"], self._learnt["reference"].weight_sample()),
            "probe reads the model that the run began with, and this is another. Resume with a freshly loaded one.",
        )
        if "kernel" in state:
            self._learnt["memory"] = Memory(*(state[name] for name in Memory._fields))

    def _observe(self, credit: Credit, start: Head, now: Head | None) -> tuple[Memory, Tensor]:
        """The memory with this batch added; and each response's covariance with each of its advantages, [R, N]."""
        sketches, choices, centred = _describe(start, now)
        hidden, device = start.hidden.float(), start.hidden.device
        old = self._learnt.get("memory")
        centre, whitening = old[:2] if old else _whitening(hidden)
        states = F.normalize(torch.cat([F.normalize((hidden - centre) @ whitening), F.normalize(sketches)], 1))
        owners = credit.rollouts.action_mask.nonzero()[:, 0].to(device)
        groups = credit.rollouts.groups.unique(return_inverse=True)[1].to(device)
        new = (states, choices, owners, credit.totals.to(device), groups)
        known = len(old.rewards) if old else 0
        if old and known:
            new = (states, choices, owners + known, new[3], groups + old.groups.max() + 1)
            new = tuple(map(torch.cat, zip(old[2:7], new, strict=True)))  # type: ignore[assignment]
        memory = Memory(centre, whitening, *new, states.new_zeros(len(new[3]), len(new[3])))
        with_choices, *with_centred = self._covariances(memory, states, [choices] + [centred] * (now is not None))
        if old:
            memory.kernel[:known, :known] = old.kernel
        memory.kernel.index_add_(1, owners + known, with_choices)
        memory.kernel[known:, :known] = memory.kernel[:known, known:].T
        return memory, (*with_centred, with_choices)[0]

    def _covariances(self, memory: Memory, states: Tensor, all_choices: Sequence[Tensor]) -> list[Tensor]:
        """[R, N] for each set of N choices in these states."""
        sums = [states.new_zeros(len(memory.rewards), len(states)) for _ in all_choices]
        size = max(64, _PAIRS_AT_ONCE // len(states))
        for theirs, chosen, owners in zip(*(each.split(size) for each in memory[2:5]), strict=True):
            alike = (theirs @ states.T).sub_(1).mul_(self.sharpness).exp_()
            for total, choices in zip(sums, all_choices, strict=True):
                total.index_add_(0, owners, (chosen[:, :-1] @ choices[:, :-1].T).mul_(alike))
        likelihoods = states.new_zeros(len(memory.rewards)).index_add_(0, memory.owners, memory.choices[:, -1])
        return [total.addr_(likelihoods, choices[:, -1]) for total, choices in zip(sums, all_choices, strict=True)]


def _describe(start: Head, now: Head | None) -> tuple[Tensor, Tensor, Tensor]:
    """A sketch of each action's distribution; and its token's (c, d), less their mean at the start and now."""
    codes = torch.randn(start.words, _CODE_SIZE, generator=torch.Generator().manual_seed(0))
    codes, parts = F.normalize(codes).to(start.hidden.device), []
    current = None if now is None or now is start else now.chances()
    for chunk, chances in start.chances():
        tokens, roots = start.tokens[chunk, None], (chances / _TYPICAL_CHANCE).sqrt()
        own = torch.cat(
            [roots.gather(1, tokens) * codes[tokens[:, 0]], _LIKELIHOOD_WEIGHT * chances.gather(1, tokens)], 1
        )
        means = [
            torch.cat([(each * roots) @ codes, _LIKELIHOOD_WEIGHT * (each * chances).sum(-1, keepdim=True)], 1)
            for each in ([chances] if current is None else [chances, next(current)[1]])
        ]
        parts.append((roots @ codes, own - means[0], own - means[-1]))
    sketches, choices, centred = map(torch.cat, zip(*parts, strict=True))
    return sketches, choices, centred


def _whitening(hidden: Tensor) -> tuple[Tensor, Tensor]:
    centred = hidden.double() - hidden.double().mean(0)
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    scales = (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-12).rsqrt()
    return hidden.mean(0), (directions * scales)[:, -_DIRECTIONS:].float()


def _solve(memory: Memory) -> tuple[Tensor, float]:
    """(K + luck)^-1 (R - mean) at the likeliest variances of luck, and that of a response's own."""
    kernel, shifted = memory.kernel.double(), memory.rewards - memory.rewards[0]
    targets, scale = (shifted - shifted.mean())[:, None], kernel.diag().mean().clamp(min=1e-9)
    siblings, fits = (memory.groups[:, None] == memory.groups).double(), []
    for shared, own in product(_GROUP_LUCK, _OWN_LUCK):
        covariance = kernel + scale * (_MEAN + shared * siblings)
        covariance.diagonal().add_(scale * own)
        factor = torch.linalg.cholesky(covariance)
        weights = torch.cholesky_solve(targets, factor)
        surprise = len(targets) / 2 * (weights * targets).sum().log() + factor.diag().log().sum()
        fits.append((float(surprise), own, weights[:, 0]))
    _, noise, weights = min(fits, key=lambda fit: fit[0])
    return weights, noise
