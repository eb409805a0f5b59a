"""Moves amounts from one tokenisation of a text to another, keeping their total."""

from collections.abc import Sequence

import numpy as np

from credit.core.detokenize import Span


def align(
    amounts: Sequence[float], sources: Sequence[Span], targets: Sequence[Span], actions: Sequence[bool]
) -> np.ndarray:
    """Divide each source token's amount among the target tokens that it overlaps, in proportion to the overlap.

    Args:
        amounts, sources: a number and a character span for each token of one tokenisation, in order.
        targets: the spans of another, which cover the text. At least one of them must be among the `actions`.
        actions: which targets may receive anything. Another's share goes to the action before it, or else the first.

    What overlaps nothing, such as a closing special token past the end of the text, goes to the last action.
    """
    given = np.asarray(amounts, dtype=np.float64)
    source, target = _disjoint(sources), _disjoint(targets)
    shares = np.zeros(len(targets))
    wide = source[:, 1] > source[:, 0]
    if wide.any():
        # The running total rises evenly across each source token, and a target takes the rise across its own span.
        totals = given[wide].cumsum()
        running = np.column_stack([totals - given[wide], totals]).ravel()
        shares += np.diff(np.interp(target, source[wide].ravel(), running))[:, 0]
    homes = np.searchsorted(target[:, 1], source[~wide, 0], side="right")
    np.add.at(shares, homes[homes < len(targets)], given[~wide][homes < len(targets)])
    places = np.flatnonzero(actions)
    receivers = places[(np.cumsum(actions) - 1).clip(min=0)]
    aligned = np.bincount(receivers, shares, minlength=len(targets))
    aligned[places[-1]] += given.sum() - aligned.sum()
    return aligned


def _disjoint(spans: Sequence[Span]) -> np.ndarray:
    """[N, 2]: tokens whose spans overlap, as the bytes of one character do, split their joint span evenly."""
    result, runs, reach = np.zeros((len(spans), 2)), list[list[int]](), 0
    for index, (start, end) in enumerate(spans):
        if end <= start:
            result[index] = max(start, reach)
        elif runs and start < reach:
            runs[-1].append(index)
        else:
            runs.append([index])
        reach = max(reach, end)
    for run in runs:
        start, end = spans[run[0]][0], max(spans[index][1] for index in run)
        edges = [start + (end - start) * step / len(run) for step in range(len(run) + 1)]
        result[run, 0], result[run, 1] = edges[:-1], edges[1:]
    return result
