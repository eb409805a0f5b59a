"""Makes a policy ready to train, with LoRA or frozen embeddings, and gives it back as it was but for its weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch

from credit.core.errors import require
from credit.models.adapters import has_adapters, unwrapped
from credit.models.network import Network
from credit.policy import Policy
from credit.training.config import Config


@contextmanager
def trainable(policy: Policy, config: Config) -> Iterator[None]:
    """On leaving, the user's model has its own modules and `requires_grad` flags again."""
    model = policy.model
    original = policy.network
    original_flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    if has_adapters(model):
        _require_adapters_train(model, config)
    try:
        with _with_lora(model, config) if config.lora_rank else nullcontext(model) as trained:
            if config.freeze_embeddings:
                _freeze_embeddings(trained)
            require(
                any(weight.requires_grad for weight in trained.parameters()),
                "Every weight is frozen. Unfreeze some, or use LoRA.",
            )
            precision = _choose_precision(config, policy.device)
            policy.network = Network(trained, precision, config.micro_batch_tokens, config.disable)
            yield
    finally:
        for weight, requires_grad in original_flags:
            weight.requires_grad_(requires_grad)
        policy.network = Network(model, original.precision, original.micro_batch_tokens, original.disabled)


def _require_adapters_train(model: Any, config: Config) -> None:
    require(
        any(weight.requires_grad for weight in model.parameters()),
        "This model's adapters are frozen. To train them, load them with PeftModel.from_pretrained(..., "
        "is_trainable=True), or give their folder as the model. To train new ones, merge these first.",
    )
    require(not config.lora_rank, "This model has adapters already, and they will train. Drop lora_rank.")


def _choose_precision(config: Config, device: torch.device) -> Literal["fp32", "bf16"]:
    if config.precision != "auto":
        return config.precision
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if has_bf16 else "fp32"


def _freeze_embeddings(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.requires_grad_(False)
    unwrapped(model).get_output_embeddings().requires_grad_(False)


@contextmanager
def _with_lora(model: Any, config: Config) -> Iterator[Any]:
    """Adapters on every linear layer but the head: merged into the model on success, and dropped on failure."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    settings = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    adapted = get_peft_model(model, settings)
    try:
        yield adapted
    except BaseException:
        adapted.unload()
        raise
    adapted.merge_and_unload()
