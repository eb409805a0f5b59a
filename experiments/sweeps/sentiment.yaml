# Sparse rewards against redistributed ones under PPO, on distilgpt2. Not run.
preset: sentiment
base:
  steps: 16
grid:
  estimator: [gae, uniform | gae, abc | gae, abc | gae | shuffle]
  lr: [2.5e-5, 5.0e-5, 1.0e-4]
seeds: 6
