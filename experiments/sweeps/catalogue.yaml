# Which of the token weights, masks and outcome shapings learn chain? One learning rate, so this does not rank them.
preset: chain
base:
  steps: 60
  eval_every: 0
  eval_prompts: 256
  rollouts_every: 0
  save_every: 0
grid:
  method:
    grpo: {estimator: grpo}
    bnpo: {recipe: bnpo}
    copo: {recipe: copo}
    decs: {recipe: decs}
    dler: {recipe: dler}
    em_rl_sequence: {recipe: em_rl_sequence}
    em_rl_token: {recipe: em_rl_token}
    endogenous: {recipe: endogenous}
    gtpo_conflict: {recipe: gtpo_conflict}
    hapo: {recipe: hapo}
    hicra: {recipe: hicra}
    lopti: {recipe: lopti}
    par: {recipe: par}
    pf_ppo: {recipe: pf_ppo}
    rl_zvp: {recipe: rl_zvp}
    spine: {recipe: spine}
    advantage_reweighting: {estimator: advantage_reweighting}
    d3s: {estimator: d3s}
    effective_rank: {estimator: effective_rank}
    entropy_gtpo: {estimator: entropy_gtpo}
    grpo_s: {estimator: grpo_s}
    noisy_backward: {estimator: noisy_backward}
    noisy_forward: {estimator: noisy_forward}
    t_spmo: {estimator: t_spmo}
    ttrl: {estimator: ttrl}
    vppo: {estimator: vppo}
seeds: 3
