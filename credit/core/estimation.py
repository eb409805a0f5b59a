"""Runs a chain on a batch: applies each stage in turn, checks what it returns, and merges that into the credit."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from credit.core.by_groups import JoinedOutput, apply_by_groups
from credit.core.chain import Chain, models_wanted
from credit.core.credit import Credit
from credit.core.dataflow import replaces_reward
from credit.core.errors import CreditError, DivergedError, require, wrap_errors
from credit.core.rollouts import Rollouts
from credit.core.signals import alias_signals, compute_signals, signal_names, without_mismatched
from credit.core.stages import Modifier, OutcomeStage, Output, RewardStage, Stage

# (stage, the credit so far) -> the stage's output, with the groups divided among processes
Share = Callable[[Stage, Credit], Output]
_TOKENIZER_METHODS = ("decode", "batch_decode", "encode", "convert_ids_to_tokens", "convert_tokens_to_ids")


@torch.no_grad()
def run_chain(rollouts: Rollouts, chain: Chain, models: Mapping[str, Any], share: Share | None = None) -> Credit:
    """Do the work of `credit.estimate`, once its models are loaded. `share` applies groupwise stages that take one."""
    rollouts = alias_signals(without_mismatched(rollouts, chain.needs), chain.needs, models)
    chain.check(rollouts.signals, rollouts.columns, models)
    rollouts = compute_signals(rollouts, chain.needs, models)
    for signal in chain.needs:
        error = DivergedError if signal.model in ("policy", "critic") else CreditError
        _require_finite(f"The signal {signal.name!r}", rollouts.signals[signal.name], rollouts.action_mask, error)

    if "turn_rewards" in rollouts.signals and any(map(replaces_reward, chain.stages)):
        # They are parts of the reward that the chain does without.
        credit = _run_stages(rollouts.without_signals("turn_rewards"), chain, models, share)
        credit = dataclasses.replace(credit, rollouts=rollouts)
    else:
        credit = _run_stages(rollouts, chain, models, share)
    return dataclasses.replace(credit, estimator=str(chain))


def apply_in_parts(stage: Stage, so_far: Credit, models: Mapping[str, Any]) -> Output:
    """Return a groupwise stage's output, computed a few groups at a time."""
    return apply_by_groups(partial(_apply, stage, models=models), so_far)


def _run_stages(rollouts: Rollouts, chain: Chain, models: Mapping[str, Any], share: Share | None) -> Credit:
    outcomes = rollouts.rewards.double()
    if not chain.needs_reward:  # so a response without one is trained on too
        outcomes = outcomes.nan_to_num()
    for stage in chain.stages:
        if isinstance(stage, OutcomeStage):
            stage.check_outcomes(outcomes)
            outcomes = _apply(stage, _initial_credit(rollouts, outcomes), models).values.double()
            require(not outcomes.isinf().any(), f"{stage.name} returned an infinite outcome.")

    scored = ~outcomes.isnan()
    if scored.all():
        return _run_token_stages(rollouts, outcomes, chain, models, share)
    # Unscored responses are taken out here, so that no stage has to know of them.
    credit = _run_token_stages(rollouts[scored], outcomes[scored], chain, models, share)
    return _with_unscored(credit, rollouts, scored)


def _run_token_stages(
    rollouts: Rollouts, outcomes: Tensor, chain: Chain, models: Mapping[str, Any], share: Share | None
) -> Credit:
    """Run every stage after the outcome stages."""
    credit = _initial_credit(rollouts, outcomes)
    if not credit.loss_mask.any():
        return credit
    for stage in chain.stages:
        if isinstance(stage, OutcomeStage):
            continue
        stage.check_outcomes(credit.outcomes)
        if not stage.groupwise:
            output = _apply(stage, credit, models)
        elif share and models_wanted(stage, rollouts.signals, rollouts.columns):
            output = share(stage, credit)
        else:
            output = apply_in_parts(stage, credit, models)
        credit = _merge(stage, output, credit)
    return credit


def _initial_credit(rollouts: Rollouts, outcomes: Tensor) -> Credit:
    """Return the credit before any reward stage: the outcome where it was earned, plus the token rewards that came with
    the batch.
    """
    mask = rollouts.action_mask
    token_rewards = rollouts.terminal_rewards(outcomes)
    totals = outcomes
    for name in ("token_rewards", "turn_rewards"):
        if name in rollouts.signals:
            _require_finite(f"The signal {name!r}", rollouts.signals[name], mask)
    if "token_rewards" in rollouts.signals:
        supplied = rollouts.signals["token_rewards"].where(mask, 0)
        token_rewards = token_rewards + supplied.float()
        totals = totals + supplied.sum(-1, dtype=torch.float64)
    return Credit(
        rollouts, outcomes, totals, token_rewards, advantages=torch.zeros_like(token_rewards), loss_mask=mask.clone()
    )


def _apply(stage: Stage, so_far: Credit, models: Mapping[str, Any]) -> Output:
    """Return what the stage makes of `so_far`, having checked its shapes."""
    wanted = {role: models[role] for role in models_wanted(stage, so_far.rollouts.signals, so_far.rollouts.columns)}
    with wrap_errors(f"The stage {stage.name} failed"), _naming_what_it_lacks(stage, so_far.rollouts):
        result = stage.apply(so_far.rollouts, so_far, **wanted)
    output = result if isinstance(result, Output) else Output(result)

    per_token = so_far.advantages.shape
    per_response = so_far.outcomes.shape
    shapes_by_kind = {
        "outcome": [per_response],
        "reward": [per_token],
        "baseline": [per_token, per_response],
        "modifier": [per_token],
    }
    _require_shape(f"The output of {stage.name}", output.values, shapes_by_kind[stage.kind])
    for name, detail in output.details.items():
        _require_shape(f"The detail {name!r} of {stage.name}", detail, [per_token, per_response])
    if output.loss_mask is not None:
        _require_shape(f"The loss_mask of {stage.name}", output.loss_mask, [per_token])
    if output.value_targets is not None:
        _require_shape(f"The value_targets of {stage.name}", output.value_targets, [per_token])
    return output


@contextmanager
def _naming_what_it_lacks(stage: Stage, rollouts: Rollouts) -> Iterator[None]:
    """Give the remedy for reading a signal that was not declared, or a tokenizer that is not there."""
    try:
        yield
    except KeyError as error:
        name = next(iter(error.args), None)
        if name not in signal_names() or name in rollouts.signals:
            raise
        raise CreditError(f"The stage {stage.name} found no signal {name!r}. Add it to the stage's needs.") from error
    except AttributeError as error:
        if rollouts.tokenizer is not None or error.obj is not None or error.name not in _TOKENIZER_METHODS:
            raise
        raise CreditError(
            f"The stage {stage.name} calls the tokenizer, and these rollouts have none. Read their text with "
            "rollouts.tokens(), or pass tokenizer= to credit.estimate or credit.audit."
        ) from error


def _merge(stage: Stage, output: Output, credit: Credit) -> Credit:
    mask = credit.rollouts.action_mask
    per_token = partial(_per_token, mask=mask, in_place=isinstance(output, JoinedOutput))
    values = per_token(output.values)
    _require_finite(f"The output of {stage.name}", values, mask)

    details = {name: per_token(detail) for name, detail in output.details.items()}
    changes: dict[str, Any] = {"details": {**credit.details, **details}}
    if output.loss_mask is not None:
        replaces_mask = isinstance(stage, Modifier) and stage.moves_loss_mask
        allowed = mask if replaces_mask else credit.loss_mask
        changes["loss_mask"] = allowed & output.loss_mask.bool()
    if output.value_targets is not None:
        changes["value_targets"] = per_token(output.value_targets)
    credit = dataclasses.replace(credit, **changes)

    if isinstance(stage, RewardStage):
        return _add_token_rewards(credit, values, replace_outcome=stage.redistributes)
    return dataclasses.replace(credit, advantages=values.masked_fill_(~credit.loss_mask, 0))


def _add_token_rewards(credit: Credit, added: Tensor, *, replace_outcome: bool) -> Credit:
    totals = credit.totals
    token_rewards = credit.token_rewards
    if replace_outcome:
        totals = totals - credit.outcomes
        token_rewards = token_rewards - credit.rollouts.terminal_rewards(credit.outcomes)
    totals = totals + added.sum(-1, dtype=torch.float64)
    return dataclasses.replace(credit, totals=totals, token_rewards=token_rewards + added)


def _per_token(values: Tensor, mask: Tensor, *, in_place: bool) -> Tensor:
    """Return [B] or [B, T] values as [B, T] float32, with zeros off the mask. Unless `in_place`, it is a new tensor."""
    if values.ndim == 1:
        return values[:, None].float().where(mask, 0)
    return values.float().masked_fill_(~mask, 0) if in_place else values.float().where(mask, 0)


def _with_unscored(credit: Credit, rollouts: Rollouts, scored: Tensor) -> Credit:
    """Return the credit of the `scored` rows as that of the whole batch."""
    tensors = {name: _fill_unscored(values, scored) for name, values in credit.tensors().items()}
    details = {name: _fill_unscored(values, scored) for name, values in credit.details.items()}
    return Credit(rollouts, **tensors, details=details, estimator=credit.estimator)


def _fill_unscored(values: Tensor, scored: Tensor) -> Tensor:
    """Fill the unscored rows with NaN in a per-response tensor, and 0 in a per-token one."""
    filler = torch.nan if values.ndim == 1 else 0
    whole = values.new_full((len(scored), *values.shape[1:]), filler)
    whole[scored] = values
    return whole


def _require_shape(what: str, value: Any, shapes: Sequence[torch.Size]) -> None:
    if isinstance(value, Tensor) and value.shape in shapes:
        return
    fault = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
    raise CreditError(f"{what} {fault}. It must be a tensor of shape {list(shapes[0])}.")


def _require_finite(what: str, values: Tensor, mask: Tensor, error: type[CreditError] = CreditError) -> None:
    if values.sum().isfinite():  # one cheap pass settles the usual case
        return
    bad = (~values.isfinite()).reshape(*mask.shape, -1).any(-1) & mask
    if bad.any():
        row, position = bad.nonzero()[0].tolist()
        raise error(f"{what} is not finite at token {position} of response {row}. It must be a finite number.")
