# For paper_figures/explained_training.py.
preset: chain
base:
  reward: chain_model
  steps: 40
  eval_every: 0
  eval_prompts: 0
  save_every: 0
  rollouts_every: 0
grid:
  method:
    sparse: {estimator: gae(lam=0.95)}
    attention: {estimator: mix(attention=0.8) | gae(lam=0.95)}
    SHAP: {estimator: "mix(shap=0.8, budget=27) | gae(lam=0.95)"}
    LIME: {estimator: "mix(lime=0.8, budget=27) | gae(lam=0.95)"}
seeds: 4
