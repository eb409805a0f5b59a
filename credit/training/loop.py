"""The training loop. GRPO, PPO and every other method differ only in the chain, the objective and the batch source."""

import dataclasses
import time
from functools import partial

import torch
from tqdm.auto import tqdm

from credit.core.costs import Costs
from credit.core.stopping import deferred_stops, interruptible
from credit.training.batch_source import BatchSource
from credit.training.build import Setup
from credit.training.checkpoints import Checkpoints
from credit.training.collector import Collector, Round
from credit.training.evaluation import Evaluator
from credit.training.learner import Learner
from credit.training.metrics import batch_metrics, cost_metrics
from credit.training.recorder import Recorder
from credit.training.saver import Saver
from credit.training.seeding import seed_everything


class Trainer:
    """Under a launcher, every rank runs this same code."""

    def __init__(self, setup: Setup, source: BatchSource, recorder: Recorder) -> None:
        self.setup = setup
        self.config = setup.config
        self.source = source
        self.recorder = recorder
        self.collector = Collector(setup)
        self.learner = Learner(setup.policy.network, setup.critic, setup.plan.objective, setup.config, setup.dist)
        self.evaluator = Evaluator(setup, self.collector, recorder)
        self.checkpoints = Checkpoints(setup, self.learner.optimizer, source, recorder)

    def run(self) -> None:
        """Train from the checkpoint, if there is one, until the last step or the target.

        Ctrl-C and SIGTERM take effect only in `interruptible` blocks, where the last finished step can be saved.
        """
        config = self.config
        step, changes = self.checkpoints.resume()
        saver = Saver(self.checkpoints.write, self.learner.optimizer, self.recorder.path, saved_step=step)
        self.setup.sampler.sync_weights()

        show_progress = config.progress and self.setup.dist.is_main
        with deferred_stops():
            self.recorder.begin(self.setup, step, changes)
            self.evaluator.begin(step)
            with tqdm(initial=step, total=config.steps, unit="step", disable=not show_progress) as bar:
                while step < config.steps and not self.evaluator.reached_target:
                    with saver.on_failure(step):
                        metrics = self.step(step + 1)
                    step += 1
                    if config.is_due(config.save_every, step):
                        saver.save(step)
                    with saver.on_failure(step):
                        bar.set_postfix(reward=metrics["reward"], tied=metrics["tied_groups"], refresh=False)
                        bar.update()
                        self.evaluator.evaluate_if_due(step, training_reward=metrics["reward"])
            saver.save(step)

    def step(self, step: int) -> dict[str, float]:
        """Take one step, counted from 1, and return its metrics."""
        setup = self.setup
        chain = setup.plan.chain
        dist = setup.dist
        measure_costs = setup.policy.cost_meter.measure
        started = time.perf_counter()
        seed_everything(self.config.seed, step)
        setup.reward.trainer_state.global_step = step - 1

        with interruptible():
            # 1. Choose prompts. There is one round, unless the source asks for more, as dynamic sampling does.
            rounds: list[Round] = []
            while prompts := self.source.choose_prompts(step, rounds):
                # 2. Generate a group of responses per prompt. Each rank takes its share of the prompts.
                generated = self.collector.generate(prompts.examples, self.collector.params(seed=prompts.seed))
                # 3. Score them. From here on, every rank holds all the responses.
                rounds.append(self.collector.score(generated))
            batch = self.source.make_batch(step, rounds)

            # 4. Compute the signals that were not recorded while sampling: reference log-probabilities, values, ...
            rollouts, signal_costs = self.collector.compute_signals(batch.rollouts, [*setup.needs, *self.learner.needs])

            # 5. Estimate each token's advantage, from the whole batch at once.
            credit, estimate_costs = measure_costs(partial(dist.estimate_on_main, rollouts, chain, setup.models))
            self.recorder.record_credit(step, credit)

        # 6. Update the policy and the critic; then the stages and the source, if they learn; then the sampler.
        with dist.synced_rng():
            update_metrics = self.learner.update(credit)
            _, stage_update_costs = measure_costs(partial(chain.update, credit))
            self.source.update(credit)
        setup.sampler.sync_weights()

        # 7. Log.
        round_costs = sum((finished.costs for finished in rounds), Costs())
        rank_costs = round_costs + signal_costs + estimate_costs + stage_update_costs
        costs = Costs(**dist.all_reduce_sum(dataclasses.asdict(rank_costs)))
        metrics = batch_metrics(credit, chain) | batch.metrics | update_metrics | cost_metrics(costs, rollouts)
        if rollouts.device.type == "cuda":
            torch.cuda.synchronize(rollouts.device)
        metrics["seconds"] = time.perf_counter() - started
        self.recorder.log_step(step, metrics)
        return metrics
