"""`credit explain`: from a file of rollouts to a drawing or a table of their credit."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from credit.api import estimate
from credit.core.chain import Chain
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.core.signals import alias_signals
from credit.interop.export import TABLES, require_writable
from credit.roles import Host, check_chain
from credit.views.comparison import compare
from credit.views.tokens import steps_of, token_window

_EXPLAIN = Host(
    remedies={
        "policy": "Name it with --model.",
        "reward": "Name it with --scorer.",
        "reference": "Name it with --reference.",
        "dpo": "Name it with --dpo.",
        "teacher": "Name it with --teacher.",
        "critic": "Only a training run has one.",
        "prm": "Only a training run has one.",
    },
    default_remedy="Name it with --role {role}=NAME.",
)
logger = logging.getLogger("credit")


def explain(
    file: str,
    estimators: Sequence[str],
    out: str | None,
    shown: Sequence[str],
    tokenizer: str | None,
    layout: Mapping[str, Any],
    models: Mapping[str, Any],
    step: int | None = None,
    window: Sequence[int] | None = None,
    centred: bool = False,
) -> str:
    """Return what to print. `layout` holds the options of `Rollouts.load`."""
    path = None if out is None else Path(out).expanduser()
    as_table = path is not None and path.suffix.lower() in TABLES
    if path is not None:
        require_writable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
    require(len(estimators) == 1 or not as_table, f"{out} holds one estimator's credit. Give one, or write .html.")
    require(not shown or (len(estimators) == 1 and not as_table), "--show draws what one estimator read. Drop it.")
    require(not as_table or not (window or centred), f"{out} holds every value as it is. Drop --window and --centred.")
    if window is not None:
        token_window(*window)
    chains = list(map(Chain, estimators))
    is_input = path is not None and path.resolve() == _rollouts_in(Path(file).expanduser(), step).resolve()
    require(not is_input, "--out is the input itself. Name another file.")
    rollouts = read_source(file, tokenizer or models["policy"], layout, step).with_origin(model_name=models["policy"])
    given = {role: model for role, model in models.items() if model is not None}
    for chain in chains:
        signals = alias_signals(rollouts, chain.needs, given).signals
        check_chain(_EXPLAIN, chain, given=given, signals=signals, columns=rollouts.columns)

    result: Any
    if len(chains) > 1:
        result = compare(rollouts, estimators, **given)
    else:
        credit = estimate(rollouts, chains[0], **given)
        result = credit if as_table else credit.show(*shown)
    if window is not None:
        result = result.window(*window)
    if centred:
        result = result.centred()
    if path is None:
        return str(result)
    result.save(path)
    return f"Wrote {path}."


def read_source(file: str, tokenizer: str | None, layout: Mapping[str, Any], step: int | None) -> Rollouts:
    """Return the rollouts of a file, a dump or a run, at `step` if one is given."""
    source = _rollouts_in(Path(file).expanduser(), step)
    is_of_a_run = source != Path(file).expanduser()
    rollouts = Rollouts.load(source, tokenizer, **layout)
    if is_of_a_run:
        logger.info("%s of %s.", source.stem, file)
    elif step is not None:
        rollouts = _at_step(rollouts, step, source)
    logger.info("%r; %d unscored", rollouts, rollouts.rewards.isnan().sum())
    source_name = f"{Path(file).resolve().name}, {source.stem}" if is_of_a_run else source.name
    return rollouts.with_origin(source_name=source_name)


def _at_step(rollouts: Rollouts, step: int, path: Path) -> Rollouts:
    """Return a dump's responses at one step."""
    steps = steps_of(rollouts)
    require(any(steps), f"--step chooses among the steps of a run or a dump, and {path} has none. Drop it.")
    nearest = min(steps, key=lambda number: abs(number - step))
    require(step in steps, f"{path} has no step {step}. The nearest is {nearest}, and the last {max(steps)}.")
    return rollouts[[row for row, number in enumerate(steps) if number == step]]


def _rollouts_in(path: Path, step: int | None) -> Path:
    """Return the file of rollouts at `path`: of a run, that of a step, by default the last.

    Without a step, TRL's own dump of completions comes first.
    """
    from credit.runs.host_folder import HostFolder
    from credit.runs.run_folder import require_saved

    run = HostFolder(path)  # our own runs keep their rollouts in the same place
    steps = run.saved_steps()
    if not steps or (step is None and any(path.glob("completions/*"))):
        return path
    step = steps[-1] if step is None else step
    require_saved(step, steps, path)
    return run.rollouts_file(step)
