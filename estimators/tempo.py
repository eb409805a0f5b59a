"""TEMPO: credit for the tokens at which a group's responses part ways."""

from dataclasses import dataclass

import torch
from torch import Tensor

from credit.core.ops import centre
from credit.core.prefixes import prefix_nodes, sort_by_prefix
from credit.core.result import Credit
from credit.core.rollouts import Rollouts
from credit.core.stages import Output
from credit.estimators.group import GRPO


@dataclass(frozen=True)
class Tempo(GRPO, name="tempo"):
    """GRPO plus a temporal difference on the group's prefix tree.

    V(i, t) is the mean reward of the group's responses that begin with response i's first t tokens.

        td[i, t] = V(i, t + 1) - V(i, t)
        A[i, t] = (R_i - mean + td[i, t]) / (std + eps)

    Details: `td`, and `prefix_value`, which is V(i, t + 1).
    """

    paper = "2509.18314"
    evidence = "matches the authors' code"

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        centred = centre(so_far.totals, rollouts.groups)
        value = prefix_means(centred, rollouts)  # of centred rewards, so that a tied group gets exactly 0
        td = value[:, 1:] - value[:, :-1]
        group_mean = (so_far.totals - centred).float()
        advantages = self.scaled(td + centred.float()[:, None], so_far)
        return Output(advantages, details={"td": td, "prefix_value": value[:, 1:] + group_mean[:, None]})


def prefix_means(values: Tensor, rollouts: Rollouts) -> Tensor:
    """[B, T + 1]: the mean of `values` ([B]) over the group's responses that share this one's first t tokens."""
    order, shared = sort_by_prefix(rollouts.response_ids, rollouts.response_lengths, rollouts.groups)
    depth = int(shared.max()) + 1  # below the deepest fork every response is alone
    nodes = prefix_nodes(shared, depth).flatten()
    counts = torch.bincount(nodes)
    sums = values.new_zeros(len(counts)).index_add_(0, nodes, values[order].repeat(depth))
    means = values.float()[:, None].repeat(1, rollouts.response_ids.shape[1] + 1)
    means[order, :depth] = (sums / counts).float()[nodes].view(depth, len(order)).T
    return means
