"""Models with peft adapters: a `PeftModel`, or a transformers model after `add_adapter`."""

import copy
from typing import Any

from torch import nn

from credit.core.errors import require


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def unwrapped(model: Any) -> Any:
    """The transformers model inside a peft wrapper. LoRA layers sit inside it, so it computes the same."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def require_plain_adapters(model: Any) -> None:
    """Refuse those that peft applies in its wrapper, which scoring and decoding go around."""
    for config in getattr(model, "peft_config", {}).values():
        require(
            not config.is_prompt_learning,
            f"{type(config).__name__} adds virtual tokens, which would shift every log-probability. Use LoRA.",
        )
        require(
            not getattr(config, "alora_invocation_tokens", None),
            "Activated LoRA switches on in the middle of a text, which decoding here does not follow. Use plain LoRA.",
        )


def merged_copy(model: Any) -> Any:
    """A plain transformers model that computes the same. `model` keeps its adapters."""
    copied = copy.deepcopy(model)
    inner = unwrapped(copied)
    _untie_adapted_embeddings(inner)
    if copied is not inner:
        return copied.merge_and_unload()
    _merge_children(inner)
    del inner.peft_config
    inner._hf_peft_config_loaded = False  # or transformers would save the adapter alone
    return inner


def _untie_adapted_embeddings(model: Any) -> None:
    """An adapter on the head or on the embeddings changes only that one, but merging would change their one weight."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not (_is_adapter_layer(embeddings) or _is_adapter_layer(head)):
        return
    tied_weights = {id(weight) for weight in embeddings.parameters()}
    for module in head.modules():
        if isinstance(module, nn.Linear) and id(module.weight) in tied_weights:
            module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False


def _is_adapter_layer(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _merge_children(parent: nn.Module) -> None:
    """What peft's `merge_and_unload` does, which a model after `add_adapter` lacks."""
    child: Any
    for name, child in list(parent.named_children()):
        if hasattr(child, "unload_and_optionally_merge_module"):  # such as those of modules_to_save
            merged = child.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            setattr(parent, name, merged)
        elif _is_adapter_layer(child):
            child.merge()
            setattr(parent, name, child.get_base_layer())
        else:
            _merge_children(child)
