# TEMPO (arXiv 2509.18314) against GRPO, PPO and the 80/20 rule, on MATH.
# NOT RUN: it passes --dry-run.
# From the paper or its code: the model, groups of 7, the clip and no KL.
# Every other value is our guess.
preset: gsm8k
base:
  model: Qwen/Qwen3-1.7B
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
  group_size: 7
  eps_high: 0.28
grid:
  method:
    GRPO: {estimator: "grpo"}
    PPO: {estimator: "gae"}
    top 20%: {estimator: "entropy_forks"}
    TEMPO: {estimator: "tempo"}
seeds: 3
