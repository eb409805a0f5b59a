"""The stage `bisection`, with its continuations trained on too."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import credit
from credit.batches.parts import Batches, RunParts
from credit.batches.source import Batch
from credit.core.concatenate import concatenate
from credit.core.errors import require
from credit.estimators.original.bisection import bisected_credit, shares_of
from credit.planning.plan import make_plan
from credit.runtime.rewards import load_reward
from credit.sampling.sampler import Request

_SEED_SALT = 20


@dataclass(frozen=True)
class Forks(Batches, name="forks"):
    """Bisects the step's responses, and trains on the continuations too. It goes with the estimator `fork_credit`.

    A continuation's new tokens share, in proportion to 1 - p, its reward minus the value at its fork.
    """

    serves_episodes = False
    serves_curricula = False

    rounds: int = 2
    samples: int = 2
    _loaded: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def start(self, run: RunParts) -> None:
        settings = {key: getattr(run.config, key) for key in ("task", "reward", "reward_weights", "progress")}
        self._loaded["reward"] = load_reward(make_plan(None, settings), run.policy.device)

    def batch(self, run: RunParts, step: int, fresh: Batch) -> Batch:
        roots = fresh.rollouts.to("cpu")
        logprobs = roots.signals["sampler_logprobs"]
        rescore = self._loaded["reward"].rescorer(fresh.rollouts)
        generator = run.generator(step, _SEED_SALT)
        responses = roots.unpad(roots.response_ids)
        continuations = []

        def continue_at(forks: Tensor) -> Tensor:
            places = forks.nonzero().repeat_interleave(self.samples, 0).tolist()
            requests = [
                Request(
                    prompt_ids=roots.prompt_of(row),
                    written=responses[row][:position],
                    max_new_tokens=run.config.max_new_tokens - position,
                    seed=int(generator.integers(2**62)),
                )
                for row, position in places
            ]
            endings = run.policy.current_sampler().complete(
                requests, temperature=run.config.temperature, stop=run.config.stop
            )
            texts = [[*request.written, *ending.tokens] for request, ending in zip(requests, endings, strict=True)]
            rows = [row for row, _ in places]
            earned = [rescore(row, [text])[0] for row, text in zip(rows, texts, strict=True)]
            rewards = torch.tensor(earned, dtype=torch.float64).view(-1, self.samples)
            with_roots = torch.column_stack([rewards, roots.rewards[forks.any(-1)]])
            gains = (rewards - with_roots.nanmean(-1, keepdim=True)).flatten()

            text_logprobs = []
            advantages = []
            for (row, position), ending, gain in zip(places, endings, gains, strict=True):
                text_logprobs.append(logprobs[row, :position].tolist() + ending.logprobs)
                shares = shares_of(-torch.tensor(ending.logprobs, dtype=torch.float64).expm1())
                advantages.append([0.0] * position + (gain.nan_to_num(0) * shares).tolist())
            added = credit.Rollouts.from_lists(
                texts,
                earned,
                groups=rows,
                prompts=[request.prompt_ids for request in requests],
                truncated=[not ending.stopped for ending in endings],
                sampler_logprobs=text_logprobs,
                bisected=advantages,
            )
            continuations.append(replace(added, groups=roots.groups[rows]))
            return rewards

        advantages = bisected_credit(roots, logprobs, self.rounds, continue_at).float()
        roots = replace(roots, signals={"sampler_logprobs": logprobs, "bisected": advantages})
        rollouts = concatenate([roots, *continuations]).to(fresh.rollouts.device)
        # Continuations are no fair sample of the policy's reward.
        metrics = {"reward": float(roots.rewards.mean()), "continuations": len(rollouts) - len(roots)}
        return Batch(rollouts, fresh.metrics | metrics)


@credit.stage("baseline")
def fork_credit(rollouts: credit.Rollouts, so_far: credit.Credit) -> Tensor:
    """The advantages that `batches=forks` found."""
    require("bisected" in rollouts.signals, "fork_credit reads what batches=forks adds. Set that too.")
    return rollouts.signals["bisected"]
