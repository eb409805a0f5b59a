# For paper_figures/thr_training.py.
preset: chain
base:
  steps: 40
  eval_samples: 16
  eval_every: 10
  eval_prompts: 128
  save_every: 0
  rollouts_every: 0
grid:
  method:
    GRPO: {estimator: grpo}
    p = 0: {estimator: thr}
    p = 0.1: {estimator: thr(p=0.1)}
    p = -0.1: {estimator: thr(p=-0.1)}
seeds: 5
