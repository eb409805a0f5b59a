"""Loads models and tokenizers by hub name, folder or run folder. Transformers is imported on first use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from credit.core.errors import require, wrap_errors


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_causal_lm(source: str | os.PathLike[str], dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM

    name = os.fspath(model_in(source))
    with (
        wrap_errors(f"Cannot load the model {name!r}", "Give the hub name or the folder of a causal LM."),
        quietly(name),
    ):
        model, loading = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
    missing = sorted(loading["missing_keys"])
    require(not missing, f"{name} has no weights for {missing[:3]}. Give a trained causal LM.")
    return model


def model_in(source: Any) -> Any:
    """A run folder stands for the model in it."""
    in_run = isinstance(source, str | os.PathLike) and os.path.isfile(Path(source, "model", "config.json"))
    return Path(source) / "model" if in_run else source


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
    """By hub name, folder or run folder; an object stays as it is."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    from transformers import AutoTokenizer

    with wrap_errors(
        f"Cannot load a tokenizer from {os.fspath(tokenizer)!r}", "Give a hub name or a folder as tokenizer."
    ):
        return AutoTokenizer.from_pretrained(model_in(tokenizer))
