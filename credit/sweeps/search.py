"""`credit search`: Bayesian optimisation of the weights in `mix`, after arXiv 2504.16272."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from credit.core.chain import Chain
from credit.core.errors import require, unknown
from credit.core.parsing import parse, spell_term
from credit.core.settings import coerce_fields
from credit.distributed import require_single_process
from credit.estimators import Mix
from credit.training.build import load_examples
from credit.training.config import FORMAT_VERSION, given_settings, make_plan
from credit.training.loop import train
from credit.training.run_folder import RunFolder, locate_run

TRIALS, BEST = "trials.jsonl", "best.yaml"
logger = logging.getLogger("credit")


@dataclass(frozen=True)
class SearchConfig:
    """The keys of `credit search` beside those of `credit train`."""

    signals: tuple[str, ...] = ("shap", "lime", "attention")
    trials: int = 25
    random_trials: int = 5

    def __post_init__(self) -> None:
        coerce_fields(self, "Bad setting")
        for signal in set(self.signals) - Mix().weights().keys():
            raise unknown("signal", signal, Mix().weights())
        require(0 < len(self.signals) == len(set(self.signals)), "signals must name at least one, and each once.")
        require(min(self.trials, self.random_trials) >= 1, "trials and random_trials must be at least 1.")


def search(
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Choose the weights of `mix` by the held-out reward of one run for each. The arguments are those of `train`.

    Returns a row for each trial, with its `weights` and `score`. `out/best.yaml` trains with the best.
    """
    require_single_process("credit search")
    given = given_settings(locate_run(source, out, resume, settings), settings)
    own = SearchConfig(**{key: given.pop(key) for key in vars(SearchConfig()) if key in given})
    given = {"estimator": "mix"} | given
    plan = make_plan(None, given)
    require(any(isinstance(stage, Mix) for stage in plan.chain.stages), "Put mix in the estimator, as in 'mix | gae'.")
    require(
        not hasattr(plan.config.model, "device"),
        "Each trial starts from the same weights, so give the model as a name or a folder, not as an object.",
    )
    require(load_examples(plan)[1], "Trials are scored on held-out prompts: set eval_data=FILE or held_out=N.")
    stored = plan.settings() | vars(own) | {"signals": list(own.signals)}

    def with_weights(weights: Mapping[str, float]) -> Chain | str:
        if isinstance(plan.config.estimator, str):  # kept as text, in which a stage's file is named
            terms = [
                (name, own | dict(weights) if name == "mix" else own) for name, own in parse(plan.config.estimator)
            ]
            return " | ".join(spell_term(name, own) for name, own in terms)
        return Chain(*(stage(**weights) if isinstance(stage, Mix) else stage for stage in plan.chain.stages))

    # Another number of steps would make later trials unlike the finished ones.
    free = {"trials", "device", "micro_batch_tokens", "sample_batch", "progress"}
    with RunFolder.claim(out, f"search-{plan.task.name}", stored, resume=resume, free=free) as folder:
        folder.begin(stored, {}, 0)
        history = folder.read_log(TRIALS)
        while len(history) < own.trials:
            point = propose(history, own, plan.config.seed)
            weights = dict(zip(own.signals, on_simplex(point), strict=True))
            path = folder.path / f"trial-{len(history) + 1:03d}"
            run = train(out=path, resume=True, **given | {"estimator": with_weights(weights)})
            score = run.evaluations[-1]["reward"]
            require(score is not None, f"No held-out response in {path} was scored. Mend the reward.")
            history.append({"trial": len(history) + 1, "weights": weights, "score": score, "point": point})
            folder.rewrite_log(TRIALS, history)
            logger.info("Trial %d of %d: %s scored %.4f", len(history), own.trials, weights, score)
        best = plan.settings() | {"estimator": str(with_weights(max(history, key=lambda row: row["score"])["weights"]))}
        folder.write(BEST, yaml.safe_dump({"format_version": FORMAT_VERSION, **best}, sort_keys=False))
        logger.info("Train with the best weights: credit train %s", Path(folder.path, BEST))
    return history


def propose(history: Sequence[Mapping[str, Any]], own: SearchConfig, seed: int) -> list[float]:
    """The next point of the unit cube. It depends on the history and the seed alone, so resuming changes nothing."""
    import optuna

    space = {signal: optuna.distributions.FloatDistribution(0, 1) for signal in own.signals}
    state = int(np.random.SeedSequence([seed, len(history)]).generate_state(1)[0])
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sampler = optuna.samplers.GPSampler(seed=state, n_startup_trials=own.random_trials)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for row in history:
            params = dict(zip(own.signals, row["point"], strict=True))
            study.add_trial(optuna.trial.create_trial(params=params, distributions=dict(space), value=row["score"]))
        params = study.ask(dict(space)).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    return [float(params[signal]) for signal in own.signals]


def on_simplex(point: Sequence[float]) -> list[float]:
    """Breaks a stick so that a uniform point gives uniform weights. What is left of it is the sparse reward's."""
    weights, left = [], 10_000  # in whole parts, so that the weights print exactly and cannot round past 1
    for place, coordinate in enumerate(point):
        weights.append(round(left * (1 - (1 - coordinate) ** (1 / (len(point) - place)))))
        left -= weights[-1]
    return [weight / 10_000 for weight in weights]
