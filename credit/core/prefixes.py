"""Prefix trees without pointers: once sequences are sorted, those that share a prefix are neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.ops import length_mask, lexical_ranks


def sort_by_prefix(tokens: Tensor, lengths: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Sort right-padded sequences ([B, T], B > 0) by group and then lexicographically.

    Returns:
        order: [B] row numbers in sorted order.
        shared: [B] how many leading tokens each sorted row has in common with the one before it. The first
            row of a group has -1: it does not even share the root.
    """
    tokens = tokens.int().where(length_mask(lengths, tokens.shape[1]), -1)
    order = lexical_ranks(groups.unique(return_inverse=True)[1], tokens).argsort(stable=True)
    tokens, lengths, groups = tokens[order], lengths[order], groups[order]
    differs = F.pad(tokens[1:] != tokens[:-1], (0, 1), value=True)
    common = differs.view(torch.uint8).argmax(-1).minimum(lengths[1:])
    return order, F.pad(common.where(groups[1:] == groups[:-1], -1), (1, 0), value=-1)


def prefix_nodes(shared: Tensor, depth: int) -> Tensor:
    """[depth, B] node numbers for sorted rows: equal at [t, i] and [t, j] iff i and j share their first t tokens.

    Nodes count from 0, level by level. Every position past a row's end is a node of its own.
    """
    opens_node = torch.arange(depth, device=shared.device)[:, None] > shared
    return opens_node.flatten().cumsum(0).sub_(1).view(depth, len(shared))
