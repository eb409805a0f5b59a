"""Papers as chains of shared stages, with the papers' defaults."""

from credit.core.recipes import Recipe

RECIPES = {
    "nthr": Recipe(
        "Softens the penalty on those tokens of wrong answers that right ones depend on.",
        "2505.18830",
        "matches another implementation",
        "grpo | thr(variant=nthr)",
    ),
    "prime": Recipe(
        "PRIME on groups of four, with its filter on a prompt's accuracy.",
        "2502.01456",
        "matches the authors' code",
        "prime(min_accuracy=0.2, max_accuracy=0.8)",
        {"group_size": 4},
    ),
    "rto": Recipe(
        "PPO on the outcome, a DPO model's clipped token rewards and a KL penalty.",
        "2404.18922",
        "matches the authors' code",
        "clip_outcome | dpo_reward(beta=0.05, clip=0.05) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)",
    ),
}
