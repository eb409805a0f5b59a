"""Preplan-and-anchor: more credit for tokens that open a phrase, and for those that later ones keep reading."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.ops import compact, length_mask, uncompact
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, read_by
from credit.core.stages import Modifier, Output
from credit.estimators.utils.selection import top_of_each_row


@dataclass(frozen=True)
class Rhythm:
    """Reads WAAD and FAI. Both are linear in the maps, so each head is reduced before the heads are ranked."""

    window: int = 10
    horizon_lo: int = 10
    horizon_hi: int = 100
    head_fraction: float = 0.3

    def __call__(self, policy: Any, rollouts: Rollouts, temperature: float) -> dict[str, Tensor]:
        signals = torch.zeros(2, *rollouts.response_ids.shape)
        for row, heads in policy.read_attention(rollouts, middle_layers, self.per_head).items():
            signals[:, row, : heads.shape[2]] = self.combine(heads)
        return {"waad": signals[0], "fai": signals[1]}

    def per_head(self, maps: Tensor) -> Tensor:
        """[heads, 3, T] from [heads, T, P + T]: each row's mean distance, its WAAD, and each column's FAI."""
        _, length, width = maps.shape
        positions = torch.arange(width, device=maps.device)
        distances = (positions[-length:, None] - positions).clamp(min=0).float()
        ahead = positions[:length, None] - positions[:length]
        horizon = ((ahead >= self.horizon_lo) & (ahead <= self.horizon_hi)).float()
        backward = torch.einsum("hts,tsk->hkt", maps, torch.stack([distances, distances.clamp(max=self.window)], -1))
        fai = (maps[:, :, -length:] * horizon).sum(1) / horizon.sum(0).clamp(min=1)
        return torch.cat([backward, fai[:, None]], 1)

    def combine(self, heads: Tensor) -> Tensor:
        """[2, T]: WAAD over the heads of shortest span, and FAI over those of longest."""
        order, count = heads[:, 0].mean(-1).argsort(stable=True), max(1, int(self.head_fraction * len(heads) + 1e-9))
        return torch.stack([heads[order[:count], 1].mean(0), heads[order[-count:], 2].mean(0)])


def middle_layers(count: int) -> list[int]:
    """Up to five, evenly spaced over the middle third."""
    first, last = count // 3, 2 * count // 3
    return sorted({round(first + step * (last - first) / 4) for step in range(5)})


@dataclass(frozen=True)
class PreplanAnchor(Modifier, name="preplan_anchor"):
    """Amplifies the advantage of tokens picked by the policy's own attention.

    Heads of five middle layers are ranked by how far back they look. Loc and Glob are the mean maps of the lowest and
    the highest `head_fraction`. Within each response:

        WAAD[t] = sum_s Loc[t, s] min(t - s, window)            delta[t] = |WAAD[t] - WAAD[t + 1]|
        FAI[s] = mean of Glob[t, s] over s + horizon_lo <= t <= s + horizon_hi

    The top `top_ratio` by delta are preplans and by FAI anchors, and A <- g A:

        "local":    g = 1 + bonus [preplan]
        "global":   g = 1 + bonus [anchor]
        "coupled":  as global, but an anchor with WAAD <= tau_waad and a delta >= tau_delta among the `lookback`
                    tokens before it passes `alpha` of its bonus to the token with the largest of those deltas.

    The taus default to the response's medians. Details: `waad`, `fai` and `amplification` (g).
    """

    paper = "2510.13554"
    evidence = "WAAD and FAI match another implementation; the schemes follow the paper, with our thresholds"

    scheme: Literal["local", "global", "coupled"] = "coupled"
    top_ratio: float = 0.4
    bonus: float = 0.5
    alpha: float = 0.5
    lookback: int = 3
    tau_waad: float | None = None
    tau_delta: float | None = None
    positive_only: bool = False
    window: int = 10
    horizon_lo: int = 10
    horizon_hi: int = 100
    head_fraction: float = 0.3

    def check(self) -> None:
        for key in ("top_ratio", "alpha", "head_fraction"):
            require(0 <= getattr(self, key) <= 1, f"preplan_anchor: {key} must be between 0 and 1.")
        require(min(self.window, self.lookback) >= 1, "preplan_anchor: window and lookback must be at least 1.")
        require(0 <= self.horizon_lo <= self.horizon_hi, "preplan_anchor: it takes 0 <= horizon_lo <= horizon_hi.")
        require(self.bonus >= 0, "preplan_anchor: bonus must be at least 0.")

    @property
    def needs(self) -> Sequence[Signal]:
        reader = Rhythm(self.window, self.horizon_lo, self.horizon_hi, self.head_fraction)
        return [read_by(reader, quantity, "policy") for quantity in ("waad", "fai")]

    def apply(self, rollouts: Rollouts, so_far: Credit) -> Output:
        mask = rollouts.action_mask
        waad, fai = (rollouts.signals[signal.name].float() for signal in self.needs)
        has_horizon = length_mask(rollouts.response_lengths - self.horizon_lo, mask.shape[1])
        readable_fai = fai.where(has_horizon, -torch.inf)
        shares = self._shares(compact(waad, mask), compact(readable_fai, mask), mask.sum(-1))
        gain = 1 + self.bonus * uncompact(shares, mask)
        if self.positive_only:
            gain = gain.where(so_far.advantages >= 0, 1)
        return Output(gain * so_far.advantages, details={"waad": waad, "fai": fai, "amplification": gain})

    def _shares(self, waad: Tensor, fai: Tensor, lengths: Tensor) -> Tensor:
        """[B, T]: each token's share of the bonus. `fai` is -inf where no later token is far enough to read it."""
        real = length_mask(lengths, waad.shape[1])
        delta = F.pad(waad.diff().abs(), (0, 1)).where(length_mask(lengths - 1, waad.shape[1]), 0)
        if self.scheme == "local":
            return top_of_each_row(delta, real, self.top_ratio, lengths).float()
        anchors = top_of_each_row(fai, real & fai.isfinite(), self.top_ratio, lengths)
        if self.scheme == "global":
            return anchors.float()
        tau_waad, tau_delta = (
            values.where(real, torch.nan).nanmedian(-1, keepdim=True).values if tau is None else tau
            for values, tau in ((waad, self.tau_waad), (delta, self.tau_delta))
        )
        peak, place = F.pad(delta, (self.lookback, 0), value=-torch.inf).unfold(1, self.lookback, 1)[:, :-1].max(-1)
        dominated = anchors & (waad <= tau_waad) & (peak >= tau_delta) & peak.isfinite()
        introducer = (torch.arange(waad.shape[1], device=waad.device) - self.lookback + place).clamp(min=0)
        introduces = torch.zeros_like(waad).scatter_add_(1, introducer, dominated.float()) > 0
        return anchors.float() + self.alpha * (introduces.float() - dominated.float())
