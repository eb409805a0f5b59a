# SHAP and LIME shaping (arXiv 2504.16272), a signal at a time. `credit search` chooses their mixture.
# NOT RUN: it passes --dry-run.
# From the paper or its code: nothing that we could verify; the model and the data are from memory.
# Every other value is our guess.
base:
  model: meta-llama/Llama-3.2-1B-Instruct
  reward: reward-model  # yours to supply: a sequence classifier trained on the same preferences
  data: hh-rlhf-prompts.jsonl  # yours to supply, with chat messages as prompt
  held_out: 256
  steps: 200
  prompts_per_step: 128
  group_size: 1
  minibatches: 4
  lr: 1.0e-6
  max_new_tokens: 256
  gradient_checkpointing: true
grid:
  method:
    sparse: {estimator: "kl_penalty | gae(lam=0.95)"}
    attention: {estimator: "mix(attention=0.8) | kl_penalty | gae(lam=0.95)"}
    SHAP: {estimator: "mix(shap=0.8, budget=1024) | kl_penalty | gae(lam=0.95)"}
    LIME: {estimator: "mix(lime=0.8, budget=1024) | kl_penalty | gae(lam=0.95)"}
seeds: 3
