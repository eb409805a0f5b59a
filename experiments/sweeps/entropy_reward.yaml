# Why does em_rl_token raise the entropy on chain? A smaller step, and the term that its gradient leaves out.
preset: chain
base:
  recipe: em_rl_token
  steps: 60
  eval_every: 0
  eval_prompts: 256
  rollouts_every: 0
  save_every: 0
grid:
  method:
    as it is: {}
    a tenth of the rate: {lr: 3.0e-5}
    with the direct term: {entropy_coef: -1}
seeds: 3
