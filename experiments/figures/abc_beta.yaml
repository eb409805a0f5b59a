# For paper_figures/abc_beta.py. Each method is named by its beta.
preset: chain
base:
  reward: chain_model
  steps: 60
  eval_every: 0
  eval_prompts: 0
  save_every: 0
  rollouts_every: 0
grid:
  method:
    "0": {estimator: kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
    "0.2": {estimator: abc(beta=0.2) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
    "0.5": {estimator: abc(beta=0.5) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
    "0.8": {estimator: abc(beta=0.8) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
    "1": {estimator: abc(beta=1) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
seeds: 5
