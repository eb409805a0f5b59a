"""The one way to load a model in any role, and its tokenizer: by hub name, folder, run folder or adapter.

Transformers is imported on first use.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from credit.core.errors import require, wrap_errors

# In an adapter folder that a run wrote: a few values of each weight of the model that it was trained on.
BASE_RECORD = "token_credit.json"
_RECORD_VERSION = 1


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_causal_lm(source: str | os.PathLike[str], dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return _load(source, AutoModelForCausalLM, "model", "Give the hub name or the folder of a causal LM.", dtype=dtype)


def load_classifier(source: str | os.PathLike[str], remedy: str) -> Any:
    from transformers import AutoModelForSequenceClassification

    return _load(source, AutoModelForSequenceClassification, "reward model", remedy)


def model_in(source: str | os.PathLike[str]) -> str:
    """A run folder stands for the model in it."""
    path = os.path.expanduser(source)
    if os.path.isfile(os.path.join(path, "model", "config.json")):
        return os.path.join(path, "model")
    is_run = os.path.isfile(os.path.join(path, "config.yaml")) and os.path.isfile(os.path.join(path, "metrics.jsonl"))
    require(not is_run, f"{source} has no final model yet. Finish it: --resume.")
    return path


def write_base_record(model: Any, folder: Path) -> None:
    record = {"format_version": _RECORD_VERSION, "base_weights": _sample_by_name(model)}
    (folder / BASE_RECORD).write_text(json.dumps(record), encoding="utf-8")


@contextmanager
def quietly(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Without transformers' progress bars, if it is a local folder. A download keeps them."""
    from transformers.utils import logging

    hide = logging.is_progress_bar_enabled() and os.path.isdir(folder)
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            logging.enable_progress_bar()


def load_tokenizer(tokenizer: Any) -> Any:
    """By any name that a model has; an object stays as it is. An adapter without one has its base model's."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    from transformers import AutoTokenizer
    from transformers.utils import has_file

    name = model_in(tokenizer)
    with wrap_errors(f"Cannot load a tokenizer from {name!r}", "Give a hub name or a folder as tokenizer."):
        base = _base_of_adapter(name)
        if base is not None and not has_file(name, "tokenizer_config.json"):
            return load_tokenizer(base)
        return AutoTokenizer.from_pretrained(name)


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


def _base_of_adapter(name: str) -> str | None:
    """The name of the model under the adapter `name`; None if that is no adapter."""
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
    """The model, and the names of the weights that neither the base nor the adapter holds."""
    from peft import PeftModel, load_peft_weights

    stored = load_peft_weights(name, device="cpu")
    for key, weight in stored.items():
        if key.endswith(("score.weight", "classifier.weight")):  # the base's config cannot know a new head's size
            options = options | {"num_labels": len(weight)}
    remedy = "Correct base_model_name_or_path in its adapter_config.json."
    with wrap_errors(f"Cannot load {base!r}, on which the adapter {name} was trained", remedy), quietly(base):
        model, loading = auto_class.from_pretrained(base, output_loading_info=True, **options)
    _require_recorded_base(model, name, base)
    untrained = {key for key in loading["missing_keys"] if not any(other.endswith(key) for other in stored)}
    return PeftModel.from_pretrained(model, name, is_trainable=True), untrained


def _require_recorded_base(model: Any, adapter: str, base: str) -> None:
    path = Path(adapter, BASE_RECORD)
    if not path.is_file():
        return
    record = json.loads(path.read_text(encoding="utf-8"))
    require(record["format_version"] <= _RECORD_VERSION, f"Upgrade token-credit to read {adapter}.")
    recorded = record["base_weights"]
    for name, values in _sample_by_name(model, frozen_only=False).items():
        # To within the rounding of a half-precision copy.
        same = name not in recorded or torch.allclose(torch.tensor(values), torch.tensor(recorded[name]), 2**-7, 1e-7)
        require(
            same,
            f"The adapter {adapter} was trained on other weights than those of {base}, as {name} shows. Use its run's "
            "merged model, or correct base_model_name_or_path in its adapter_config.json.",
        )


def _sample_by_name(model: Any, *, frozen_only: bool = True) -> dict[str, list[float]]:
    """The first values of each weight, under the name that it has without adapters."""
    sample = {}
    for name, weight in model.named_parameters():
        if not (frozen_only and weight.requires_grad):
            sample[name.replace(".base_layer", "")] = weight.detach().flatten()[:4].float().tolist()
    return sample
