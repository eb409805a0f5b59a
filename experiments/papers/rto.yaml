# DPO's implicit reward in PPO: RTO (arXiv 2404.18922), with its ablations of where that reward sits.
# NOT RUN: it passes --dry-run.
# From the paper or its code: the model's family and size, UltraFeedback, and the recipe's coefficients.
# Every other value is our guess.
base:
  model: llama-3-8b-sft  # yours to supply; make runs/dpo from it with `credit dpo`
  reward: reward-model  # yours to supply: a sequence classifier trained on the same preferences
  data: ultrafeedback-prompts.jsonl  # yours to supply, with chat messages as prompt
  held_out: 256
  steps: 200
  prompts_per_step: 128
  group_size: 1
  minibatches: 4
  lr: 1.0e-6
  max_new_tokens: 1024
  gradient_checkpointing: true
grid:
  method:
    PPO: {estimator: "clip_outcome | kl_penalty(kl_coef=0.01) | gae(lam=0.95)"}
    token: {recipe: rto, dpo: runs/dpo}
    sentence:
      estimator: clip_outcome | dpo_reward(beta=0.05, clip=0.05, placement=sentence) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)
      dpo: runs/dpo
    last token:
      estimator: clip_outcome | dpo_reward(beta=0.05, clip=0.05, placement=last) | kl_penalty(kl_coef=0.01) | gae(lam=0.95)
      dpo: runs/dpo
seeds: 3
