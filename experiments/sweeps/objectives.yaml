# The objectives on chain, with eight updates per batch. max_new_tokens leaves room above a right answer's 13 tokens,
# which DAPO would otherwise penalise as overlong.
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
  method:
    clip: {objective: clip}
    dapo: {recipe: dapo}
    gspo: {recipe: gspo}
    cispo: {recipe: cispo}
    sapo: {recipe: sapo}
    archer: {recipe: archer}
    aspo: {recipe: aspo}
    ce_gppo: {recipe: ce_gppo}
    dcpo: {recipe: dcpo}
    tis: {recipe: tis}
    icepop: {recipe: icepop}
    lp_reg: {recipe: lp_reg}
    clip_cov: {recipe: clip_cov}
    kl_cov: {recipe: kl_cov}
    prioritized_kl: {recipe: prioritized_kl}
    prioritized_kl at temperature 1: {recipe: prioritized_kl, certainty_temperature: 1}
seeds: 6
