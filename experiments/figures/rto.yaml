# For paper_figures/rto_placement.py, which trains the DPO model first.
preset: chain
base:
  reward: chain_model
  dpo: runs/dpo
  steps: 60
  eval_every: 10
  eval_prompts: 128
  save_every: 0
  rollouts_every: 0
grid:
  method:
    token: {estimator: "dpo_reward(beta=0.05, clip=0.05) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)"}
    sentence: {estimator: "dpo_reward(beta=0.05, clip=0.05, placement=3) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)"}
    last token: {estimator: "dpo_reward(beta=0.05, clip=0.05, placement=last) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)"}
    PPO: {estimator: "dpo_reward(beta=0) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)"}
seeds: 5
