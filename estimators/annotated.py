"""Credit from scores on spans, phrases, steps or tokens, which the user's annotator gives. See docs/spans.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from credit.core.columns import ANNOTATIONS
from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import centre, group_std, last_true
from credit.core.rollouts import Rollouts
from credit.core.stages import Baseline, Modifier, Output, RewardStage, Stage
from credit.estimators.utils.segments import count_before, totals_by
from credit.estimators.utils.selection import right_answers
from credit.text.annotations import as_annotations, marks_of


@dataclass(frozen=True)
class Annotated(Stage):
    """Reads the column `annotations`. `delimiter` parts the steps, and `repeated` places a phrase that occurs twice."""

    logged = ("unplaced", "repeated")

    delimiter: str = "\n"
    repeated: Literal["first", "all"] = "first"

    def check(self) -> None:
        require(self.delimiter, f"{self.name}: delimiter must not be empty.")

    @property
    def needs_columns(self) -> Sequence[str]:
        return (ANNOTATIONS,)

    def scores(self, rollouts: Rollouts, placement: str, overlap: str) -> tuple[Tensor, dict[str, Tensor]]:
        """[B, T] float64, NaN where nothing is marked; and the counts to log."""
        scores, counts = np.full(rollouts.action_mask.shape, np.nan), []
        for own, (marks, count) in zip(scores, marks_of(rollouts, self.delimiter, self.repeated), strict=True):
            counts.append([count[name] for name in self.logged])
            for covered, score in marks:
                shares = np.full(len(covered), score / len(covered) if placement == "divide" else score)
                shares[:-1] *= placement != "last"
                held = own[covered]
                own[covered] = np.fmin(held, shares) if overlap == "worst" else np.nan_to_num(held) + shares
        tallies = rollouts.rewards.new_tensor(counts).unbind(1)
        return torch.from_numpy(scores).to(rollouts.device), dict(zip(self.logged, tallies, strict=True))


@dataclass(frozen=True)
class Spans(Annotated, RewardStage, name="spans"):
    """Pays each token the scores of the spans that cover it.

    r[t] = outcome R [t is last] + weight u[t], where u is `default` on tokens that no span covers. `placement` copies
    a score to each token, as the papers do, so that long spans weigh more; "divide" and "last" keep its total. Where
    spans overlap, they "sum", or the "worst" wins. Details: `score`, `unplaced` and `repeated`.
    """

    paper = "2505.22338"
    evidence = "follows the code of Text2Grad's authors, but matches by character"
    redistributes = True

    outcome: float = 1.0
    weight: float = 1.0
    default: float = 0.0
    placement: Literal["copy", "divide", "last"] = "copy"
    overlap: Literal["sum", "worst"] = "sum"

    def check(self) -> None:
        super().check()
        require(self.overlap == "sum" or self.placement == "copy", "spans: overlap=worst needs placement=copy.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        scores, counts = self.scores(rollouts, self.placement, self.overlap)
        scores = scores.nan_to_num(self.default)
        rewards = self.weight * scores + self.outcome * rollouts.terminal_rewards(so_far.outcomes)
        return Output(rewards, details={"score": scores, **counts})


@dataclass(frozen=True)
class FSPO(Annotated, Modifier, name="fspo"):
    """Turns the advantage's sign to agree with a verifier of each sentence or step.

    A <- f |A|, where f is 1 if the score is above `threshold` and otherwise -1. Without a threshold, scores must be 1,
    -1, or 0 for not judged. A token that is not judged keeps its advantage. Detail: `factuality`.
    """

    paper = "2505.24630"
    evidence = "matches the authors' code, without its drifting labels"

    threshold: float | None = None

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        scores, counts = self.scores(rollouts, "copy", "worst")
        signs = scores.nan_to_num()
        if self.threshold is not None:
            signs = (2.0 * (scores > self.threshold) - 1).where(~scores.isnan(), 0)
        require(
            torch.equal(signs, signs.sign()),
            "fspo: some scores are not 1, -1 or 0. Say above which a step is supported, as in fspo(threshold=0.5).",
        )
        advantages = (signs * so_far.advantages.abs()).where(signs != 0, so_far.advantages)
        return Output(advantages, details={"factuality": signs, **counts})


@dataclass(frozen=True)
class RLMEC(Annotated, Baseline, name="rlmec"):
    """Takes as the advantage how likely a corrector would be to keep each token.

    With that chance P as the score, A = clip(P - 1/2, 0, 1/2) in a right response, and clip(P - 1/2, -0.1, 0) in a
    wrong one. Tokens with A = 0 leave the loss. The paper's offline loss and its imitation term are not included.
    """

    paper = "2401.06081"
    evidence = "follows the authors' code"

    threshold: float | None = None

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        scores, counts = self.scores(rollouts, "copy", "worst")
        gains = scores.nan_to_num(0.5) - 0.5
        require((gains.abs() <= 0.5).all(), "rlmec reads its scores as probabilities, but some are outside 0 to 1.")
        right = right_answers(so_far.outcomes, self.threshold, self.name)[:, None]
        advantages = gains.clamp(min=0).where(right, gains.clamp(-0.1, 0))
        return Output(advantages, loss_mask=advantages != 0, details=counts)


@dataclass(frozen=True)
class RankGRPO(Annotated, Baseline, name="rank_grpo"):
    """GRPO for each rank of a list apart: a token gets the z-score of its item's reward among the group's at that rank.

    A token's rank is the number of delimiters before it. An item's reward is its entry in `steps`, or else the sum of
    the scores that end in it; a missing item earns 0. The stop token, and tokens past `items`, get 0. `length_bonus`
    then goes to a stop token that ends the last item, and is taken from any other and from those tokens.
    The outcome is not read. Detail: `segment`.
    """

    paper = "2510.20150"
    evidence = "matches the authors' code"

    items: int = 20
    normalize_std: bool = True
    length_bonus: float = 0.1

    def check(self) -> None:
        super().check()
        require(self.items >= 1, "rank_grpo: items must be at least 1.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask, groups = rollouts.action_mask, rollouts.groups
        ranks = count_before(rollouts, self.delimiter)[0].clamp(max=self.items)
        cells = [as_annotations(cell) for cell in rollouts.columns[ANNOTATIONS]]
        others = [[{key: part[key] for key in part.keys() - {"steps"}} for part in cell] for cell in cells]
        scores, counts = self.scores(rollouts.with_columns(**{ANNOTATIONS: others}), "last", "sum")
        rewards = totals_by(ranks.where(mask, -1), scores.nan_to_num(), self.items + 1)
        for row, steps in ((row, part.get("steps", [])) for row, cell in enumerate(cells) for part in cell):
            given = [score or 0.0 for score in steps[: self.items]]
            rewards[row, : len(given)] += rewards.new_tensor(given)
        centred = centre(rewards, groups) / (group_std(rewards, groups) + 1e-4 if self.normalize_std else 1)
        outside = (last_true(mask) & ~rollouts.truncated[:, None]) | (ranks == self.items)
        shaping = self.length_bonus * (2.0 * (ranks == self.items - 1) - 1)
        return Output(shaping.where(outside, centred.gather(1, ranks)), details={"segment": ranks, **counts})
