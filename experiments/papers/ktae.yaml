# KTAE (arXiv 2505.16826), whole and with each part removed.
# NOT RUN: it passes --dry-run.
# From the paper or its code: the model's size, groups of 16, and exempting Qwen's stop token.
# Every other value is our guess.
preset: gsm8k
base:
  model: Qwen/Qwen2.5-Math-1.5B
  data: math-train.jsonl  # yours to supply, with the columns question and answer
  eval_data: math-test.jsonl
  steps: 80
  prompts_per_step: 128
  minibatches: 4
  max_new_tokens: 2048
  lr: 1.0e-6
  eval_every: 20
  eval_prompts: 500
  gradient_checkpointing: true
  group_size: 16
grid:
  method:
    GRPO: {estimator: "grpo"}
    KTAE: {estimator: "ktae(zero_token_ids=151643)"}
    no Fisher test: {estimator: "ktae(zero_token_ids=151643, alpha=0)"}
    no information gain: {estimator: "ktae(zero_token_ids=151643, beta_ig=0)"}
    no frequency: {estimator: "ktae(zero_token_ids=151643, gamma_tf=0)"}
seeds: 3
