"""Every stage and recipe, described: what `credit methods` lists, and the docs' table."""

import inspect
import re
from collections.abc import Iterator
from typing import NamedTuple

from credit.core.chain import Chain
from credit.core.errors import unknown
from credit.core.objective import Objective
from credit.core.recipes import recipes
from credit.core.stages import Stage, as_list

# A method has the first level whose word is in its evidence, so that its weakest part decides.
LEVELS = {"summary": "summary", "follows": "follow", "authors": "authors", "implementation": "match", "ours": ""}


class Method(NamedTuple):
    """`needs` holds signals, columns and the roles of models, at the default settings."""

    name: str
    kind: str
    summary: str
    needs: tuple[str, ...]
    paper: str
    evidence: str
    details: str

    @property
    def level(self) -> str:
        return next(level for level, word in LEVELS.items() if word in self.evidence)

    def __str__(self) -> str:
        facts = {"arXiv": self.paper, "Evidence": self.evidence, "Needs": ", ".join(self.needs)}
        return "\n".join(
            [f"{self.name} ({self.kind})", *(f"{k}: {v}" for k, v in facts.items() if v), "", self.details]
        )


def methods(
    name: str | None = None, kind: str | None = None, needs: str | None = None, evidence: str | None = None
) -> list[Method]:
    """Those that fit each filter given. `needs` may be "nothing"."""
    found = sorted(_all(), key=lambda method: (method.kind == "recipe", method.name))
    filters = (
        ("method", name, lambda method: [method.name, *re.findall(r" objective=(\w+)", method.details)]),
        ("kind", kind, lambda method: [method.kind]),
        ("need", needs, lambda method: method.needs or ["nothing"]),
        ("level of evidence", evidence, lambda method: [method.level]),
    )
    for what, wanted, values in filters:
        if wanted is not None and wanted not in (known := {each for method in found for each in values(method)}):
            raise unknown(what, wanted, known)
    return [each for each in found if all(wanted in (None, *values(each)) for _, wanted, values in filters)]


def _all() -> Iterator[Method]:
    for name, cls in Stage.registry.classes().items():
        if cls.__module__.startswith("credit."):
            stage, text = cls(), inspect.getdoc(cls) or ""
            settings = ", ".join(f"{key}={value!r}" for key, value in stage.settings().items())
            details = f"{text}\n\nDefaults: {name}({settings})"
            yield Method(
                name, stage.kind, text.partition("\n")[0], _needs(Chain(stage)), stage.paper, stage.evidence, details
            )
    for name, recipe in recipes().items():
        settings = "".join(f" {key}={value}".replace(", ", ",") for key, value in recipe.settings.items())
        details = f'{recipe.summary}\n\nrecipe={name} stands for: estimator="{recipe.estimator}"{settings}'
        if "objective" in recipe.settings:
            details += f"\n\n{inspect.getdoc(type(Objective.build(recipe.settings['objective'])))}"
        needs = _needs(Chain(recipe.estimator))
        yield Method(name, "recipe", recipe.summary, needs, recipe.paper, recipe.evidence, details)


def _needs(chain: Chain) -> tuple[str, ...]:
    """A signal with a reader of its own is named by the model that it reads."""
    signals = [
        need.name if need.reader is None and need.model == "policy" else need.model or need.name for need in chain.needs
    ]
    direct = [each for stage in chain.stages for each in (*as_list(stage.needs_models), *as_list(stage.needs_columns))]
    return tuple(dict.fromkeys([*signals, *direct]))
