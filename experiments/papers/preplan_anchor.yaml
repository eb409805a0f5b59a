# Preplan-and-anchor (arXiv 2510.13554): its three schemes, and a shuffled control.
# NOT RUN: it passes --dry-run.
# From the paper or its code: the model, and the stage's defaults but for its thresholds.
# Every other value is our guess.
preset: gsm8k
base:
  model: Qwen/Qwen3-4B-Base
  data: math-train.jsonl  # yours to supply, with the columns question and answer
  eval_data: math-test.jsonl
  steps: 200
  prompts_per_step: 128
  minibatches: 4
  max_new_tokens: 2048
  lr: 1.0e-6
  eval_every: 20
  eval_prompts: 500
  gradient_checkpointing: true
  group_size: 8
grid:
  estimator:
    - grpo
    - preplan_anchor(scheme=local)
    - preplan_anchor(scheme=global)
    - preplan_anchor(scheme=coupled)
    - preplan_anchor | shuffle
seeds: 3
