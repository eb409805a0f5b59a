"""What is logged about a batch, and held-out evaluation. docs/training.md explains each number."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from credit.api import estimate
from credit.core.chain import Chain
from credit.core.credit import Credit
from credit.core.ops import row_means, tied
from credit.core.rollouts import Rollouts
from credit.envs.episode import ENDING
from credit.training.setup import Setup


def batch_metrics(credit: Credit, chain: Chain) -> dict[str, float]:
    """A mean over nothing is NaN here, and null in the log."""
    rollouts = credit.rollouts
    mask, signals, scored = rollouts.action_mask, rollouts.signals, ~rollouts.rewards.isnan()
    rewards = rollouts.rewards[scored]
    judged = ~credit.outcomes.isnan()  # an estimator may make outcomes of its own
    mixed_groups = rollouts.groups[judged][~tied(credit.outcomes[judged], rollouts.groups[judged])].unique()
    like_grpo = torch.isclose(credit.advantages, estimate(rollouts, "grpo").advantages, rtol=1e-3, atol=1e-5)
    metrics = {
        "reward": float(rewards.mean()),
        "tied_groups": 1 - len(mixed_groups) / len(rollouts.groups.unique()),
        "differs_from_grpo": _mean(~like_grpo, mask),
        "credited_tokens": _mean(credit.advantages != 0, mask),
        "unscored": int((~scored).sum()),
        "tokens": int(mask.sum()),
        "length": float(mask.sum(-1).float().mean()),
        "truncated": float(rollouts.truncated.float().mean()),
    }
    for name in {name for stage in chain.stages for name in stage.logged} & credit.details.keys():
        metrics[name] = float(row_means(credit.details[name], mask).sum())
    if ENDING in rollouts.columns:
        metrics["turns"] = float(F.pad((signals["turn"] + 1) * mask, (0, 1)).amax(-1).float().mean())
        metrics["failed_episodes"] = rollouts.columns[ENDING].count("failed")
    if "entropy" in signals:
        metrics["entropy"] = _mean(signals["entropy"], mask)
    if "ref_logprobs" in signals:
        metrics["kl"] = _mean(signals.get("logprobs", signals["sampler_logprobs"]) - signals["ref_logprobs"], mask)
    return metrics


def evaluate(setup: Setup, *, brief: bool = False) -> dict[str, float]:
    """One greedy and `eval_samples` sampled responses to each held-out prompt, with the same noise every time.

    If `brief`, only the sampled responses' reward.
    """
    config = setup.config
    greedy = None if brief else setup.sample(setup.held_out, 1, None, greedy=True)
    sampled = setup.sample(setup.held_out, config.eval_samples, config.seed)
    if greedy is None:
        return {"reward": float(sampled.rewards.nanmean())}
    results = {
        "reward": float(sampled.rewards.nanmean()),
        "greedy_reward": float(greedy.rewards.nanmean()),
        "greedy_accuracy": pass_at_k(greedy, 1, config.pass_threshold),
        "unscored": int(greedy.rewards.isnan().sum() + sampled.rewards.isnan().sum()),
    }
    sizes = sorted({config.eval_samples, *(2**power for power in range(config.eval_samples.bit_length()))})
    return results | {f"pass@{k}": pass_at_k(sampled, k, config.pass_threshold) for k in sizes}


def pass_at_k(rollouts: Rollouts, k: int, threshold: float) -> float:
    """The chance that one of k responses scores above `threshold`: 1 - C(n - c, k) / C(n, k) (arXiv 2107.03374).

    Of a prompt's n scored responses, c pass. Prompts with fewer than k are left out.
    """
    groups = rollouts.groups.unique(return_inverse=True)[1]
    scored, passed = (
        torch.zeros_like(groups).index_add_(0, groups, flags.long()).tolist()
        for flags in (~rollouts.rewards.isnan(), rollouts.rewards > threshold)
    )
    chances = [1 - math.comb(n - c, k) / math.comb(n, k) for n, c in zip(scored, passed, strict=True) if n >= k]
    return sum(chances) / len(chances) if chances else math.nan


def _mean(values: Tensor, mask: Tensor) -> float:
    return float(values[mask].float().mean())
