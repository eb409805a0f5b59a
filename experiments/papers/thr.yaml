# Token Hidden Reward (arXiv 2510.03669) and NTHR (arXiv 2505.18830). Read greedy_accuracy and pass@k.
# NOT RUN: it passes --dry-run.
# From the paper or its code: the model, groups of 8, the values of p, and pass@256.
# Every other value is our guess.
preset: gsm8k
base:
  model: Qwen/Qwen2.5-Math-1.5B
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
  eval_samples: 256
grid:
  method:
    GRPO: {estimator: "grpo"}
    p = 0: {estimator: "thr"}
    p = 0.1: {estimator: "thr(p=0.1)"}
    p = -0.1: {estimator: "thr(p=-0.1)"}
    NTHR: {estimator: "nthr"}
seeds: 3
