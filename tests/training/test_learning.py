"""The trainer learns, on real models."""

import json

import pytest

import credit
from tests.helpers import saved_weights


@pytest.mark.integration
@pytest.mark.parametrize(
    "estimator",
    ["gae", "tempo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("grpo", "ktae", "entropy_forks"))],
)
def test_learns_chain(estimator, tmp_path):
    run = credit.train("chain", estimator=estimator, eval_every=0, eval_prompts=256, progress=False, out=tmp_path)
    first, last = run.evaluations
    assert 0.4 < first["reward"] < 0.6
    assert last["reward"] >= 0.85


@pytest.mark.slow
def test_learns_sentiment(tmp_path):
    first, last = credit.train("sentiment", progress=False, out=tmp_path).evaluations
    assert first["reward"] < 0.7
    assert last["reward"] >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_an_instruct_model_trains_through_its_chat_template(lora_rank, tmp_path):
    rows = [{"question": f"Ann has {n} figs and buys 4. How many has she?", "answer": f"#### {n + 4}"} for n in (3, 8)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"steps": 2, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 24, "lr": 1e-5, "progress": False}
    reward = ["math_answer", "answer_format", lambda completions: [len(text) / 1000 for text in completions]]
    run = credit.train(
        "gsm8k", data=tmp_path / "data.jsonl", reward=reward, lora_rank=lora_rank, out=tmp_path / "run", **settings
    )
    prompt = credit.Rollouts.load(run.folder / "rollouts/step-000001.parquet").prompt_ids[0]
    assert "<|im_start|>assistant" in run.policy.tokenizer.decode(prompt)
    name, start = (
        "model.layers.3.mlp.up_proj.weight",
        credit.Policy.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu"),
    )
    assert not saved_weights(run.folder / "model")[name].equal(start.model.state_dict()[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "reward"),
    [
        *((name, "chain_model") for name in ("abc", "lime(budget=16)", "red", "thr(threshold=0.5)")),
        *((name, "chain_answer") for name in ("prime", "preplan_anchor(horizon_lo=2)")),
    ],
)
def test_those_that_read_a_model_raise_the_true_reward(estimator, reward, tmp_path):
    from credit.tasks.arithmetic_chain import ArithmeticChain, chain_answer

    settings = {"steps": 40, "eval_every": 0, "eval_prompts": 0, "progress": False}
    run = credit.train("chain", estimator=estimator, reward=reward, **settings, out=tmp_path)
    sampled = run.policy.sample(ArithmeticChain().data()[1], 2, chain_answer, max_new_tokens=13, seed=0)
    assert sampled.rewards.mean() > 0.7  # from 0.52
