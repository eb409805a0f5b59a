# Do the estimators that need no model learn chain? One learning rate, so this does not rank them.
preset: chain
base:
  eval_every: 0
  rollouts_every: 0
grid:
  fillers: [1, 3]
  estimator: [grpo, gae, tempo, ktae, entropy_forks]
seeds: 3
