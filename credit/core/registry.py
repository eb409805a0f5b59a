"""Finds stages, objectives and tasks by name, and reads strings such as `tempo | my.py:mine(strength=2)`."""

import ast
import dataclasses
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from keyword import kwlist
from pathlib import Path
from typing import Any, ClassVar, Self

from credit.core.errors import CreditError, require, unknown, wrap_errors
from credit.core.settings import WORDS, coerce_fields

_QUOTED = r"""'[^']*'|"[^"]*\""""
_TERM = re.compile(rf"\s*(?P<name>[^|()]*?)\s*(?:\((?P<arguments>(?:{_QUOTED}|[^|'\"])*)\))?\s*(?P<end>\||\Z)")
_RESERVED_WORD = re.compile(rf"{_QUOTED}|=\s*(?P<word>{'|'.join(filter(str.islower, kwlist))})\s*(?=,|\Z)")
MAX_SPEC_LENGTH = 10_000


class Registry:
    """The named classes of one sort. `builtins` is the module whose import defines ours."""

    def __init__(self, what: str, builtins: str, entry_point_group: str) -> None:
        self.what, self._builtins, self._entry_point_group = what, builtins, entry_point_group
        self._classes: dict[str, type] = {}

    def classes(self) -> dict[str, type]:
        import_module(self._builtins)
        return dict(self._classes)

    def add(self, name: str, cls: type) -> None:
        """A user's own name may be defined again, as happens when a notebook cell is re-run; ours may not."""
        taken = None if cls.__module__.startswith("credit.") else self.classes().get(name)
        if taken and taken.__module__.startswith("credit."):
            raise CreditError(f"{name!r} is the name of a built-in {self.what}. Give yours another name.")
        self._classes[name] = cls

    def find(self, name: str) -> Any:
        if ":" in name:
            return load_object(name)
        if name in self.classes():
            return self._classes[name]
        plugins = entry_points(group=self._entry_point_group)
        if name not in plugins.names:
            raise unknown(self.what, name, [*self._classes, *plugins.names])
        with wrap_errors(f"The plug-in {name!r} failed to load"):
            return plugins[name].load()


@dataclass(frozen=True)
class Named:
    """A frozen dataclass of settings that prints as the string which builds it. `name=` registers a subclass."""

    name: ClassVar[str]
    registry: ClassVar[Registry]

    def __init_subclass__(cls, name: str | None = None) -> None:
        cls.name = name or cls.__name__
        if name:
            cls.registry.add(name, cls)

    def __post_init__(self) -> None:
        coerce_fields(self, self.name)
        self.check()

    def check(self) -> None:
        """Raise a `CreditError` if the settings make no sense."""

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}

    def __str__(self) -> str:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return spell_term(self.name, {key: value for key, value in self.settings().items() if value != defaults[key]})

    @classmethod
    def build(cls, spec: Any, /, **settings: Any) -> Self:
        """An instance from a string, a class or an instance, with `settings` laid over its own."""
        what = cls.registry.what
        if isinstance(spec, str):
            terms = parse(spec)
            require(len(terms) == 1, f"Expected one {what}, not {spec!r}.")
            spec, settings = cls.registry.find(terms[0][0]), terms[0][1] | settings
        if not (isinstance(spec, cls) or (isinstance(spec, type) and issubclass(spec, cls))):
            hint = " Decorate a function with @credit.stage(kind)." if what == "estimator" else ""
            raise CreditError(f"{getattr(spec, '__name__', spec)!r} cannot be used as the {what}.{hint}")
        known = [field.name for field in dataclasses.fields(spec) if field.init]
        for key in settings:
            if key not in known:
                raise unknown(f"{spec.name} setting", key, known)
        if not isinstance(spec, type):
            return dataclasses.replace(spec, **settings) if settings else spec
        with wrap_errors(f"Cannot build {spec.name}"):
            return spec(**settings)


def parse(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Split `a | b(x=1)` into names and their settings. Values are literals or bare words; nothing is evaluated."""
    require(len(text) <= MAX_SPEC_LENGTH, f"A chain may have at most {MAX_SPEC_LENGTH} characters.")
    unreadable = CreditError(
        f"Cannot read {text!r}. Write names joined by |, with keyword settings that are plain values, "
        "as in 'tempo | entropy_forks(top_ratio=0.2)'."
    )
    terms, position = [], 0
    while True:
        match = _TERM.match(text, position)
        if not match or not match["name"]:
            raise unreadable
        try:
            terms.append((match["name"], _keywords(match["arguments"] or "")))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise unreadable from None
        if not match["end"]:
            return terms
        position = match.end()


def spell_term(name: str, settings: Mapping[str, Any]) -> str:
    """What `parse` reads as these."""
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in settings.items())})" if settings else name


def _keywords(arguments: str) -> dict[str, Any]:
    # A bare word may be one that Python reserves, as in scheme=global.
    arguments = _RESERVED_WORD.sub(lambda match: f"={match['word']!r}" if match["word"] else match[0], arguments)
    call = ast.parse(f"f({arguments})", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        raise ValueError(arguments)
    values = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in values:
            raise ValueError(arguments)
        node = keyword.value
        values[keyword.arg] = WORDS.get(node.id, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
    return values


def load_object(reference: str) -> Any:
    """The object that `file.py:name` refers to. A file runs once, and again only after it has been edited."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    require(path.suffix == ".py" and name, f"Write {reference!r} as file.py:name.")
    require(os.path.isfile(path), f"{file} does not exist (looked for {path}). Correct the path.")
    module_name = "_credit_user_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that the file can import its neighbours, as a script can
        try:
            with wrap_errors(f"Importing {file} failed"):
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    members = vars(sys.modules[module_name])
    if name not in members:
        raise unknown(f"name in {file}:", name, [key for key in members if callable(members[key])])
    return members[name]
