"""Finds what a name or a folder refers to, without loading any model code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from credit.core.errors import wrap_errors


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
