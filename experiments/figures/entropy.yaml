# For paper_figures/entropy_training.py.
preset: chain
base:
  steps: 60
  eval_every: 10
  eval_prompts: 128
  save_every: 0
  rollouts_every: 0
grid:
  condition:
    one filler: {fillers: 1}
    three fillers: {fillers: 3}
  method:
    all: {estimator: grpo}
    top 50%: {estimator: entropy_forks(top_ratio=0.5)}
    top 20%: {estimator: entropy_forks(top_ratio=0.2)}
    top 10%: {estimator: entropy_forks(top_ratio=0.1)}
    bottom 80%: {estimator: entropy_forks(invert=true)}
seeds: 5
