"""KTAE: a bonus for the token ids that tell a group's right responses from its wrong ones."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.core.stages import Modifier, Output
from credit.estimators.utils.selection import right_answers

_BM25_K1, _BM25_B = 2.0, 0.5


@dataclass(frozen=True)
class KTAE(Modifier, name="ktae"):
    """Adds a bonus to each token id by how well it predicts a right answer in its group.

    An id occurs in a of the group's C right responses and in b of its W wrong ones.

        strength = (alpha F + beta_ig IG) / (alpha + beta_ig)
        direction = asin sqrt(a / C) - asin sqrt(b / W) + TF_right / (TF_wrong + 1e-5) - TF_wrong / (TF_right + 1e-5)
        A[i, t] += top * tanh(direction * strength / 2)

    F is exp(-2p) for the p of Fisher's two-sided test, and 0 at p = 1; IG is the information gain in bits; TF is the
    id's BM25-style frequency on one side. `gamma_tf=0` drops the TF terms. Ids in `zero_token_ids` get no bonus.
    A response is right above `threshold`, which two-valued rewards do not need. Detail: `ktae_bonus`.
    """

    paper = "2505.16826"
    evidence = "matches the authors' code, with Fisher's test made exact"

    alpha: float = 1.0
    beta_ig: float = 1.0
    gamma_tf: float = 1.0
    top: float = 1.0
    zero_token_ids: tuple[int, ...] = ()
    threshold: float | None = None

    def check(self) -> None:
        require(
            min(self.alpha, self.beta_ig, self.top) >= 0 and self.alpha + self.beta_ig > 0,
            "ktae: alpha, beta_ig and top must be at least 0, and alpha or beta_ig above it.",
        )
        require(self.gamma_tf in (0, 1), "ktae: gamma_tf is a switch; set it to 0 or 1.")

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        right = right_answers(so_far.outcomes, self.threshold, self.name)
        groups = rollouts.groups.unique(return_inverse=True)[1]
        # Counts come in pairs: column 0 is the wrong side, column 1 the right.
        side = 2 * groups + right
        sizes = _count_pairs(side, int(groups.max()) + 1)
        mask = rollouts.action_mask & (sizes > 0).all(-1)[groups, None]
        bonus = torch.zeros_like(so_far.advantages)
        if mask.any():
            bonus[mask] = self._token_bonuses(rollouts.response_ids[mask], mask.nonzero()[:, 0], side, sizes)
        if self.zero_token_ids:
            bonus[torch.isin(rollouts.response_ids, rollouts.response_ids.new_tensor(self.zero_token_ids))] = 0
        return Output(so_far.advantages + bonus, details={"ktae_bonus": bonus})

    def _token_bonuses(self, ids: Tensor, rows: Tensor, side_of_row: Tensor, sizes: Tensor) -> Tensor:
        """[N] bonuses for N tokens listed row by row. A word is one id in one group."""
        span, sides = int(ids.max()) + 1, side_of_row[rows]
        keys, order = ((sides >> 1) * span + ids).sort(stable=True)
        new_word = F.pad(keys[1:] != keys[:-1], (1, 0), value=True)
        word, rows = new_word.cumsum(0) - 1, rows[order]
        first_in_row = new_word | (rows != rows.roll(1))
        group = keys[new_word] // span
        word_side = 2 * word + (sides[order] & 1)

        strength, direction = self._association(_count_pairs(word_side[first_in_row], len(group)), group, sizes)
        if self.gamma_tf:
            lengths = _count_pairs(sides, len(sizes)).float()
            saturation = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / lengths.mean(-1, keepdim=True))
            frequency = _count_pairs(word_side, len(group)) / lengths.clamp(min=1)[group]
            tf_wrong, tf_right = ((_BM25_K1 + 1) * frequency / (frequency + saturation[group])).unbind(-1)
            direction = direction + tf_right / (tf_wrong + 1e-5) - tf_wrong / (tf_right + 1e-5)
        bonuses = self.top * torch.tanh(direction * strength / 2)
        return bonuses.new_empty(len(ids)).scatter_(0, order, bonuses[word])

    def _association(self, containing: Tensor, group: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Each word's strength, and the arcsine part of its direction.

        Millions of words share a few hundred 2 x 2 tables, so each table is worked out once, in integers.
        """
        splits, split_of_group = sizes.unique(dim=0, return_inverse=True)
        base = int(sizes.max()) + 1
        codes = (split_of_group[group] * base + containing[:, 1]) * base + containing[:, 0]
        codes, table_of_word = codes.unique(return_inverse=True)
        rows, split_list = [], splits.tolist()
        for code in codes.tolist():
            (wrong, right), a, b = split_list[code // base**2], code // base % base, code % base
            p = fisher_p(a, b, right, wrong)
            fisher = 0.0 if p == 1 else math.exp(-2 * p)
            strength = self.alpha * fisher + self.beta_ig * information_gain(a, b, right, wrong)
            arcsines = math.asin(math.sqrt(a / right)) - math.asin(math.sqrt(b / wrong))
            rows.append((strength / (self.alpha + self.beta_ig), arcsines))
        strengths, directions = torch.tensor(rows, dtype=torch.float32, device=group.device).unbind(-1)
        return strengths[table_of_word], directions[table_of_word]


def _count_pairs(index: Tensor, pairs: int) -> Tensor:
    return torch.bincount(index, minlength=2 * pairs).view(pairs, 2)


@functools.lru_cache(maxsize=2**16)
def fisher_p(a: int, b: int, right: int, wrong: int) -> float:
    """Two-sided p of Fisher's exact test. Integer weights keep ties and p = 1 exact, which float32 does not."""
    both = a + b
    weights = {x: math.comb(right, x) * math.comb(wrong, both - x) for x in range(min(right, both) + 1)}
    return sum(weight for weight in weights.values() if weight <= weights[a]) / math.comb(right + wrong, both)


def information_gain(a: int, b: int, right: int, wrong: int) -> float:
    """Bits that an id's presence tells of whether a response is right."""
    if a * wrong == b * right:
        return 0.0  # exactly: a rounding residue would be multiplied by a TF ratio

    def total_bits(x: int, y: int) -> float:
        return -sum(part * math.log2(part / (x + y)) for part in (x, y) if part)

    return (total_bits(right, wrong) - total_bits(a, b) - total_bits(right - a, wrong - b)) / (right + wrong)
