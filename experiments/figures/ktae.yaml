# For paper_figures/ktae_training.py.
preset: chain
base:
  steps: 60
  eval_every: 10
  eval_prompts: 128
  save_every: 0
  rollouts_every: 0
grid:
  method:
    GRPO: {estimator: grpo}
    KTAE: {estimator: ktae}
    no Fisher test: {estimator: ktae(alpha=0)}
    no information gain: {estimator: ktae(beta_ig=0)}
    no frequency: {estimator: ktae(gamma_tf=0)}
seeds: 5
