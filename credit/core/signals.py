"""Signals: the per-token values that a stage reads beyond ids and rewards, and how missing ones get computed."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor

from credit.core.digests import code_digest, digest_of
from credit.core.errors import CreditError, likely_meant, require, wrap_errors
from credit.core.origin import SignalSource
from credit.core.parsing import spell_term
from credit.core.rollouts import Rollouts
from credit.core.sizes import WorkingMemory


@dataclass(frozen=True)
class Signal:
    """How to compute `rollouts.signals[name]` when the rollouts do not hold it.

    Signals that agree on model, temperature, context and reader come from one forward pass.

    Attributes:
        name: the key in `rollouts.signals`.
        quantity: which of the pass's outputs it is: "logprobs" or "entropy" of a policy, "values" of a critic.
        model: the keyword under which `estimate` is given the model. None if it can only be supplied.
        temperature: None for the temperature at which the rollouts were sampled.
        context: changes what the model is shown, for example by removing part of the prompt.
        reader: `(model, rollouts, temperature) -> {quantity: [B, T]}`, in place of the model's own `read`.
        otherwise: the keyword of the model to use if none is given under `model`.
        saved: false keeps it out of the files of a run and of a `Credit`, as suits a vector for each token.
        width: how many numbers it has for each token, or "hidden" for the policy's hidden size. A dry run counts them.
        working_memory: `(credit.Sizes) -> bytes` that the reader holds, beyond its result and one pass of the model.
    """

    name: str
    quantity: str = "logprobs"
    model: str | None = "policy"
    temperature: float | None = None
    context: Callable[[Rollouts], Rollouts] | None = None
    reader: Callable[[Any, Rollouts, float], Mapping[str, Tensor]] | None = None
    otherwise: str | None = None
    saved: bool = True
    width: int | Literal["hidden"] = 1
    working_memory: WorkingMemory | None = dataclasses.field(default=None, compare=False, repr=False)

    def role(self, models: Collection[str]) -> str | None:
        """Return which of `models` computes it."""
        if self.model in models:
            return self.model
        return self.otherwise or self.model


def read_by(reader: Any, quantity: str, model: str) -> Signal:
    """Return the signal that a frozen dataclass of settings computes when called.

    Settings other than the defaults join the name, as in "shap(budget=64)", so that a stored signal never stands in
    for one that was computed differently. The reader may have a method `working_memory`.
    """
    changed = {}
    for field in dataclasses.fields(reader):
        value = getattr(reader, field.name)
        if value != field.default:
            changed[field.name] = value
    working_memory = getattr(reader, "working_memory", None)
    return Signal(spell_term(quantity, changed), quantity, model, reader=reader, working_memory=working_memory)


STANDARD = {
    signal.name: signal
    for signal in (
        Signal("logprobs"),
        Signal("entropy", "entropy"),
        Signal("ref_logprobs", model="reference"),
        Signal("values", "values", model="critic"),
        Signal("sampler_logprobs", model=None),
    )
}


# Known by name too. But the name is not reserved, so a signal with a context may take it.
TEACHER_LOGPROBS = Signal("teacher_logprobs", model="teacher")
_BY_NAME = STANDARD | {TEACHER_LOGPROBS.name: TEACHER_LOGPROBS}
_BUILT_IN_SIGNALS = "credit.estimators.signals"  # loaded by name on first use, as the built-in stages are


def resolve(needs: Iterable[str | Signal]) -> list[Signal]:
    """Return the distinct signals among `needs`. One name may not stand for two things."""
    needs = list(needs)
    declared = {need.name: need for need in needs if isinstance(need, Signal)}
    signals: dict[str, Signal] = {}
    for need in needs:
        signal = _named(need, declared) if isinstance(need, str) else need
        earlier = signals.setdefault(signal.name, signal)
        standard = STANDARD.get(signal.name, signal)
        require(
            signal == earlier and signal == standard,
            f"Two different signals are both called {signal.name!r}. A signal with its own model, temperature "
            "or context needs its own name.",
        )
    return list(signals.values())


def signal_names() -> list[str]:
    """Return the names that are enough to ask for a signal."""
    return [*_BY_NAME, *import_module(_BUILT_IN_SIGNALS).BY_NAME]


def _named(name: str, declared: Mapping[str, Signal]) -> Signal:
    """A name that neither we nor another stage define is that of a signal which can only be supplied."""
    known = _BY_NAME.get(name) or declared.get(name) or import_module(_BUILT_IN_SIGNALS).BY_NAME.get(name)
    return known or Signal(name, model=None)


def require_available(
    reader: str, needs: Iterable[str | Signal], present: Collection[str], models: Collection[str]
) -> None:
    """Raise unless each signal is `present` in the rollouts or can be computed by one of `models`."""
    for signal in resolve(needs):
        role = signal.role(models)
        if signal.name in present or role in models:
            continue
        keyword = f"{signal.name}=..." if signal.name.isidentifier() else f"**{{{signal.name!r}: ...}}"
        if role:
            remedy = f", or pass {role}=MODEL to credit.estimate to compute it."
        else:
            remedy = ". In training, declare how to compute it: needs=[credit.Signal(...)]."
            meant = likely_meant(signal.name, [*signal_names(), *present])
            remedy += f" Or did you mean {meant!r}?" if meant not in (None, signal.name) else ""
        raise CreditError(
            f"{reader} needs the signal {signal.name!r}, which the rollouts lack. Supply one value for each token, "
            f"as in Rollouts.from_lists(..., {keyword}) or rollouts.with_signals({keyword}){remedy}"
        )


def alias_signals(rollouts: Rollouts, needs: Iterable[str | Signal], models: Collection[str]) -> Rollouts:
    """Return the rollouts with each needed signal that is a standard one, which they already have,
    under another name.
    """
    signals = resolve(needs)
    aliases = {}
    for signal in signals:
        if signal.name in rollouts.signals:
            continue
        standard_name = standard_equivalent(signal, rollouts, models)
        if standard_name is not None and standard_name in rollouts.signals:
            aliases[signal.name] = rollouts.signals[standard_name]
    return with_computed(rollouts, aliases, signals, models) if aliases else rollouts


def compute_signals(rollouts: Rollouts, needs: Iterable[str | Signal], models: Mapping[str, Any]) -> Rollouts:
    """Return the rollouts with every needed signal, making each distinct forward pass at most once."""
    signals = resolve(needs)
    rollouts = alias_signals(rollouts, signals, models)
    missing = [signal for signal in signals if signal.name not in rollouts.signals]
    if not missing:
        return rollouts

    outputs_by_pass: dict[tuple[Any, ...], Mapping[str, Tensor]] = {}
    computed = {}
    for signal in missing:
        model = models[str(signal.role(models))]
        forward_pass = (id(model), _conditions(signal, rollouts))
        if forward_pass not in outputs_by_pass:
            outputs_by_pass[forward_pass] = _read(signal, model, rollouts)
        outputs = outputs_by_pass[forward_pass]
        require(signal.quantity in outputs, f"{signal.model} gives {list(outputs)}, not {signal.quantity!r}.")
        computed[signal.name] = outputs[signal.quantity]

    return with_computed(rollouts, computed, missing, models)


def with_computed(
    rollouts: Rollouts, computed: Mapping[str, Tensor], signals: Iterable[Signal], models: Collection[str]
) -> Rollouts:
    """Return the rollouts with the values that were `computed` for `signals`, and a record of how."""
    sources = dict(rollouts.origin.sources)
    unsaved = set(rollouts.origin.unsaved)
    for signal in signals:
        if signal.name in computed:
            sources[signal.name] = SignalSource(signal.role(models), _conditions_digest(signal, rollouts))
            if not signal.saved:
                unsaved.add(signal.name)
    rollouts = rollouts.with_signals(**computed)
    origin = dataclasses.replace(rollouts.origin, sources=sources, unsaved=frozenset(unsaved))
    return dataclasses.replace(rollouts, origin=origin)


def without_mismatched(rollouts: Rollouts, signals: Iterable[Signal]) -> Rollouts:
    """Return the rollouts without any stored signal that has the name of one of `signals`, but was computed under other
    conditions.
    """
    mismatched = []
    for signal in signals:
        if signal.model is None or signal.name not in rollouts.signals:
            continue
        stored_conditions = rollouts.origin.sources.get(signal.name, SignalSource()).conditions
        if stored_conditions is not None and stored_conditions != _conditions_digest(signal, rollouts):
            mismatched.append(signal.name)
    return rollouts.without_signals(*mismatched) if mismatched else rollouts


def standard_equivalent(signal: Signal, rollouts: Rollouts, models: Collection[str]) -> str | None:
    """Return the name of the standard signal that is the same thing, if there is one."""
    for name, standard in STANDARD.items():
        same_output = standard.model and (standard.model, standard.quantity) == (signal.role(models), signal.quantity)
        if same_output and _conditions(standard, rollouts) == _conditions(signal, rollouts):
            return name
    return None


def _conditions_digest(signal: Signal, rollouts: Rollouts) -> str:
    """Return a digest of a signal's conditions. It is the same in every process, so that a file can keep it."""
    temperature, context, reader = _conditions(signal, rollouts)
    reader_settings = vars(reader).values() if dataclasses.is_dataclass(reader) else ()
    parts = [code_digest(part) if callable(part) else part for part in (context, reader, *reader_settings)]
    return digest_of([signal.quantity, float(temperature), *parts])


def _conditions(signal: Signal, rollouts: Rollouts) -> tuple[Any, ...]:
    """Return what decides a forward pass, beside the model."""
    return signal.temperature or rollouts.temperature, signal.context, signal.reader


@torch.no_grad()
def _read(signal: Signal, model: Any, rollouts: Rollouts) -> Mapping[str, Tensor]:
    require(signal.reader or hasattr(model, "read"), f"Wrap {signal.model}= in credit.Policy.load(...).")
    with wrap_errors(f"Computing the signal {signal.name!r} failed"):
        shown = signal.context(rollouts) if signal.context else rollouts
        temperature = signal.temperature or rollouts.temperature
        if signal.reader:
            return signal.reader(model, shown, temperature)
        return model.read(shown, temperature)
