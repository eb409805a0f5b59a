# The search for the weights of SHAP, LIME and attention (arXiv 2504.16272). Give this file to `credit search`.
# NOT RUN: it passes --dry-run.
# From the paper or its code: nothing that we could verify; the model and the data are from memory.
# Every other value is our guess.
model: meta-llama/Llama-3.2-1B-Instruct
reward: reward-model  # yours to supply: a sequence classifier trained on the same preferences
data: hh-rlhf-prompts.jsonl  # yours to supply, with chat messages as prompt
estimator: mix(budget=1024) | kl_penalty | gae(lam=0.95)
held_out: 256
steps: 20  # per trial; train for longer with the best.yaml that the search writes
prompts_per_step: 128
group_size: 1
minibatches: 4
lr: 1.0e-6
max_new_tokens: 256
gradient_checkpointing: true
