"""Reads the part of a command line that is not flags: bare words, and settings written key=value."""

from collections.abc import Sequence
from typing import Any

from credit.core.errors import CreditError, require

_FLAGS = ("out", "resume", "train", "runs", "add_to", "allow_changes")


def split_words(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The bare words, and the settings."""
    bare_words = []
    settings = {}
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.replace("-", "_").isidentifier():
            require(key not in _FLAGS, f"Write {key} as a flag: --{key.replace('_', '-')}.")
            require(key not in settings, f"{key} is set twice. Keep one.")
            settings[key] = value
        else:
            bare_words.append(word)
    return bare_words, settings


def preset_and_settings(words: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The preset or file, if the first word is one, and the settings that follow."""
    bare_words, settings = split_words(words)
    source = None
    if bare_words and bare_words[0] == words[0]:
        source = bare_words.pop(0)
    if bare_words:
        raise CreditError(
            f"Cannot read {bare_words[0]!r}. Write key=value, with quotes around a value that has spaces."
        )
    return source, settings
