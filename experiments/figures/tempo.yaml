# For paper_figures/tempo_training.py.
base:
  steps: 60
  eval_every: 10
  eval_prompts: 128
  save_every: 0
  rollouts_every: 0
grid:
  condition:
    chain: {task: chain}
    lookup: {task: lookup}
  method:
    TEMPO: {estimator: tempo}
    GRPO: {estimator: grpo}
    PPO: {estimator: gae(lam=0.95)}
seeds: 5
