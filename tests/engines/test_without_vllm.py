"""What `sampler=vllm` does before it needs the package. test_vllm.py has the rest."""

from importlib.util import find_spec

import peft
import pytest
import torch

import credit
from credit import CreditError
from credit.models.exported_weights import exported_weights, require_exportable
from tests.helpers import close, saved_weights, tiny_mixture_of_experts, tiny_model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampler": "builtin", "vllm_kwargs": {"max_num_seqs": 4}}, "does nothing without sampler=vllm"),
        ({"vllm_kwargs": {"tensor_parallel_size": 2}}, "cannot set tensor_parallel_size"),
        ({"temperature": 0.001}, "no temperature below"),
        ({"quantization": "4bit", "lora_rank": 2}, "Quantised weights cannot be sent"),
        ({"sampler": "vlm"}, "vllm"),
    ],
)
def test_what_vllm_cannot_do_is_refused_up_front(settings, tmp_path, changes, message):
    with pytest.raises(CreditError, match=message):
        credit.train(**settings | {"sampler": "vllm"} | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(find_spec("vllm"), reason="it is installed")
def test_without_the_package_a_run_names_the_extra(settings, tmp_path):
    with pytest.raises(CreditError, match=r"token-credit\[vllm\]"):
        credit.train(**settings, sampler="vllm", out=tmp_path)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}])
def test_exported_weights_are_those_that_peft_merges_and_the_model_is_untouched(options, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny_model("llama", tie_word_embeddings=True), config)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    exported = dict(exported_weights(model))
    assert all(weight.equal(before[name]) for name, weight in model.state_dict().items())

    model.merge_and_unload().save_pretrained(tmp_path)
    expected = saved_weights(tmp_path)
    assert exported.keys() == {*expected, "lm_head.weight"}
    for name, weight in expected.items():
        close(exported[name].cpu(), weight.cpu())
    assert torch.equal(exported["lm_head.weight"], exported["model.embed_tokens.weight"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["norm"]}])
def test_adapters_that_cannot_be_merged_by_layer_are_refused(options):
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))
    with pytest.raises(CreditError, match="cannot be sent to vLLM"):
        require_exportable(model)


def test_experts_are_exported_one_by_one_as_a_checkpoint_has_them(tmp_path):
    model = tiny_mixture_of_experts().cpu()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(dict(exported_weights(model)), saved_weights(tmp_path), atol=0, rtol=0)
