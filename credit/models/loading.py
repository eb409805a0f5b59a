"""The one way to load a model in any role, and its tokenizer: by hub name, folder, run folder or adapter.

Transformers is imported on first use.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from credit.core.errors import require, require_known_version, wrap_errors
from credit.models.adapters import unwrapped
from credit.models.precision import is_quantized
from credit.models.quantized import dequantizing_config, stored_quantization

# In an adapter folder that a run wrote: a few values of each weight of the model that it was trained on.
BASE_RECORD = "token_credit.json"
ADAPTER_FORMAT_VERSION = 1
_REMEDY = "Give the hub name or the folder of a causal LM."
_HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "subfolder", "local_files_only")


class _LanguageModel:
    """Loads what `AutoModelForCausalLM` does, and also the language models that read images."""

    @staticmethod
    def from_pretrained(name: str, **options: Any) -> Any:
        return _auto_class(_read_config(name, hub_options(options))).from_pretrained(name, **options)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_causal_lm(source: str | os.PathLike[str], dtype: Any, **model_kwargs: Any) -> Any:
    """Load a causal language model. `model_kwargs` go to `from_pretrained`."""
    model = _load(source, _LanguageModel, "model", _REMEDY, dtype=dtype, **model_kwargs)
    if getattr(model_kwargs.get("quantization_config"), "dequantize", False):
        _finish_dequantizing(unwrapped(model))
    if dtype == torch.float32 and not is_quantized(model):
        model.float()  # an adapter's base may have been dequantised to bf16
    return model


def _finish_dequantizing(model: Any) -> None:
    """Older versions of transformers dequantise to a dtype of their own, and undo the conversion when they save."""
    model._weight_conversions = None
    dtype = model.get_input_embeddings().weight.dtype
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.to(dtype)


def empty_model(source: str | os.PathLike[str], *, classifier: bool = False, **model_kwargs: Any) -> Any:
    """Return the model on the meta device, with the shapes of its weights and no values. Only its config is read."""
    from transformers import AutoModelForSequenceClassification

    name = model_in(source)
    remedy = "Give the hub name or the folder of a sequence classifier." if classifier else _REMEDY
    with wrap_errors(f"Cannot read the config of the model {name!r}", remedy):
        base = _base_of_adapter(name)
        quantization = model_kwargs.pop("quantization_config", None)
        config = _read_config(base or name, model_kwargs)
        if quantization is not None:
            stays = None if getattr(quantization, "dequantize", False) else quantization
            config.quantization_config = config.get_text_config().quantization_config = stays
        auto_class = AutoModelForSequenceClassification if classifier else _auto_class(config)
        with torch.device("meta"):
            model = auto_class.from_config(config, trust_remote_code=model_kwargs.get("trust_remote_code", False))
            if base is None:
                return model
            from peft import PeftConfig, get_peft_model

            adapter_config = PeftConfig.from_pretrained(name)
            adapter_config.inference_mode = False
            return get_peft_model(model, adapter_config)


def dequantizing_options(source: str | os.PathLike[str], model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `model_kwargs`, with what loads an FP8 or MXFP4 checkpoint as plain weights unless they say otherwise."""
    dequantizing = dequantizing_config(_config_of(source, model_kwargs))
    return dict(model_kwargs) if dequantizing is None else {"quantization_config": dequantizing, **model_kwargs}


def placing_options(
    source: str | os.PathLike[str], model_kwargs: Mapping[str, Any], device: torch.device | str
) -> dict[str, Any]:
    """Return `model_kwargs`, with the device if the model will be quantised, since it cannot be moved afterwards."""
    stays = "quantization_config" in model_kwargs or stored_quantization(_config_of(source, model_kwargs))
    return {"device_map": {"": device}, **model_kwargs} if stays else dict(model_kwargs)


def quantization_config(kind: str, compute_dtype: torch.dtype) -> Any:
    """4bit is QLoRA's: NF4, with its scales quantised too (arXiv 2305.14314)."""
    from transformers import BitsAndBytesConfig

    require(find_spec("bitsandbytes"), f"quantization={kind} needs that package: pip install bitsandbytes")
    if kind == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def hub_options(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that say which files to read, and so apply to the config and the tokenizer too."""
    return {key: model_kwargs[key] for key in _HUB_OPTIONS if key in model_kwargs}


def also_reads_images(config: Any) -> bool:
    """Return whether the model also reads images, as Qwen3-VL and Mistral 3 do.

    Only their language model is run here.
    """
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def load_classifier(source: str | os.PathLike[str], remedy: str) -> Any:
    from transformers import AutoModelForSequenceClassification

    return _load(source, AutoModelForSequenceClassification, "reward model", remedy)


def model_in(source: str | os.PathLike[str]) -> str:
    """A run folder stands for the model in it, or if it wrote no merged one, for its adapter."""
    path = os.path.expanduser(source)
    if os.path.isfile(os.path.join(path, "model", "config.json")):
        return os.path.join(path, "model")
    if os.path.isfile(os.path.join(path, "adapter", "adapter_config.json")):
        return os.path.join(path, "adapter")
    is_run = os.path.isfile(os.path.join(path, "config.yaml")) and os.path.isfile(os.path.join(path, "metrics.jsonl"))
    require(not is_run, f"{source} has no final model yet. Finish it: --resume.")
    return path


def write_base_record(model: Any, folder: Path) -> None:
    record: dict[str, Any] = {"format_version": ADAPTER_FORMAT_VERSION, "base_weights": _sample_by_name(model)}
    quantization: Any = getattr(model.config, "quantization_config", None)
    if hasattr(quantization, "load_in_4bit"):
        record["bitsandbytes"] = quantization.to_dict()
    (folder / BASE_RECORD).write_text(json.dumps(record), encoding="utf-8")


@contextmanager
def quietly(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Hide transformers' progress bars within the block, if it is a local folder. A download keeps them."""
    from transformers.utils import logging

    hide = logging.is_progress_bar_enabled() and os.path.isdir(folder)
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            logging.enable_progress_bar()


def load_tokenizer(tokenizer: Any, **options: Any) -> Any:
    """Load a tokenizer by any name that a model has; an object stays as it is.

    An adapter without one has its base model's.
    """
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    from transformers import AutoTokenizer
    from transformers.utils import has_file

    name = model_in(tokenizer)
    with wrap_errors(f"Cannot load a tokenizer from {name!r}", "Give a hub name or a folder as tokenizer."):
        base = _base_of_adapter(name)
        if base is not None and not has_file(name, "tokenizer_config.json"):
            return load_tokenizer(base, **options)
        return AutoTokenizer.from_pretrained(name, **options)


def _load(source: str | os.PathLike[str], auto_class: Any, what: str, remedy: str, **options: Any) -> Any:
    """An adapter comes as a `PeftModel` on its base model, ready to train further."""
    name = model_in(source)
    with wrap_errors(f"Cannot load the {what} {name!r}", remedy), quietly(name):
        base = _base_of_adapter(name)
        if base is None:
            model, loading = auto_class.from_pretrained(name, output_loading_info=True, **options)
            untrained = set(loading["missing_keys"])
        else:
            model, untrained = _load_adapter(name, base, auto_class, options)
    require(not untrained, f"{name} has no trained weights for {sorted(untrained)[:3]}, so they are random. {remedy}")
    return model


def _read_config(name: str, options: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(name, **options)


def _config_of(source: str | os.PathLike[str], model_kwargs: Mapping[str, Any]) -> Any:
    """Return the model's config; for an adapter, that of its base model."""
    name = model_in(source)
    with wrap_errors(f"Cannot load the model {name!r}", _REMEDY):
        base = _base_of_adapter(name)
    if base is None:
        with wrap_errors(f"Cannot load the model {name!r}", _REMEDY):
            return _read_config(name, hub_options(model_kwargs))
    with _loading_base(name, base):
        return _read_config(base, hub_options(model_kwargs))


def _loading_base(adapter: str, base: str) -> AbstractContextManager[None]:
    remedy = "Correct base_model_name_or_path in its adapter_config.json."
    return wrap_errors(f"Cannot load {base!r}, on which the adapter {adapter} was trained", remedy)


def _auto_class(config: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and also_reads_images(config):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _base_of_adapter(name: str) -> str | None:
    """Return the name of the model under the adapter `name`; None if that is no adapter."""
    from transformers.utils import find_adapter_config_file

    config_file = find_adapter_config_file(name)
    if config_file is None:
        return None
    require(
        not os.path.isfile(os.path.join(name, "config.json")),
        f"{name} holds both a whole model and an adapter, which may be merged into it already. Keep them apart.",
    )
    base = json.loads(Path(config_file).read_text(encoding="utf-8")).get("base_model_name_or_path")
    require(
        base,
        f"The adapter {name} does not name the model that it was trained on. Use its run's merged model, or pass "
        "peft.PeftModel.from_pretrained(base, folder, is_trainable=True).",
    )
    return base


def _load_adapter(name: str, base: str, auto_class: Any, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """Return the model, and the names of the weights that neither the base nor the adapter holds."""
    from peft import PeftModel, load_peft_weights

    stored = load_peft_weights(name, device="cpu")
    for key, weight in stored.items():
        if key.endswith(("score.weight", "classifier.weight")):  # the base's config cannot know a new head's size
            options = options | {"num_labels": len(weight)}
    record = _read_base_record(name)
    if "bitsandbytes" in record:  # the adapter has learnt to correct these very weights
        from transformers import BitsAndBytesConfig

        options = {"quantization_config": BitsAndBytesConfig.from_dict(record["bitsandbytes"]), **options}
    options = dequantizing_options(name, options)
    with _loading_base(name, base), quietly(base):
        model, loading = auto_class.from_pretrained(base, output_loading_info=True, **options)
    _require_recorded_base(model, record.get("base_weights", {}), name, base)
    untrained = {key for key in loading["missing_keys"] if not any(other.endswith(key) for other in stored)}
    return PeftModel.from_pretrained(model, name, is_trainable=True), untrained


def _read_base_record(adapter: str) -> dict[str, Any]:
    """Return what an adapter recorded of its base model, which is empty for an adapter that another trainer wrote."""
    path = Path(adapter, BASE_RECORD)
    if not path.is_file():
        return {}
    record = json.loads(path.read_text(encoding="utf-8"))
    require_known_version(record["format_version"], ADAPTER_FORMAT_VERSION, adapter)
    return record


def _require_recorded_base(model: Any, recorded: Mapping[str, list[float]], adapter: str, base: str) -> None:
    for name, values in _sample_by_name(model, frozen_only=False).items():
        # To within the rounding of a half-precision copy.
        same = name not in recorded or torch.allclose(torch.tensor(values), torch.tensor(recorded[name]), 2**-7, 1e-7)
        require(
            same,
            f"The adapter {adapter} was trained on other weights than those of {base}, as {name} shows. Use its run's "
            "merged model, or correct base_model_name_or_path in its adapter_config.json.",
        )


def _sample_by_name(model: Any, *, frozen_only: bool = True) -> dict[str, list[float]]:
    """Return the first values of each weight, under the name that it has without adapters."""
    sample = {}
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not (frozen_only and weight.requires_grad):
            sample[name.replace(".base_layer", "")] = weight.detach().flatten()[:4].float().tolist()
    return sample
