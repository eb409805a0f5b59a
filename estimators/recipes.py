"""Papers as chains of shared stages, with the papers' defaults."""

from credit.core.recipes import Recipe

RECIPES = {
    "bnpo": Recipe(
        "BNPO, with the loss summed over each response.",
        "2506.02864",
        "matches the authors' code",
        "bnpo",
        {"aggregation": "sequence_sum"},
    ),
    "copo": Recipe(
        "COPO, with its two terms clipped apart.",
        "2508.04138",
        "matches the authors' code, as retyped",
        "copo",
        {"objective": "split_clip"},
    ),
    "decs": Recipe(
        "DECS with the reward in place of its judge, and without its sampler.",
        "2509.25827",
        "matches the authors' code; the search and its chunk are our own",
        "decs(chunk=32)",
    ),
    "dler": Recipe(
        "Batch-wide whitening and a wide clip. max_new_tokens is its length penalty; tied groups are not redrawn.",
        "2510.15110",
        "matches the authors' code, but gives tied groups 0",
        "reinforce_pp(group_baseline=True)",
        {"eps_high": 0.28, "dual_clip": 10, "kl_coef": 0.0005},
    ),
    "em_rl_sequence": Recipe(
        "Entropy minimisation by a response's log-probability.",
        "2505.15134",
        "follows the paper; the baseline is from a summary",
        "confidence | rloo",
        {"group_size": 4, "kl_coef": 0.001},
    ),
    "em_rl_token": Recipe(
        "Entropy minimisation by its tokens' entropies.",
        "2505.15134",
        "follows the paper; the baseline is from a summary",
        "confidence(measure=entropy) | rloo",
        {"group_size": 4, "kl_coef": 0.001},
    ),
    "endogenous": Recipe(
        "PPO on the reference model's own logits.",
        "2506.23235",
        "our reading of a summary",
        "endogenous | kl_penalty(kl_coef=0.01) | gae",
    ),
    "gtpo_conflict": Recipe(
        "GTPO's conflict tokens, averaged over each response.",
        "2508.03772",
        "matches the authors' code",
        "gtpo_conflict",
        {"aggregation": "sequence_mean"},
    ),
    "hapo": Recipe(
        "HAPO's baseline, clip range and reweighting, without its sampler.",
        "2509.16591",
        "matches the authors' code, with its sign restored",
        "token_grpo",
        {"objective": "hapo", "dual_clip": 10},
    ),
    "hicra": Recipe(
        "HICRA on centred rewards.", "2509.03646", "follows the paper, with a part of its phrases", "dr_grpo | hicra"
    ),
    "lopti": Recipe(
        "Advantage Reweighting, and an update on unlikely tokens before the others.",
        "2505.12929",
        "matches the authors' code",
        "advantage_reweighting(alpha=0.3)",
        {"objective": "lopti"},
    ),
    "par": Recipe(
        "PPO on the chance of beating the starting model's responses.",
        "2502.18770",
        "matches the authors' code; the number of references is their limit",
        "par(samples=10) | gae",
    ),
    "pf_ppo": Recipe(
        "PPO on two draws by rank from five responses.",
        "2409.06957",
        "follows the paper; the sizes are as we recall them",
        "gae | policy_filter",
        {"group_size": 5},
    ),
    "rl_zvp": Recipe("RL-ZVP with the paper's clip.", "2509.21880", "follows the paper", "rl_zvp", {"eps_high": 0.28}),
    "spine": Recipe(
        "Majority votes, each response's most uncertain fifth, and an entropy band. Set kl_coef for its KL term.",
        "2511.17938",
        "our reading of a summary",
        "ttrl | entropy_forks(rule=per_response)",
        {"objective": "entropy_band", "group_size": 8},
    ),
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
