"""`credit.audit_labels`: does an estimator's blame fall where people said that a text went wrong?"""

import numbers
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from credit.api import ready_for
from credit.core.detokenize import Span
from credit.core.errors import require
from credit.core.padding import require_rows
from credit.core.rollouts import Rollouts
from credit.sweeps.intervals import mean_interval, with_ends
from credit.views.comparison import compare, named
from credit.views.tables import Table, interval_text
from credit.views.view import as_written, marked, new_figure

FITTED = "position and length, fitted"
_FOLDS = 5


class LabelAudit(Table):
    """`table` has a row for each baseline and estimator. docs/audit.md explains its columns."""

    title = "Blame against people's labels"

    def __init__(self, scores: Mapping[str, np.ndarray], unit: str) -> None:
        import pandas as pd

        self.table = pd.DataFrame(
            {"estimator": name, "responses": len(each)}
            | with_ends("auroc", mean_interval(each[:, 0]))
            | with_ends("over_fitted", mean_interval(each[:, 0] - scores[FITTED][:, 0]))
            | with_ends("top_hit", mean_interval(each[:, 1]))
            for name, each in scores.items()
        )
        self.notes = [
            f"Means over {len(scores[FITTED])} responses, with 95% intervals. AUROC is the chance that a marked {unit} "
            f"is blamed more than another of its response, and top hit that the most blamed {unit} is marked.",
            "The first rows never read the text. The fitted one is cross-validated by group.",
        ]

    def cells(self) -> list[list[str]]:
        columns = {"auroc": ".3f", "over_fitted": "+.3f", "top_hit": ".3f"}
        rows = self.table.to_dict("records")
        body = [[row["estimator"], *(interval_text(row, *each) for each in columns.items())] for row in rows]
        return [["estimator", "AUROC", "over the fitted baseline", "top hit"], *body]

    def figure(self) -> Any:
        figure, places = new_figure(6, 1 + 0.25 * len(self.table), layout="constrained"), range(len(self.table))
        axes = figure.subplots()
        axes.hlines(places, self.table["auroc_low"], self.table["auroc_high"])
        axes.plot(self.table["auroc"], places, "o", markersize=4)
        axes.axvline(0.5, color="grey", linewidth=0.6)
        axes.set_yticks(places, map(marked, self.table["estimator"]), **as_written())
        axes.set(xlabel="AUROC", ylim=(len(places) - 0.5, -0.5))
        return figure


def audit_labels(
    rollouts: Rollouts,
    estimators: Any,
    errors: Sequence[Sequence[Span] | None],
    steps: Sequence[Sequence[Span] | None] | None = None,
    *,
    tokenizer: Any = None,
    **models: Any,
) -> LabelAudit:
    """Score each estimator's blame, which is minus its advantage, beside baselines that know only position and length.

    Args:
        estimators: as for `credit.compare`. In a dict, one may also be a [B, T] tensor of credit, such as a detail.
        errors: for each response, the (start, end) of its wrong parts, in characters with the end left out. None
            where nobody looked: such responses serve only as others' groups.
        steps: for each response, its steps' spans. Steps are then ranked, by their tokens' mean, in place of tokens.
    """
    rollouts = ready_for([], rollouts, tokenizer, models)[0]
    require(
        rollouts.spelling is not None or rollouts.tokenizer is not None,
        "Spans are in characters, but the rollouts have no text. Pass tokenizer=.",
    )
    for name, rows in {"errors": errors, "steps": errors if steps is None else steps}.items():
        require_rows(name, rows, len(rollouts))
    units = {}
    for row, pieces in enumerate(rollouts.tokens()):
        if (spans := errors[row]) is not None and not rollouts.rewards[row].isnan():
            actions = rollouts.action_mask[row, : len(pieces)].cpu().numpy()
            members, wrong = _units(row, pieces, actions, spans, None if steps is None else steps[row] or ())
            if wrong.any() and not wrong.all():
                units[row] = members, wrong
    groups = rollouts.groups.cpu().numpy()[list(units)]
    require(
        len(set(groups)) >= 2,
        "Fewer than two groups have a scored response with both marked and unmarked parts. Give more labels.",
    )

    given = named(estimators)
    credits = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    for name, each in credits.items():
        require(
            each.shape == rollouts.response_ids.shape, f"{name} must have shape {list(rollouts.response_ids.shape)}."
        )
    if chains := {name: each for name, each in given.items() if name not in credits}:
        credits |= {name: each.advantages for name, each in compare(rollouts, chains, **models).credits.items()}
    features = [_features(members) for members, _ in units.values()]
    blame = {
        "later": [each[:, 0] for each in features],
        "longer": [each[:, 2] for each in features],
        FITTED: _fitted(features, [wrong for _, wrong in units.values()], groups),
    }
    for name in given:
        require(name not in blame, f"{name!r} is the name of a baseline. Give yours another.")
        values = credits[name].double().cpu().numpy()
        blame[name] = [-_means(members, values[row]) for row, (members, _) in units.items()]
    scores = {
        name: np.array([_scores(own, wrong) for own, (_, wrong) in zip(each, units.values(), strict=True)])
        for name, each in blame.items()
    }
    return LabelAudit(scores, "token" if steps is None else "step")


def _units(
    row: int, pieces: Sequence[str], actions: np.ndarray, errors: Sequence[Span], steps: Sequence[Span] | None
) -> tuple[np.ndarray, np.ndarray]:
    """[U, tokens]: the characters, spaces aside, that each unit has of each token. And [U]: which units are marked."""
    text = "".join(pieces)
    for span in (*errors, *(steps or ())):
        pair = isinstance(span, Sequence | np.ndarray) and len(span) == 2
        require(
            pair and all(isinstance(end, numbers.Integral) for end in span) and 0 <= span[0] <= span[1] <= len(text),
            f"Response {row} has {len(text)} characters, so {span!r} is no span of it. Give a list of (start, end).",
        )
    visible = np.cumsum([0, *(not character.isspace() for character in text)])

    def overlaps(first: Sequence[Span], second: Sequence[Span]) -> np.ndarray:
        ours, theirs = (visible[np.array(spans, dtype=int).reshape(-1, 2)] for spans in (first, second))
        return (np.minimum(ours[:, None, 1], theirs[:, 1]) - np.maximum(ours[:, None, 0], theirs[:, 0])).clip(min=0)

    tokens = list(pairwise(accumulate(map(len, pieces), initial=0)))
    members = overlaps(steps if steps is not None else tokens, tokens) * actions
    kept = members.any(-1)
    return members[kept], overlaps(steps if steps is not None else tokens, errors)[kept].sum(-1) > 0


def _means(members: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rounded, so that equal advantages stay tied whatever the number of tokens."""
    return ((members > 0) @ values[: members.shape[1]] / (members > 0).sum(-1)).astype(np.float32)


def _features(members: np.ndarray) -> np.ndarray:
    """[U, 5]: a unit's place as a share and by number, its length, its share of the length, and the number of units."""
    places, lengths = np.arange(len(members)), members.sum(-1)
    shares = ((places + 0.5) / len(members), places, lengths, lengths / lengths.sum())
    return np.column_stack([*shares, np.full(len(members), len(members))])


def _fitted(features: Sequence[np.ndarray], wrong: Sequence[np.ndarray], groups: np.ndarray) -> list[np.ndarray]:
    """Additive splines, which can find that errors gather early, late or in the middle."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import SplineTransformer

    sizes, folds = list(map(len, wrong)), GroupKFold(min(_FOLDS, len(set(groups))))
    model = make_pipeline(SplineTransformer(), LogisticRegression(max_iter=1000))
    data = np.concatenate(features), np.concatenate(wrong)
    odds = cross_val_predict(model, *data, groups=np.repeat(groups, sizes), cv=folds, method="decision_function")
    return np.split(odds, np.cumsum(sizes)[:-1])


def _scores(blame: np.ndarray, wrong: np.ndarray) -> tuple[float, float]:
    """Ties count in part."""
    return (np.sign(blame[wrong, None] - blame[~wrong]).mean() + 1) / 2, wrong[blame == blame.max()].mean()
