# The 80/20 rule (arXiv 2506.01939). The paper trains with DAPO, whose dynamic sampling this lacks.
# NOT RUN: it passes --dry-run.
# From the paper or its code: the model's size, groups of 16, the clip, no KL, and the shares kept.
# Every other value is our guess.
preset: gsm8k
base:
  model: Qwen/Qwen3-8B-Base
  data: math-train.jsonl  # yours to supply, with the columns question and answer
  eval_data: math-test.jsonl
  steps: 400
  prompts_per_step: 128
  minibatches: 4
  max_new_tokens: 8192
  lr: 1.0e-6
  eval_every: 20
  eval_prompts: 500
  gradient_checkpointing: true
  group_size: 16
  eps_high: 0.28
grid:
  method:
    all: {estimator: "grpo"}
    top 50%: {estimator: "entropy_forks(top_ratio=0.5)"}
    top 20%: {estimator: "entropy_forks(top_ratio=0.2)"}
    top 10%: {estimator: "entropy_forks(top_ratio=0.1)"}
    bottom 80%: {estimator: "entropy_forks(invert=true)"}
seeds: 3
