# Do TEMPO and the 80/20 rule gain from where they put the credit? Each is tuned, beside its shuffled control.
preset: chain
base:
  steps: 30
  eval_every: 10
  eval_prompts: 256
  rollouts_every: 0
grid:
  estimator: [grpo, tempo, tempo | shuffle, entropy_forks, entropy_forks | shuffle]
  lr: [3.0e-4, 6.0e-4, 1.2e-3]
seeds: 6
