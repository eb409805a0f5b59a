"""`credit.compare`: several estimators on the same responses, and how far they agree."""

import math
import time
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import torch
from markupsafe import Markup
from torch import Tensor

from credit.api import ready_for
from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.errors import require
from credit.core.estimation import run_chain
from credit.core.rollouts import Rollouts
from credit.views.heatmap import HeatMap, Layer, scale_of
from credit.views.view import printable, render

TOP_SHARE = 0.2


class Comparison(HeatMap):
    """The estimators' advantages, one under another on one scale, below a table of how they agree.

    All figures are over the actions of scored responses.

    Attributes:
        credits: each estimator's `Credit`, by name.
        table: a row an estimator: its `sparsity` (the share of tokens with no advantage), its `seconds`, and its
            agreement with the first.
        pairs: a row for each two: Pearson's `correlation`; `sign_agreement`, where neither is 0; and `top_overlap`,
            the share that their top fifths by size have in common, tokens tied at the cut counting in part.
    """

    title = "Estimators compared"

    def __init__(self, credits: Mapping[str, Credit], seconds: Mapping[str, float], *, shared: bool = True) -> None:
        import pandas as pd

        self.credits, rollouts = dict(credits), next(iter(credits.values())).rollouts
        super().__init__(rollouts, self._layers(rollouts, None, shared))
        mask = rollouts.action_mask & ~rollouts.rewards.isnan()[:, None]
        flat = {name: credit.advantages.cpu()[mask.cpu()].double() for name, credit in credits.items()}
        first = next(iter(flat.values()))
        own = {
            name: {"sparsity": float((values == 0).double().mean()), "seconds": seconds[name]}
            for name, values in flat.items()
        }
        self.table = pd.DataFrame.from_dict({name: agreement(first, flat[name]) | own[name] for name in flat}, "index")
        self.pairs = pd.DataFrame(
            {"first": a, "second": b} | agreement(flat[a], flat[b]) for a, b in combinations(flat, 2)
        )

    def show(self, *, limit: float | None = None, shared: bool = True) -> HeatMap:
        """The heat maps alone. Without `shared`, each has its own scale, which suits estimators of unlike size."""
        return HeatMap(self.rollouts, self._layers(self.rollouts, limit, shared))

    def __str__(self) -> str:
        return f"{printable(self.table.round(3).to_string())}\n\n{super().__str__()}"

    def __repr__(self) -> str:
        return printable(self.table.round(3).to_string())

    def _render(self, pages: list[Markup]) -> Markup:
        header = ["estimator", *(name.replace("_", " ") for name in self.table)]
        rows = [
            [name, *("" if math.isnan(value) else f"{value:.3f}" for value in row)]
            for name, row in self.table.iterrows()
        ]
        return render("table", cells=[header, *rows], notes=["Agreement is with the first row."]) + super()._render(
            pages
        )

    def _layers(self, rollouts: Rollouts, limit: float | None, shared: bool) -> list[Layer]:
        values = {name: credit.advantages.cpu() for name, credit in self.credits.items()}
        common = scale_of(list(values.values()), rollouts, limit)
        return [
            Layer(
                name, each, common if shared else scale_of([each], rollouts, limit), self.credits[name].loss_mask.cpu()
            )
            for name, each in values.items()
        ]


def compare(rollouts: Rollouts, estimators: Any, *, tokenizer: Any = None, **models: Any) -> Comparison:
    """Run each estimator on the batch, having first checked that all can run. The other arguments are `estimate`'s.

    Args:
        estimators: a list, or a dict that names them. One may be a `Credit` of these responses, such as a run's own.
    """
    given = named(estimators)
    chains = {name: Chain(each) for name, each in given.items() if not isinstance(each, Credit)}
    rollouts, models = ready_for(list(chains.values()), rollouts, tokenizer, models)
    for name in given.keys() - chains.keys():
        same = torch.equal(given[name].rollouts.response_ids.cpu(), rollouts.response_ids.cpu())
        require(same, f"The credit {name!r} is of other responses than those compared.")
    credits, seconds = {}, {}
    for name, each in given.items():
        started = time.perf_counter()
        credits[name] = run_chain(rollouts, chains[name], models) if name in chains else each
        if rollouts.device.type == "cuda":
            torch.cuda.synchronize(rollouts.device)
        seconds[name] = time.perf_counter() - started if name in chains else math.nan
    return Comparison(credits, seconds)


def named(estimators: Any) -> dict[str, Any]:
    """A list or a dict of estimators, by name."""
    require(
        isinstance(estimators, Mapping | list | tuple) and estimators,
        "Give the estimators as a list, as in ['grpo', 'tempo'].",
    )
    pairs = estimators.items() if isinstance(estimators, Mapping) else [(_name(each), each) for each in estimators]
    given = {str(name): each for name, each in pairs}
    require(len(given) == len(estimators), "Two estimators have one name. Drop one, or give a dict that names them.")
    return given


def agreement(first: Tensor, second: Tensor) -> dict[str, float]:
    """Of two flat tensors. NaN where there is nothing to measure, as when one is constant."""
    both = (first != 0) & (second != 0)
    tops = [_top_membership(values.abs()) for values in (first, second)]
    return {
        "correlation": float(torch.corrcoef(torch.stack([first, second]))[0, 1]) if len(first) > 1 else math.nan,
        "sign_agreement": float((first.sign() == second.sign())[both].double().mean()),
        "top_overlap": float(torch.minimum(*tops).sum() / torch.maximum(*(top.sum() for top in tops))),
    }


def _top_membership(sizes: Tensor) -> Tensor:
    """1 above the cut; those at it share the places left, unless they are 0."""
    count = math.ceil(TOP_SHARE * len(sizes))
    cut = sizes.kthvalue(len(sizes) - count + 1).values if count else 0
    above, at = sizes > cut, (sizes == cut) & (sizes > 0)
    return above.double() + at * (count - above.sum()) / at.sum().clamp(min=1)


def _name(estimator: Any) -> str:
    return "given" if isinstance(estimator, Credit) else getattr(estimator, "__name__", None) or str(estimator)
