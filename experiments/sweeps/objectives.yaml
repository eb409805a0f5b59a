# The objectives on chain, with eight updates a batch. max_new_tokens leaves room above a right answer's 13 tokens,
# which DAPO would otherwise charge for.
preset: chain
base:
  steps: 20
  epochs: 2
  minibatches: 4
  max_new_tokens: 17
  eval_every: 0
  eval_prompts: 256
  rollouts_every: 0
  save_every: 0
grid:
  recipe: [none, dapo, gspo, cispo, sapo, archer, aspo, ce_gppo, dcpo, tis, icepop, lp_reg, clip_cov, kl_cov, prioritized_kl]
seeds: 6
