"""`credit.trl` with TRL's own vLLM mode. `make test-vllm` runs it."""

import os
import runpy
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import credit
from tests.distributed.cases import trl_trainer, weights_of
from tests.engines.test_vllm import tied_model
from tests.helpers import DEVICE, ROOT, close, own_forward, padded, tiny_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("vllm") or DEVICE == "cuda", reason="for the CPU build: see make test-vllm"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tests share one engine, since TRL never shuts its own down. Its way of loading weights needs CUDA."""
    import vllm
    from trl.generation import vllm_generation

    folder = tmp_path_factory.mktemp("tied")
    tied_model().save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content.split()[0] }}"  # the example's other words are not in it
    tokenizer.save_pretrained(folder)

    def sync_weights(generation):
        weights = {"weights_iterator": iter(generation.model.state_dict().items()), "is_checkpoint_format": True}
        generation.llm.collective_rpc("reload_weights", kwargs=weights)
        generation.llm.reset_prefix_cache()

    with mock.patch.dict(os.environ), pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        # In bf16, while the trainer is in fp32, so that there is a gap to correct.
        options = {"dtype": "bfloat16", "enforce_eager": True, "kv_cache_memory_bytes": 2**28, "max_model_len": 64}
        llm = vllm.LLM(str(folder), logprobs_mode="processed_logprobs", **options)
        patch.setattr(vllm_generation, "LLM", lambda **_: llm)
        patch.setattr(vllm_generation.VLLMGeneration, "sync_weights", sync_weights)
        yield folder
        llm.llm_engine.engine_core.shutdown()


class EverySecondToken(credit.Modifier):
    """It reads nothing of the policy."""

    def apply(self, rollouts, so_far):
        is_even = torch.arange(so_far.loss_mask.shape[1]) % 2 == 0
        return credit.Output(so_far.advantages, loss_mask=so_far.loss_mask & is_even)


@pytest.mark.parametrize("estimator", ["grpo", "entropy_forks", "grpo" | EverySecondToken()], ids=str)
def test_with_a_mask_or_without_a_response_is_corrected_by_the_gap_of_all_its_tokens(folder, tmp_path, estimator):
    options = {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_importance_sampling_clip_max": 1.005,
        "logging_steps": 1,
    }
    options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    options |= {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}
    trainer = trl_trainer(folder, tmp_path, estimator, **options)
    from_vllm = []
    generate = trainer.vllm_generation.generate
    trainer.vllm_generation.generate = lambda *a, **k: from_vllm.append(generate(*a, **k)) or from_vllm[-1]
    trainer.train()

    used = credit.load_run(tmp_path).credit(1)
    mask = used.rollouts.action_mask
    model = credit.Policy.load(folder).model
    logprobs = own_forward(model, used.rollouts)[0]
    sampler_logprobs = padded([[candidates[0] for candidates in row] for row in from_vllm[0][2]], torch.float32)
    gaps = (logprobs.detach() - sampler_logprobs).where(mask, 0)
    ratios = gaps.sum(-1).exp()
    weights = ratios.where(ratios <= 1.005, 0)
    assert 0 < (weights == 0).sum() < len(weights)
    if estimator != "grpo":
        assert ((gaps * used.loss_mask).sum(-1).exp() > 1.005).ne(weights == 0).any(), "the mask should have mattered"

    ((weights[:, None] * logprobs * used.advantages).sum() / used.loss_mask.sum()).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    close(weights_of(trainer.model) - weights_of(model), gradient, atol=1e-4)
    logged = trainer.state.log_history[0]
    logged_weights = weights.where(used.loss_mask.any(-1), 1)  # a response with no token in the loss has no gap
    assert logged["sampling/importance_sampling_ratio/mean"] == pytest.approx(float(logged_weights.mean()), abs=1e-4)
    assert logged["sampling/sampling_logp_difference/max"] == pytest.approx(float(gaps.abs().max()), abs=1e-4)
    assert logged["sampling/sampling_logp_difference/mean"] == pytest.approx(float(gaps[mask].abs().mean()), abs=1e-4)


def test_the_example_runs_with_a_tiny_model(folder, tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(ROOT)
    example = runpy.run_path("examples/trl_8_gpus.py")
    rows = datasets.Dataset.from_dict({"question": ["a b", "c"] * 2, "answer": ["So #### 4"] * 4})
    small = {"max_steps": 2, "eval_steps": 2, "max_completion_length": 6, "gradient_accumulation_steps": 4}
    on_cpu = {"use_cpu": True, "fsdp": None, "fsdp_config": None, "report_to": "none", "output_dir": str(tmp_path)}
    example["train"](str(folder), datasets.DatasetDict(train=rows, test=rows), **small, **on_cpu)
    run = credit.load_run(tmp_path)
    assert [row["step"] for row in run.metrics + run.evaluations] == [1, 2, 2]
    assert (tmp_path / "model.safetensors").exists()
