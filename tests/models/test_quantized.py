"""Gradients flow through 4-bit layers. bitsandbytes would cut them only on a CPU with AVX-512 bf16."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import credit
from credit import CreditError, Policy
from credit.models.loading import quantization_config
from tests.distributed.cases import trl_trainer
from tests.helpers import close, tiny_model, tiny_tokenizer

bitsandbytes = pytest.importorskip("bitsandbytes")
IDS = torch.tensor([[2, 3, 4, 5, 6]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("base")
    tiny_model("llama", hidden_size=64, intermediate_size=64).save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path


def load_in_4bit(folder, auto_class=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = quantization_config("4bit", torch.bfloat16)
    return auto_class.from_pretrained(
        folder, quantization_config=config, dtype=torch.bfloat16, device_map="cpu", **options
    )


def input_gradient(model):
    """Of one logit of the last token. It reaches the earlier tokens only through 4-bit layers."""
    embedded = model.get_input_embeddings()(IDS).detach().requires_grad_()
    logit = model(inputs_embeds=embedded).logits.flatten()[-1]
    (gradient,) = torch.autograd.grad(logit, embedded)
    return gradient[0].float()


def assert_gradient_is_that_of(model, never_run):
    with torch.no_grad():
        model.eval()(IDS)
    expected = input_gradient(never_run.train())
    assert expected.norm(dim=-1).min() > 0
    close(input_gradient(model), expected)


def test_a_policy_keeps_its_gradient(folder):
    policy = Policy.load(load_in_4bit(folder))
    assert_gradient_is_that_of(policy.model, load_in_4bit(folder))


@pytest.mark.parametrize("kind", ["4bit", "8bit"])
def test_the_gradient_is_near_that_of_the_unquantised_model(folder, kind):
    options = {"quantization_config": quantization_config(kind, torch.bfloat16), "device_map": "cpu"}
    quantized = Policy.load(folder, device="cpu", dtype=torch.bfloat16, model_kwargs=options)
    expected = input_gradient(Policy.load(folder, device="cpu").model)
    error = (input_gradient(quantized.model) - expected).norm() / expected.norm()
    assert error < 0.5  # rounding to 4 bits alone gives some 0.3 on so small a model


def test_a_reward_model_keeps_its_gradient(folder):
    model, never_run = (load_in_4bit(folder, AutoModelForSequenceClassification, num_labels=1) for _ in range(2))
    assert_gradient_is_that_of(credit.RewardModel(model).model, never_run)


@pytest.mark.integration
def test_trls_policy_keeps_its_gradient(folder, tmp_path):
    pytest.importorskip("trl")
    from peft import LoraConfig

    options = {
        "peft_config": LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
        "quantization_config": quantization_config("4bit", torch.bfloat16),
    }
    loading = {"dtype": torch.bfloat16, "device_map": "cpu"}
    trainer = trl_trainer(folder, tmp_path, "entropy_forks", options=options, model_init_kwargs=loading)
    assert_gradient_is_that_of(trainer.model, load_in_4bit(folder))


@pytest.mark.skipif(not bitsandbytes.functional.has_avx512bf16(), reason="only such a CPU repacks the weights")
def test_a_model_that_was_repacked_before_still_samples_and_refuses_a_gradient(folder):
    model = load_in_4bit(folder)
    with torch.no_grad():
        model(IDS)
    policy = Policy.load(model)
    assert len(policy.sample(["a"], 2, max_new_tokens=3)) == 2
    with pytest.raises(CreditError, match="Load it again"):
        input_gradient(policy.model)
