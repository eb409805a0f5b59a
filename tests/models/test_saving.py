"""What is saved, and what is loaded, is the model that was meant."""

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

import credit
from credit import CreditError, Policy
from tests.helpers import DEVICE, PROMPTS, close, own_forward, share_of_even_ids, tiny_model, tiny_tokenizer


def assert_same_model(actual, expected, rollouts):
    with torch.no_grad():
        close(own_forward(actual.to(DEVICE), rollouts)[0], own_forward(expected, rollouts)[0], atol=1e-4)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
@pytest.mark.parametrize("injected", [False, True])
@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_adapters_on_tied_embeddings_are_merged_apart(targets, injected, settings, tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True)
    if injected:
        model.add_adapter(LoraConfig(r=4, **targets))
    else:
        model = get_peft_model(model, LoraConfig(r=4, **targets))
    run = credit.train(**settings | {"model": model, "tokenizer": tiny_tokenizer(), "lr": 0.05}, out=tmp_path)
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), model, run.rollouts())


def test_an_adapter_folder_works_wherever_a_model_is_named(settings, tmp_path):
    run = credit.train(**settings | {"lr": 0.05}, lora_rank=4, out=tmp_path / "run")
    adapter = tmp_path / "run/adapter"
    rollouts = run.rollouts()
    assert_same_model(Policy.load(adapter).model, run.policy.model, rollouts)
    as_reference = credit.estimate(rollouts, "kl_penalty", reference=adapter).rollouts.signals["ref_logprobs"]
    close(as_reference, run.policy.read(rollouts)["logprobs"], atol=1e-4)
    further = credit.train(**settings | {"model": adapter, "lr": 0.05}, out=tmp_path / "further")
    assert_same_model(Policy.load(tmp_path / "further/adapter").model, further.policy.model, rollouts)
    assert further.metrics[-1]["grad_norm"] > 0

    frozen = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(settings["model"]), adapter)
    for more in ({}, {"lora_rank": 4}):
        with pytest.raises(CreditError, match="is_trainable=True"):
            credit.train(**settings | {"model": frozen} | more, out=tmp_path / "frozen")


def test_an_adapter_refuses_a_base_that_has_changed(settings, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    credit.train(**settings | {"model": tmp_path / "base", "steps": 1}, lora_rank=2, out=tmp_path / "run")
    tiny_model("llama", initializer_range=0.5).save_pretrained(tmp_path / "base")
    with pytest.raises(CreditError, match="trained on other weights"):
        Policy.load(tmp_path / "run/adapter")


def test_what_is_saved_is_compared_with_the_live_policy(settings, tmp_path, caplog):
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda module, inputs, output: 3 * output)
    credit.train(**settings | {"model": model, "tokenizer": tiny_tokenizer(), "steps": 1}, out=tmp_path)
    assert "Hooks and changed methods are not saved" in caplog.text


def test_a_failed_extension_does_not_pass_off_the_earlier_model(settings, tmp_path):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == 4:
            raise OSError("the grader is down")
        return share_of_even_ids(completion_ids)

    credit.train(**settings | {"reward": reward, "steps": 2}, out=tmp_path)
    with pytest.raises(CreditError, match="down"):
        credit.train(**settings | {"reward": reward, "steps": 6}, out=tmp_path, resume=True)
    assert not (tmp_path / "model").exists()
    assert (tmp_path / "earlier-model/config.json").exists()
    for load in (lambda: credit.load_run(tmp_path).policy, lambda: Policy.load(tmp_path)):
        with pytest.raises(CreditError, match="no final model"):
            load()


def test_virtual_tokens_are_refused():
    model = get_peft_model(tiny_model("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(CreditError, match="virtual tokens"):
        Policy.load(model, tiny_tokenizer())


def test_long_rope_is_right_up_to_its_switch_and_refused_past_it():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 16.0}
    rope |= {"rope_theta": 10000.0, "original_max_position_embeddings": 16}
    policy = Policy(tiny_model("llama", rope_parameters=rope, eos_token_id=None), tiny_tokenizer())
    rollouts = policy.sample(PROMPTS, 2, max_new_tokens=10, seed=0)
    with torch.no_grad():
        close(policy.read(rollouts)["logprobs"], own_forward(policy.model, rollouts)[0], atol=1e-4)
    with pytest.raises(CreditError, match="Long RoPE"):
        policy.sample(PROMPTS, 2, max_new_tokens=11)
