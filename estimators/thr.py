"""Token Hidden Reward: how training on a token moves the likelihood of the group's right answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.errors import require
from credit.core.ops import tied
from credit.core.result import Credit
from credit.core.rollouts import Rollouts
from credit.core.stages import Modifier, Output
from credit.estimators.selection import right_answers

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class THR(Modifier, name="thr"):
    """Keeps the tokens that most affect the right answers' likelihood, and steers by the sign of that effect.

    With h the vector that enters the head, e = onehot(token) - softmax(logits / temperature), and P the right answers:

        M = sum over i in P of w_i sum_t outer(e[i, t], h[i, t])          [vocabulary, hidden]
        S[j, u] = e[j, u]^T M h[j, u]
        tau = beta min over i in P of mean_t S[i, t]                      unless `tau` is given

    "thr" (w_i = 1 / T_i): THR = S in right answers and -S in wrong ones; A <- [|THR| > tau] (1 + p sign(THR)) A.
    p > 0 exploits and p < 0 explores.
    "nthr" (w_i = 1, arXiv 2505.18830): in wrong answers, A <- eta A where S > tau, with eta = 2 |0.5 - |P| / G|.

    `vocab="group"` keeps only the columns of e for ids that occur in the group, as the authors do. Groups that are
    all right or all wrong get 0. Details: `scores` (S), `thr`, `tau` and `selected`.
    """

    paper = "2510.03669"
    evidence = "nthr matches another implementation; thr is our reading of a summary"

    variant: Literal["thr", "nthr"] = "thr"
    p: float = 0.0
    beta: float = 1.0
    tau: float | None = None
    vocab: Literal["group", "full"] = "group"
    threshold: float | None = None

    def check(self) -> None:
        require(-1 <= self.p <= 1, "thr: p must be between -1 and 1.")
        require(self.variant == "thr" or self.p == 0, "thr: the variant nthr does not steer. Drop p.")
        require(self.tau is None or self.beta == 1, "thr: beta scales the group's own tau. Give beta or tau.")

    @property
    def needs_models(self) -> Sequence[str]:
        return ("policy",)

    @property
    def instead_of_models(self) -> Sequence[str]:
        return ("hidden", "logits")

    def apply(self, rollouts: Rollouts, so_far: Credit, policy: Any = None) -> Output:
        mask, groups = rollouts.action_mask, rollouts.groups
        right = right_answers(so_far.outcomes, self.threshold, self.name)
        scores = torch.zeros_like(so_far.advantages)
        tau, eta = scores.new_zeros(2, len(rollouts), 1)
        mixed = ~tied(right.long(), groups)
        for group in groups[mixed].unique():
            rows = groups == group
            lengths, teachers = mask[rows].sum(-1), right[rows] & mask[rows].any(-1)
            if teachers.any():
                weights = teachers / lengths.clamp(min=1) if self.variant == "thr" else teachers.float()
                scores[rows] = own = influence(rollouts[rows], weights, policy, self.vocab == "full")
                lowest = (own.sum(-1) / lengths)[teachers].min()
                tau[rows] = self.beta * lowest if self.tau is None else self.tau
            eta[rows] = 2 * (0.5 - right[rows].float().mean()).abs()
        signed = scores.where(right[:, None], -scores)
        if self.variant == "thr":
            selected = (signed.abs() > tau) & mixed[:, None]
            factors = selected * (1 + self.p * signed.sign())
        else:
            selected = (scores > tau) & (mixed & ~right)[:, None]
            factors = eta.where(selected, 1) * mixed[:, None]
        details = {"scores": scores, "thr": signed, "tau": tau[:, 0], "selected": selected}
        return Output(factors * so_far.advantages, details=details)


def influence(group: Rollouts, weights: Tensor, policy: Any, full_vocabulary: bool) -> Tensor:
    """[G, T]: S for one group, given each response's w. Only a chunk of tokens has its logits at a time."""
    mask = group.action_mask
    hidden, logits_of = _head_inputs(group, policy)
    tokens, token_weights = (
        each[mask].to(hidden.device) for each in (group.response_ids, weights[:, None].expand_as(mask))
    )
    words = logits_of(tokens.new_zeros(1)).shape[1]
    require(tokens.max() < words, f"thr: the logits cover {words} ids, but the responses hold larger ones.")
    columns = slice(None) if full_vocabulary else tokens.unique()
    size = max(1, _CHUNK_LOGITS.get(hidden.device.type, 2**24) // words)

    def errors(chunk: Tensor) -> Tensor:
        error = logits_of(chunk).float().div_(group.temperature).softmax(-1).neg_()
        error[torch.arange(len(chunk), device=chunk.device), tokens[chunk]] += 1
        return error[:, columns]

    gradient = torch.zeros(words if isinstance(columns, slice) else len(columns), hidden.shape[1], device=hidden.device)
    for chunk in token_weights.nonzero()[:, 0].split(size):
        gradient.addmm_(errors(chunk).T, hidden[chunk].float() * token_weights[chunk, None])
    chunks = torch.arange(len(tokens), device=hidden.device).split(size)
    scores = torch.cat([((errors(chunk) @ gradient) * hidden[chunk]).sum(-1) for chunk in chunks])
    return torch.zeros(mask.shape, device=mask.device).masked_scatter_(mask, scores.float().to(mask.device))


def _head_inputs(group: Rollouts, policy: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """h for each action, and what gives fresh logits for some of them by number."""
    if policy is not None:
        hidden, head = policy.read_head(group)
        return hidden, lambda chunk: head(hidden[chunk])
    hidden, logits = group.signals["hidden"], group.signals["logits"]
    require(hidden.ndim == logits.ndim == 3, "thr: the signals hidden and logits must hold a vector for each token.")
    rows, positions = group.action_mask.nonzero(as_tuple=True)
    return hidden[rows, positions], lambda chunk: logits[rows[chunk], positions[chunk]]
