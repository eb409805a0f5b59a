"""Reads the part of a command line that is not flags: bare words, and settings written key=value."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from credit.core.errors import CreditError, require, wrap_errors

_FLAGS = ("out", "resume", "train", "runs", "add_to", "benchmark", "allow_changes", "dry_run", "gpus")
_DICT_SETTINGS = ("model_kwargs", "chat_template_kwargs", "eval_data", "models", "vllm_kwargs")
_DOTTED_KEY = re.compile(r"(\+*\w+(?:\.\w+)+)=")


def split_words(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the bare words, and the settings."""
    bare_words = []
    settings: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        outer_key, dot, _ = key.partition(".")
        if equals and dot and outer_key in _DICT_SETTINGS:
            _set_nested(settings, key, value)
        elif equals and key.replace("-", "_").isidentifier():
            require(key not in _FLAGS, f"Write {key} as a flag: --{key.replace('_', '-')}.")
            require(key not in settings, f"{key} is set twice. Keep one.")
            settings[key] = value
        else:
            bare_words.append(word)
    return bare_words, settings


def preset_and_settings(words: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """Return the preset or file, if the first word is one, and the settings that follow."""
    bare_words, settings = split_words(words)
    for word in bare_words:
        dotted_key = _DOTTED_KEY.match(word)
        if dotted_key:
            raise CreditError(f"Unknown setting {dotted_key[1]!r}. docs/concepts.md gives our names for verl's.")
    source = None
    if bare_words and bare_words[0] == words[0]:
        source = bare_words.pop(0)
    if bare_words:
        raise CreditError(
            f"Cannot read {bare_words[0]!r}. Write key=value, with quotes around a value that has spaces."
        )
    return source, settings


def _set_nested(settings: dict[str, Any], dotted_key: str, text: str) -> None:
    """Set a nested key, as in chat_template_kwargs.enable_thinking=false. The value is read as YAML."""
    *outer_keys, last_key = dotted_key.split(".")
    inner = settings
    for key in outer_keys:
        inner = inner.setdefault(key, {})
        require(isinstance(inner, dict), f"{key} is set twice. Keep one.")
    require(last_key not in inner, f"{dotted_key} is set twice. Keep one.")
    with wrap_errors(f"Cannot read the value of {dotted_key}", "Put it in quotes."):
        inner[last_key] = yaml.safe_load(text)
