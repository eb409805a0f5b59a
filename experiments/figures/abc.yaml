# For paper_figures/abc_reward.py and abc_kl.py.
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
    ABC: {estimator: abc(beta=0.8) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
    uniform: {estimator: uniform | kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
    sparse: {estimator: kl_penalty(kl_coef=0.01) | gae(lam=0.95)}
seeds: 5
