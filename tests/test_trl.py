"""Under real TRL."""

import dataclasses
import json

import pytest
import torch

import credit
from credit import CreditError, Rollouts
from credit.estimators.recipes import RECIPES
from credit.interop.export import stored_credit
from tests.distributed.cases import TRL, Drifting, in_two_processes, trl_trainer, weights_of
from tests.helpers import close, own_forward, share_of_even_ids

pytest.importorskip("trl")


def saved(folder, step=1):
    return stored_credit(Rollouts.load(folder / f"rollouts/step-{step:06d}.parquet"))


def trained(*args, **kwargs):
    trainer = trl_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def assert_first_batch_is_ours(folder, model_folder, estimator):
    """The saved advantages are those of `estimate` on whole groups, with every signal computed afresh."""
    used, policy = saved(folder), credit.Policy.load(model_folder, device="cpu")
    assert used.rollouts.groups.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert len(set(zip(used.rollouts.groups.tolist(), used.rollouts.prompt_keys, strict=True))) == 3
    bare = dataclasses.replace(used.rollouts, signals={})
    again = credit.estimate(bare, estimator, policy=policy, reward=share_of_even_ids, reference=policy, prm=policy)
    assert used.advantages.any()
    close(used.advantages, again.advantages, atol=1e-4)
    assert torch.equal(used.loss_mask, again.loss_mask)


def short(completion_ids, **kwargs):
    return [None if ids[0] % 4 == 0 else float(ids[-1] % 2) for ids in completion_ids]


@pytest.mark.integration
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optim": "sgd", "learning_rate": 0.1},
        {"beta": 0.1, "num_iterations": 2, "loss_type": "grpo", "mask_truncated_completions": True},
        {"rewards": [share_of_even_ids, short], "reward_weights": [1, 0.3], "temperature": 0.8},
        {"rewards": short, "optim": "sgd", "learning_rate": 0.1, "beta": 0.1},
    ],
)
def test_grpo_with_trls_epsilon_is_stock_trl(changes, model_folder, tmp_path):
    stock, ours = (trained(model_folder, tmp_path, each, **changes) for each in (None, "grpo(eps=1e-4)"))
    start = weights_of(credit.Policy.load(model_folder, device="cpu").model)
    assert (weights_of(stock.model) - start).abs().max() > 1e-4
    # TRL's advantages are rounded to float32 sooner, and Adam magnifies that where a gradient is nearly 0.
    close(weights_of(ours.model), weights_of(stock.model), atol=1e-7 if "optim" in changes else 2e-5)
    assert list(ours._logs["advantages"]) != [0] * 12


@pytest.mark.integration
@pytest.mark.parametrize("estimator", TRL)
def test_trls_gradient_is_that_of_the_saved_credit(estimator, model_folder, tmp_path):
    plain_step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    trainer, used = trained(model_folder, tmp_path, estimator, **plain_step), saved(tmp_path)
    assert_first_batch_is_ours(tmp_path, model_folder, estimator)
    model = credit.Policy.load(model_folder, device="cpu").model
    ((own_forward(model, used.rollouts)[0] * used.advantages).sum() / used.loss_mask.sum()).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    close(weights_of(trainer.model) - weights_of(model), gradient)


@pytest.mark.integration
def test_in_two_processes_with_a_group_across_them(model_folder, tmp_path):
    in_two_processes("-m", "tests.distributed.cases", "trl", model_folder, tmp_path)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert len({tuple(first[estimator]) for estimator in TRL}) == len(TRL)
    close(torch.tensor(first["grpo(eps=1e-4)"]), torch.tensor(first["None"]), atol=2e-5)
    for number, estimator in enumerate(TRL):
        assert_first_batch_is_ours(tmp_path / str(number), model_folder, estimator)


@pytest.mark.integration
@pytest.mark.parametrize("beta", [0, 0.1])
def test_the_reference_stays_the_starting_model_under_lora_too(beta, model_folder, tmp_path):
    from peft import LoraConfig

    options = {"peft_config": LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")}
    trained(model_folder, tmp_path, "kl_penalty", options=options, beta=beta, learning_rate=0.05, temperature=0.7)
    later = saved(tmp_path, 2).rollouts
    with torch.no_grad():
        start = own_forward(credit.Policy.load(model_folder, device="cpu").model, later, 0.7)[0]
    close(later.signals["ref_logprobs"].where(later.action_mask, 0), start, atol=1e-4)
    assert (later.signals["logprobs"] - start)[later.action_mask].abs().max() > 0.01


def test_a_stage_keeps_its_state_in_checkpoints_and_learns_nothing_from_evaluation(model_folder, tmp_path):
    stage, saving = Drifting(), {"save_strategy": "steps", "save_steps": 2, "per_device_eval_batch_size": 4}
    saving["max_steps"] = 3
    trainer = trained(model_folder, tmp_path, stage, **saving)
    learnt = float(stage.state["mean"])
    assert learnt > 0
    assert "eval_reward" in trainer.evaluate(trainer.train_dataset.select(range(2))) | trainer.state.log_history[-1]
    assert float(stage.state["mean"]) == learnt
    assert len(list((tmp_path / "rollouts").iterdir())) == 3
    fresh = Drifting()
    trl_trainer(model_folder, tmp_path, fresh, **saving).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert float(fresh.state["mean"]) == learnt


def test_a_reward_model_is_explained(model_folder, tmp_path):
    from transformers import AutoModelForSequenceClassification

    from tests.scorers import trained_tokenizer

    tokenizer = trained_tokenizer("bytes")
    shape = {"num_labels": 1, "vocab_size": len(tokenizer), "ignore_mismatched_sizes": True}
    scorer = AutoModelForSequenceClassification.from_pretrained(model_folder, **shape)
    trained(model_folder, tmp_path, "abc", scorer, {"reward_processing_classes": tokenizer})
    used = saved(tmp_path)
    close(used.token_rewards.sum(-1), used.rollouts.rewards)
    assert used.token_rewards[:, 0].any()


@pytest.mark.parametrize(
    ("estimator", "changes", "message"),
    [
        ("tempo", {"importance_sampling_level": "sequence"}, "one advantage per response"),
        ("tempo", {"loss_type": "vespo"}, "one advantage per response"),
        ("tempo", {"off_policy_mask_threshold": 0.5}, "one advantage per response"),
        ("tempo", {"scale_rewards": "none"}, "dr_grpo"),
        ("tempo", {"multi_objective_aggregation": "normalize_then_sum"}, "estimator replaces"),
        ("gae", {}, "needs a critic"),
        ("dpo_reward", {}, "models={'dpo'"),
        ("tempo", {"options": {"models": {"dpo": "x"}}}, "nothing reads it"),
        ("shap | grpo", {}, "undoes shap"),
        ("with_objective", {}, "its own objective"),
    ],
)
def test_refusals_come_before_any_model_is_loaded(estimator, changes, message, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "with_objective", dataclasses.replace(RECIPES["nthr"], settings={"eps_high": 0.28}))
    with pytest.raises(CreditError, match=message):
        trl_trainer(tmp_path / "no model", tmp_path, estimator, **changes)


def test_another_version_of_trl_gets_a_warning(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("credit.trl.TESTED_WITH", ("0.1",))
    with pytest.warns(UserWarning, match="tested with TRL 0.1"):
        trl_trainer(model_folder, tmp_path, "grpo")
