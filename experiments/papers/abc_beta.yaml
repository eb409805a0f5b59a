# Attention Based Credit (arXiv 2402.00782) on IMDb, by beta. Their reward is a difference of logits; ours is a probability.
# NOT RUN: it passes --dry-run.
# From the paper or its code: the models, batches of 16, 4 epochs, the learning rate, 16 new tokens and 10 runs.
# Every other value is our guess.
base:
  model: lvwerra/gpt2-imdb
  reward: XanderJC/gpt2-rm-imdb
  data: imdb-openings.jsonl  # yours to supply: the first 2 to 8 tokens of each review, as prompt
  held_out: 256
  steps: 100
  prompts_per_step: 16
  group_size: 1
  epochs: 4
  lr: 1.41e-5
  max_new_tokens: 16
grid:
  method:
    "0": {estimator: "abc(beta=0) | kl_penalty(kl_coef=0.02) | gae(lam=0.95)"}
    "0.2": {estimator: "abc(beta=0.2) | kl_penalty(kl_coef=0.02) | gae(lam=0.95)"}
    "0.4": {estimator: "abc(beta=0.4) | kl_penalty(kl_coef=0.02) | gae(lam=0.95)"}
    "0.6": {estimator: "abc(beta=0.6) | kl_penalty(kl_coef=0.02) | gae(lam=0.95)"}
    "0.8": {estimator: "abc(beta=0.8) | kl_penalty(kl_coef=0.02) | gae(lam=0.95)"}
    "1": {estimator: "abc(beta=1) | kl_penalty(kl_coef=0.02) | gae(lam=0.95)"}
seeds: 10
