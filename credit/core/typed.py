"""Checks a dataclass's fields against their annotations, for settings that arrive as text."""

import dataclasses
import math
import numbers
import os
import typing
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union

from credit.core.errors import CreditError

WORDS = {"true": True, "false": False, "none": None, "null": None}


def coerce_fields(instance: Any, owner: str) -> None:
    """Convert each field of a frozen dataclass to its annotated type, or say which one does not fit."""
    hints = {}
    with suppress(NameError):  # a user's annotations may name types imported for the type checker alone
        hints = typing.get_type_hints(type(instance))
    for field in dataclasses.fields(instance):
        if field.init and field.name in hints:
            value, hint = getattr(instance, field.name), hints[field.name]
            try:
                object.__setattr__(instance, field.name, _coerce(value, hint))
            except (TypeError, ValueError):
                raise CreditError(f"{owner}: {field.name} must be {_describe(hint)}, not {value!r}.") from None


def _coerce(value: Any, hint: Any) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Union, UnionType):
        # None is tried first, so that the text "none" is not taken for a string.
        for option in sorted(options, key=lambda option: option is not NoneType):
            with suppress(TypeError, ValueError):
                return _coerce(value, option)
    elif origin is Literal:
        if value in options:
            return value
    elif origin is tuple and options[1:] == (...,):
        if isinstance(value, str):
            value = [item.strip() for item in value.strip("[]()").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple | set) else [value]
        return tuple(_coerce(item, options[0]) for item in items)
    elif hint in (bool, NoneType):
        word = WORDS.get(value.lower(), value) if isinstance(value, str) else value
        if isinstance(word, hint):
            return word
    elif hint in (int, float):
        if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
            number = float(value)
            if hint is float and not math.isnan(number):
                return number
            if number.is_integer():
                return int(str(value)) if str(value).isdigit() else int(number)  # long integers stay exact
    elif hint is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
    else:
        return value
    raise TypeError(value)


def _describe(hint: Any) -> str:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, options))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, options))
    if origin is tuple:
        return f"a list, each item {_describe(options[0])}"
    names = {bool: "true or false", NoneType: "none", int: "a whole number", float: "a number", str: "text"}
    return names.get(hint, str(hint))
