"""The training loop: sample, estimate, update. GRPO, PPO and every other method differ only in the chain."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from credit.core.columns import ANNOTATIONS
from credit.core.errors import require
from credit.core.rollouts import Rollouts
from credit.distributed import init_distributed
from credit.training.batch_source import Batches
from credit.training.config import Plan, given_settings, make_plan
from credit.training.learner import Learner
from credit.training.metrics import batch_metrics, evaluate
from credit.training.run import Run, steps_to_reach
from credit.training.run_folder import EVALUATIONS, METRICS, NullRunFolder, RunFolder, locate_run
from credit.training.setup import Setup, seed_everything, set_up
from credit.training.trackers import Trackers

logger = logging.getLogger("credit")


def train(
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Train a model, in place if it is given as an object. Under a launcher, every process makes the same call.

    Args:
        source: a preset's name or a YAML file.
        out: the run folder, which must be new or empty; by default a new one under `runs/`.
        resume: go on from the checkpoint in `out`, if it holds a run. Its settings need not be given again.
        settings: any key of docs/training.md, such as `model`, `task`, `estimator` or `steps`.
    """
    team = init_distributed()
    plan = make_plan(
        None, team.from_leader(lambda: given_settings(locate_run(source, out, resume, settings), {})) | settings
    )
    with ExitStack() as stack:
        claim = RunFolder.claim(out, plan.task.name, plan.settings(), resume=resume)
        trackers = Trackers(plan.config.log_with if team.leads else ())
        path = team.from_leader(lambda: stack.enter_context(claim).path)
        folder = RunFolder(path) if team.leads else NullRunFolder(path)
        with set_up(plan, team) as setup, torch.enable_grad(), closing(trackers):
            _Trainer(plan, setup, folder, trackers).run()
        folder.save_model(setup.policy)  # by now LoRA's adapters are merged
        team.from_leader(lambda: Run(path, setup.policy).write_report())
        run = team.from_leader(lambda: Run(path)).holding(setup.policy)
    if team.leads and run.metrics and not any(row["grad_norm"] for row in run.metrics):
        logger.warning("No step had a gradient, so nothing was learnt. See tied_groups and unscored in the metrics.")
    return run


class _Trainer:
    def __init__(self, plan: Plan, setup: Setup, folder: RunFolder, trackers: Trackers) -> None:
        self.plan, self.config, self.setup, self.folder = plan, plan.config, setup, folder
        self.trackers, self.team = trackers, setup.team
        starts = self.team.everyone(lambda: (setup.fingerprint, repr(setup.policy.weight_sample().tolist())))
        require(
            len(set(starts)) == 1,
            "The processes have different prompts or starting weights. Seed whatever makes them.",
        )
        self.learner = Learner(setup.policy.network, setup.critic, plan.objective, plan.config, self.team)
        self.batches = Batches(setup, [*setup.needs, *self.learner.needs])
        self.done, state = self.team.from_leader(lambda: folder.load_checkpoint(setup.fingerprint))
        require(self.done <= self.config.steps, f"{folder.path} is at step {self.done} already. Raise steps to go on.")
        if state:
            self._load(state)
        self.saved = self.done
        metrics, held_out = self.team.from_leader(lambda: (folder.read_log(METRICS), folder.read_log(EVALUATIONS)))
        self.last_reward = metrics[self.done - 1]["reward"] if 0 < self.done <= len(metrics) else None
        self.held_out = [row for row in held_out if row["step"] <= self.done]

    def run(self) -> None:
        config, network = self.config, self.setup.policy.network
        about: dict[str, Any] = {
            "chain": str(self.plan.chain),
            "device": str(network.model.device),
            "precision": network.precision,
        }
        about |= network.paths() | ({"processes": self.team.size} if self.team.size > 1 else {})
        logger.info("; ".join(f"{key}: {value}" for key, value in about.items()))
        if self.plan.objective.same_on_policy and config.epochs * config.minibatches == 1 and self.team.leads:
            logger.warning(
                "With one update a batch the ratio is 1, so %s weighs tokens as clip does. Raise minibatches.",
                self.plan.objective.name,
            )
        self.folder.begin(self.plan.settings(), about, self.done)
        self.trackers.start(self.folder.path, self.plan.settings(), self.done)
        self._evaluate()
        quiet = not (config.progress and self.team.leads)
        with tqdm(initial=self.done, total=config.steps, unit="step", disable=quiet) as bar:
            while self.done < config.steps and not self._arrived():
                metrics = self._step(self.done + 1)
                self.done, self.last_reward = self.done + 1, metrics["reward"]
                self.folder.log(METRICS, {"step": self.done, **metrics})
                self.trackers.log(self.done, metrics)
                bar.set_postfix(reward=metrics["reward"], tied=metrics["tied_groups"], refresh=False)
                bar.update()
                if self._due(config.save_every):
                    self._save()
                self._evaluate()
        if self.saved < self.done:
            self._save()
        self.folder.save_adapter(self.setup.policy)

    def _step(self, step: int) -> dict[str, float]:
        config, setup, started = self.config, self.setup, time.perf_counter()
        seed_everything(config.seed, step)
        setup.reward.trainer_state.global_step = step - 1
        scored_before, sampled_before = setup.reward.calls, setup.policy.sampled.copy()

        with self._saving_on_failure():
            rollouts, logged = self.batches.draw(step)
            self._check_annotations(rollouts, step)
            credit = self.team.estimate(rollouts, self.plan.chain, setup.models)
            if config.rollouts_every and (step in (1, config.steps) or step % config.rollouts_every == 0):
                self.folder.save_rollouts(step, credit)

        with self.team.in_step():
            metrics = batch_metrics(credit, self.plan.chain) | logged | self.learner.update(credit)
            self.plan.chain.update(credit)
        spent = self.team.total({**setup.policy.sampled - sampled_before, "calls": setup.reward.calls - scored_before})
        metrics["extra_samples"] = spent["responses"] - len(rollouts)
        metrics["extra_tokens"] = spent["tokens"] - int(rollouts.action_mask.sum())
        metrics["reward_calls"] = spent["calls"]
        if rollouts.device.type == "cuda":
            torch.cuda.synchronize(rollouts.device)
        return metrics | {"seconds": time.perf_counter() - started}

    def _check_annotations(self, rollouts: Rollouts, step: int) -> None:
        read = any(ANNOTATIONS in stage.needs_columns for stage in self.plan.chain.stages)
        if step == 1 and ANNOTATIONS in rollouts.columns and not read and self.team.leads:
            logger.warning("The reward scores parts of responses, but %s reads none: see spans.", self.plan.chain)

    def _evaluate(self) -> None:
        """At the start, at the end, every `eval_every` and near the target; unless a resumed run has done so."""
        due = self.done == 0 or self._due(self.config.eval_every)
        if not (self.setup.held_out and (due or self._nearing_target())):
            return
        if all(row["step"] != self.done for row in self.held_out):
            seed_everything(self.config.seed, self.done)
            self.setup.reward.trainer_state.global_step = self.done
            with self._saving_on_failure():
                results = evaluate(self.setup, brief=not due)
            self.held_out.append({"step": self.done, **results})
            self.folder.log(EVALUATIONS, self.held_out[-1])
            self.trackers.log(self.done, {f"eval/{name}": value for name, value in results.items()})
            logger.info("Held out, step %d: %s", self.done, ", ".join(f"{k} {v:.3g}" for k, v in results.items()))

    def _nearing_target(self) -> bool:
        """At a milestone, if the last batch's reward had come half of the way from the start."""
        if self.config.target is None or not _is_milestone(self.done):
            return False
        start, latest = self.held_out[0]["reward"], self.last_reward
        return None in (start, latest) or not latest < (start + self.config.target) / 2

    def _arrived(self) -> bool:
        return steps_to_reach(self.config.target, self.held_out) is not None

    def _due(self, every: int) -> bool:
        return self.done == self.config.steps or (every > 0 and self.done % every == 0)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around work that changes no weight: if it fails or is interrupted, the finished steps are kept."""
        try:
            yield
        except BaseException:
            if self.saved < self.done:
                self._save()
                logger.warning("Saved step %d. Go on from it with --resume --out %s", self.done, self.folder.path)
            raise

    def _save(self) -> None:
        state = self.learner.optimizer.state_dict() | self.plan.chain.state_dict() if self.team.leads else {}
        self.folder.save_checkpoint(self.done, state, self.setup.fingerprint)
        self.saved = self.done

    def _load(self, state: Mapping[str, Tensor]) -> None:
        self.learner.optimizer.load_state_dict(state)
        self.plan.chain.load_state_dict(state, self.setup.policy.device)
        logger.info("Resuming after step %d", self.done)
        if self.team.leads and (before := self.folder.processes()) != self.team.size:
            logger.warning(
                "This run had %s processes and now has %d. Its batches and updates stay the same in size and meaning, "
                "but it cannot repeat an unbroken run bit for bit: sums round differently, and a reward that draws "
                "random numbers gets others.",
                *(before, self.team.size),
            )


def _is_milestone(step: int) -> bool:
    """Every early step, and later ones 15% apart: the same relative precision however long the run takes."""
    return step < 2 or int(math.log(step, 1.15)) > int(math.log(step - 1, 1.15))
