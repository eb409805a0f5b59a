"""Token Hidden Reward: how training on a token moves the likelihood of the group's right answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import tied
from credit.core.rollouts import Rollouts
from credit.core.stages import Modifier, Output
from credit.estimators.utils.logits import Head, on_actions
from credit.estimators.utils.selection import right_answers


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
    mask, head = group.action_mask, Head(group, policy, "thr")
    hidden, token_weights = head.hidden, weights[:, None].expand_as(mask)[mask].to(head.hidden.device)
    columns = slice(None) if full_vocabulary else head.tokens.unique()

    def errors(chunk: Tensor, chances: Tensor) -> Tensor:
        chances.neg_()[torch.arange(len(chunk), device=chunk.device), head.tokens[chunk]] += 1
        return chances[:, columns]

    width = head.words if isinstance(columns, slice) else len(columns)
    gradient = torch.zeros(width, hidden.shape[1], device=hidden.device)
    for chunk, chances in head.chances(token_weights.nonzero()[:, 0]):
        gradient.addmm_(errors(chunk, chances).T, hidden[chunk].float() * token_weights[chunk, None])
        del chances  # or it would be held while the next chunk's are made
    scores = []
    for chunk, chances in head.chances():
        scores.append(((errors(chunk, chances) @ gradient) * hidden[chunk]).sum(-1))
        del chances
    return on_actions(torch.cat(scores).float(), mask)
