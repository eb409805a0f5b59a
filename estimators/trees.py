"""Credit on a sampled tree. The signal `node` says which node of its group's tree each token is in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import whiten
from credit.core.rollouts import Rollouts
from credit.core.stages import Baseline, Output
from credit.estimators.utils.segments import changes, number, to_tokens
from credit.estimators.utils.selection import content_ranks

Path = tuple[Any, ...]  # a group, and then nodes from the root down


@dataclass(frozen=True)
class SPOTree(Baseline, name="spo_tree"):
    """A node's value less its parent's, where a value is the plain mean of the children's.

    `normalize_std` divides by the deviation of the siblings' values. One of the responses through a node carries it
    in the loss. Nodes with A = 0, and tokens with a probability of `threshold` or more, leave the loss.
    Details: `segment` and `node_value`.
    """

    paper = "2505.23564"
    evidence = "matches the authors' code"

    normalize_std: bool = False
    threshold: float | None = 0.9

    def check(self) -> None:
        require(self.threshold is None or 0 < self.threshold <= 1, "spo_tree: threshold must be above 0 and at most 1.")

    @property
    def needs(self) -> Sequence[str]:
        return ("node",) if self.threshold is None else ("node", "logprobs")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        (ids, paths), ranks = _paths(rollouts), content_ranks(rollouts).tolist()
        below, carriers, values = defaultdict[Path, list[float]](list), dict[Path, int](), dict[Path, float]()
        for row in sorted(range(len(paths)), key=ranks.__getitem__):
            below[paths[row]].append(float(so_far.totals[row]))
            for size in range(2, len(paths[row]) + 1):
                carriers.setdefault(paths[row][:size], row)
        for node in sorted(carriers, key=len, reverse=True):
            values[node] = _mean(below[node])
            below[node[:-1]].append(values[node])
        table = torch.zeros(3, *ids.shape, dtype=torch.float64)
        for row, path in enumerate(paths):
            for depth, node in enumerate(path[:size] for size in range(2, len(path) + 1)):
                siblings = below[node[:-1]]
                gain = (values[node] - _mean(siblings)) / (pstdev(siblings) + 1e-8 if self.normalize_std else 1)
                table[:, row, depth] = table.new_tensor([gain, values[node], carriers[node] == row])
        advantages, value, carries = (to_tokens(ids, each) for each in table.to(ids.device))
        counted = (carries > 0) & (advantages != 0)
        if self.threshold is not None:
            counted &= rollouts.signals["logprobs"].exp() < self.threshold
        return Output(advantages, loss_mask=counted, details={"segment": ids, "node_value": value})


@dataclass(frozen=True)
class TreePO(Baseline, name="treepo"):
    """One advantage a response, against the responses that share each of its prefixes in the tree.

    a[d] = R - the mean R of those that share its first d nodes, for d = 0 and wherever it has company. A is the mean of
    the a[d], weighted by their number if `weighting` is "group_size"; then whitened. `drop_flat_subgroups` skips the
    levels below the root whose rewards tie. A tied group gets 0.
    """

    paper = "2508.17445"
    evidence = "matches the authors' code; the sampler is SPO's"

    weighting: Literal["average", "group_size"] = "average"
    drop_flat_subgroups: bool = False

    @property
    def needs(self) -> Sequence[str]:
        return ("node",)

    @property
    def standardizes(self) -> bool:
        return True

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Tensor:
        paths, rewards, under = _paths(rollouts)[1], so_far.totals.tolist(), defaultdict[Path, list[float]](list)
        for path, reward in zip(paths, rewards, strict=True):
            for size in range(1, len(path) + 1):
                under[path[:size]].append(reward)
        gains, flat = [], [len(set(under[path[:1]])) == 1 for path in paths]
        for path, reward in zip(paths, rewards, strict=True):
            root, *deeper = (under[path[:size]] for size in range(1, len(path) + 1))
            levels = [root, *(each for each in deeper if len(set(each) if self.drop_flat_subgroups else each) > 1)]
            weights = [len(each) if self.weighting == "group_size" else 1 for each in levels]
            gains.append(fmean([reward - _mean(each) for each in levels], weights))
        advantages = whiten(so_far.totals.new_tensor(gains)[:, None].expand_as(so_far.loss_mask), rollouts.action_mask)
        return advantages.masked_fill(rollouts.action_mask.new_tensor(flat)[:, None], 0)


def _paths(rollouts: Rollouts) -> tuple[Tensor, list[Path]]:
    """The nodes as segments, and each response's path."""
    nodes, mask = rollouts.signals["node"], rollouts.action_mask
    starts = changes(nodes, mask)
    rows = zip(rollouts.groups.tolist(), nodes.cpu(), starts.cpu(), strict=True)
    return number(starts, mask), [(group, *own[first].tolist()) for group, own, first in rows]


def _mean(values: Sequence[float]) -> float:
    """Exact where they are all equal."""
    return min(values) + fmean(value - min(values) for value in values)
