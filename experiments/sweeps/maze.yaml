# GRPO, GiGPO and POAD on the maze, stopped at 15 steps, before the best of them have solved it. Report with
# --tune-seeds 2: two seeds choose each one's learning rate, and the other three are compared.
preset: maze
base:
  steps: 15
  eval_every: 0
  eval_samples: 16
  rollouts_every: 0
  save_every: 0
grid:
  estimator: [grpo, gigpo, poad]
  lr: [0.0005, 0.001, 0.002, 0.004, 0.008]
seeds: 5
