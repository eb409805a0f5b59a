"""Finds what a name or a folder refers to, without loading any model code."""

import os
from pathlib import Path
from typing import Any

from credit.core.errors import blamed_on


def model_in(source: Any) -> Any:
    """A run folder stands for the model in it."""
    in_run = isinstance(source, str | os.PathLike) and (Path(source) / "model" / "config.json").is_file()
    return Path(source) / "model" if in_run else source


def load_tokenizer(tokenizer: Any) -> Any:
    """By hub name, folder or run folder; an object stays as it is."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    from transformers import AutoTokenizer

    with blamed_on(
        f"Cannot load a tokenizer from {os.fspath(tokenizer)!r}", "Give a hub name or a folder as tokenizer."
    ):
        return AutoTokenizer.from_pretrained(model_in(tokenizer))
