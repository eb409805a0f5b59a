"""Chains of stages, and how one runs on a batch."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from credit.core.columns import ANNOTATIONS
from credit.core.credit import Credit
from credit.core.errors import CreditError, require, wrap_errors
from credit.core.recipes import recipes
from credit.core.registry import parse
from credit.core.rollouts import Rollouts
from credit.core.signals import Signal, alias_signals, compute_signals, require_available, resolve
from credit.core.stages import KINDS, Baseline, Modifier, OutcomeStage, Output, RewardStage, Stage


class Chain:
    """An estimator: outcome stages, reward stages, at most one baseline, and modifiers, in that order.

    `Tempo() | EntropyForks()`, `Chain(Tempo, "entropy_forks")` and `Chain("tempo | entropy_forks")` are equal.
    """

    def __init__(self, *parts: Any) -> None:
        self._written = tuple(stage for part in parts for stage in _stages_in(part))
        order = list(KINDS)
        for earlier, later in pairwise(self._written):
            require(
                order.index(earlier.kind) <= order.index(later.kind),
                f"{later.name} ({later.kind}) must come before {earlier.name} ({earlier.kind}). "
                f"A chain goes: {' | '.join(order)}.",
            )
        baselines = [stage.name for stage in self._written if isinstance(stage, Baseline)]
        require(len(baselines) <= 1, f"{' and '.join(baselines)} are both baselines. Keep one.")

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that run. A baseline left out is `grpo`, or `group_returns` after a reward stage."""
        kinds = {stage.kind for stage in self._written}
        default = [] if "baseline" in kinds else [Stage.build("group_returns" if "reward" in kinds else "grpo")]
        return tuple(sorted([*self._written, *default], key=lambda stage: list(KINDS).index(stage.kind)))

    @property
    def needs(self) -> list[Signal]:
        return resolve(need for stage in self.stages for need in as_list(stage.needs))

    def roles(self, models: Collection[str], signals: Collection[str] = ()) -> set[str]:
        """The roles of the models that the chain would read, given the models and the signals at hand."""
        direct = {role for stage in self.stages for role in _models_wanted(stage, signals)}
        return direct | {role for need in self.needs if need.name not in signals and (role := need.role(models))}

    def check(self, signals: Collection[str], columns: Collection[str], models: Collection[str]) -> None:
        """Raise if the chain would erase its own credit, or needs something that is not at hand."""
        _refuse_erasure(self.stages)
        for stage in self.stages:
            for signal in resolve(as_list(stage.needs)):
                require(
                    signal.name in signals or signal.name not in columns or signal.role(models) in models,
                    f"{stage.name} needs {signal.name!r} as a signal, with one number for each token of each response, "
                    "but it was given in another shape. Correct its lengths, or list it under needs_columns.",
                )
            require_available(stage.name, as_list(stage.needs), signals, models)
            for role in _models_wanted(stage, signals):
                instead = " and ".join(as_list(stage.instead_of_models))
                require(
                    role in models,
                    f"{stage.name} reads a model. Pass {role}=MODEL to credit.estimate"
                    + (f", or supply the signals {instead}." if instead else "."),
                )
            for column in as_list(stage.needs_columns):
                source = (
                    "Have the reward function return dicts (docs/spans.md)"
                    if column == ANNOTATIONS
                    else "Add it to the data"
                )
                require(
                    column in columns,
                    f"{stage.name} needs the column {column!r}, but there are only {list(columns)}. "
                    f"{source}, or use rollouts.with_columns({column}=...).",
                )

    def update(self, credit: Credit) -> None:
        """Let each stage learn from a batch."""
        for stage in self.stages:
            with wrap_errors(f"The stage {stage.name} failed to update"):
                stage.update(credit)

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for index, stage in enumerate(self.stages):
            with wrap_errors(f"The stage {stage.name} failed to give its state", "state_dict must return tensors."):
                state |= {f"stage/{index}/{name}": value.detach().clone() for name, value in stage.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        for index, stage in enumerate(self.stages):
            prefix = f"stage/{index}/"
            own = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
            with wrap_errors(f"The stage {stage.name} failed to load its state"):
                stage.load_state_dict({name: value.to(device, copy=True) for name, value in own.items()})

    def __or__(self, later: Any) -> "Chain":
        return Chain(self, later)

    def __ror__(self, earlier: Any) -> "Chain":
        return Chain(earlier, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chain) and self.stages == other.stages

    def __hash__(self) -> int:
        return hash(self.stages)

    def __str__(self) -> str:
        return " | ".join(map(str, self.stages))

    def __repr__(self) -> str:
        return f"Chain({str(self)!r})"


def run_chain(rollouts: Rollouts, chain: Chain, models: Mapping[str, Any]) -> Credit:
    """`credit.estimate`, once its models are loaded."""
    rollouts = alias_signals(rollouts, chain.needs, models)
    chain.check(rollouts.signals, rollouts.columns, models)
    with torch.no_grad():
        rollouts = compute_signals(rollouts, chain.needs, models)
        for signal in chain.needs:
            _require_finite(f"The signal {signal.name!r}", rollouts.signals[signal.name], rollouts.action_mask)
        outcomes = rollouts.rewards.double()
        for stage in chain.stages:
            if isinstance(stage, OutcomeStage):
                outcomes = _apply(stage, _initial(rollouts, outcomes), models).values.double()
                require(not outcomes.isinf().any(), f"{stage.name} returned an infinite outcome.")
        # Unscored responses are taken out here, so that no stage has to know of them.
        scored = ~outcomes.isnan()
        everyone = bool(scored.all())
        credit = _initial(rollouts, outcomes) if everyone else _initial(rollouts[scored], outcomes[scored])
        if credit.loss_mask.any():
            for stage in chain.stages:
                if not isinstance(stage, OutcomeStage):
                    credit = _merge(stage, _apply(stage, credit, models), credit)
        return credit if everyone else _with_unscored(credit, rollouts, scored)


def _stages_in(part: Any) -> Iterator[Stage]:
    if isinstance(part, Chain):
        yield from part._written
    elif isinstance(part, str):
        for name, settings in parse(part):
            recipe = None if name in Stage.registry.classes() else recipes().get(name)
            if recipe:
                require(not settings, f"{name} is a recipe, and takes no settings. Write it out: {recipe.estimator}")
            found = Chain(recipe.estimator) if recipe else Stage.registry.find(name)
            yield from _stages_in(
                found if isinstance(found, Chain) and not settings else Stage.build(found, **settings)
            )
    else:
        yield Stage.build(part)


def as_list(names: Any) -> Sequence[Any]:
    return [names] if isinstance(names, str | Signal) else names


def _models_wanted(stage: Stage, signals: Collection[str]) -> Sequence[str]:
    instead = as_list(stage.instead_of_models)
    return () if instead and all(name in signals for name in instead) else as_list(stage.needs_models)


def _refuse_erasure(stages: Sequence[Stage]) -> None:
    baseline = next(stage for stage in stages if isinstance(stage, Baseline))
    spreaders = [stage.name for stage in stages if isinstance(stage, RewardStage) and stage.redistributes]
    require(len(spreaders) <= 1, f"{' and '.join(spreaders)} each redistribute the outcome. Keep one.")
    if spreaders and not baseline.keeps_positions:
        raise CreditError(
            f"{baseline.name} sums each response's token rewards, which undoes {spreaders[0]}: where it put the "
            f"reward would make no difference. Follow {spreaders[0]} with a baseline that "
            "keeps positions apart: group_returns (the default) or gae."
        )
    before = stages[stages.index(baseline) - 1]
    if isinstance(before, OutcomeStage) and before.rescales and baseline.standardizes:
        raise CreditError(
            f"{baseline.name} standardises rewards, which cancels the rescaling by {before.name}. "
            "Follow it with dr_grpo or rloo."
        )


def _initial(rollouts: Rollouts, outcomes: Tensor) -> Credit:
    """Before any reward stage: the outcome where it was earned, plus the token rewards that came with the batch."""
    mask = rollouts.action_mask
    token_rewards, totals = rollouts.terminal_rewards(outcomes), outcomes
    for name in ("token_rewards", "turn_rewards"):
        if name in rollouts.signals:
            _require_finite(f"The signal {name!r}", rollouts.signals[name], mask)
    if "token_rewards" in rollouts.signals:
        supplied = rollouts.signals["token_rewards"].where(mask, 0)
        token_rewards, totals = token_rewards + supplied.float(), totals + supplied.sum(-1, dtype=torch.float64)
    return Credit(rollouts, outcomes, totals, token_rewards, torch.zeros_like(token_rewards), mask.clone())


def _apply(stage: Stage, so_far: Credit, models: Mapping[str, Any]) -> Output:
    wanted = {role: models[role] for role in _models_wanted(stage, so_far.rollouts.signals)}
    with wrap_errors(f"The stage {stage.name} failed"):
        result = stage.apply(so_far.rollouts, so_far, **wanted)
    output = result if isinstance(result, Output) else Output(result)
    shape = tuple(so_far.advantages.shape)
    allowed = {"outcome": [shape[:1]], "baseline": [shape, shape[:1]]}.get(stage.kind, [shape])
    checks: list[tuple[str, Any, Sequence[tuple[int, ...]]]] = [("output", output.values, allowed)]
    checks += [(f"detail {name!r}", detail, [shape, shape[:1]]) for name, detail in output.details.items()]
    checks += [(k, v, [shape]) for k in ("loss_mask", "value_targets") if (v := getattr(output, k)) is not None]
    for what, value, shapes in checks:
        got = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        require(
            isinstance(value, Tensor) and value.shape in shapes,
            f"The {what} of {stage.name} {got}. It must be a tensor of shape {list(shapes[0])}.",
        )
    return output


def _merge(stage: Stage, output: Output, credit: Credit) -> Credit:
    mask = credit.rollouts.action_mask

    def per_token(values: Tensor) -> Tensor:
        return (values.float() if values.ndim == 2 else values.float()[:, None]).where(mask, 0)

    values = per_token(output.values)
    _require_finite(f"The output of {stage.name}", values, mask)
    allowed = mask if isinstance(stage, Modifier) and stage.moves_loss_mask else credit.loss_mask
    loss_mask = credit.loss_mask if output.loss_mask is None else allowed & output.loss_mask.bool()
    changes: dict[str, Any] = {
        "loss_mask": loss_mask,
        "details": {**credit.details, **{name: per_token(detail) for name, detail in output.details.items()}},
    }
    if output.value_targets is not None:
        changes["value_targets"] = per_token(output.value_targets)
    if not isinstance(stage, RewardStage):
        return dataclasses.replace(credit, advantages=values.where(loss_mask, 0), **changes)
    totals, token_rewards = credit.totals, credit.token_rewards
    if stage.redistributes:
        totals, token_rewards = (
            totals - credit.outcomes,
            token_rewards - credit.rollouts.terminal_rewards(credit.outcomes),
        )
    totals = totals + values.sum(-1, dtype=torch.float64)
    return dataclasses.replace(credit, totals=totals, token_rewards=token_rewards + values, **changes)


def _with_unscored(credit: Credit, rollouts: Rollouts, scored: Tensor) -> Credit:
    def widen(values: Tensor) -> Tensor:
        whole = values.new_full((len(scored), *values.shape[1:]), torch.nan if values.ndim == 1 else 0)
        whole[scored] = values
        return whole

    tensors: Mapping[str, Any] = {k: widen(v) for k, v in vars(credit).items() if isinstance(v, Tensor)}
    return Credit(rollouts, **tensors, details={name: widen(detail) for name, detail in credit.details.items()})


def _require_finite(what: str, values: Tensor, mask: Tensor) -> None:
    if values.sum().isfinite():  # one cheap pass settles the usual case
        return
    bad = (~values.isfinite()).reshape(*mask.shape, -1).any(-1) & mask
    if bad.any():
        row, position = bad.nonzero()[0].tolist()
        raise CreditError(f"{what} is not finite at token {position} of response {row}. It must be a finite number.")
