"""Every stage and recipe, described: what `credit methods` lists, and the docs' table."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

from credit.core.chain import Chain
from credit.core.errors import require_known
from credit.core.objective import Objective
from credit.core.recipes import Recipe, recipes
from credit.core.stages import Stage, as_list

# A method has the first level whose word is in its evidence, so that its weakest part decides.
LEVELS = {"summary": "summary", "follows": "follow", "authors": "authors", "implementation": "match", "ours": ""}


class Method(NamedTuple):
    """A stage or a recipe.

    Attributes:
        needs: signals, columns and the roles of models, at the default settings.
        objective: the name of a recipe's own objective, if it has one.
    """

    name: str
    kind: str
    summary: str
    needs: tuple[str, ...]
    paper: str
    evidence: str
    details: str
    objective: str | None = None

    @property
    def level(self) -> str:
        return next(level for level, word in LEVELS.items() if word in self.evidence)

    def __str__(self) -> str:
        facts = {"arXiv": self.paper, "Evidence": self.evidence, "Needs": ", ".join(self.needs)}
        lines = [f"{self.name} ({self.kind})"]
        lines += [f"{label}: {fact}" for label, fact in facts.items() if fact]
        return "\n".join([*lines, "", self.details])


def methods(
    name: str | None = None, kind: str | None = None, needs: str | None = None, evidence: str | None = None
) -> list[Method]:
    """Those that fit each filter given. `name` may also be a recipe's objective, and `needs` may be "nothing"."""
    stages = [_describe_stage(stage()) for stage in Stage.registry.built_in_classes().values()]
    papers = [_describe_recipe(recipe_name, recipe) for recipe_name, recipe in recipes().items()]
    everything = sorted([*stages, *papers], key=lambda method: (method.kind == "recipe", method.name))

    filters = {"method": name, "kind": kind, "need": needs, "level of evidence": evidence}
    matching = everything
    for what, wanted in filters.items():
        if wanted is not None:
            require_known(what, [wanted], {tag for method in everything for tag in _tags(method)[what]})
            matching = [method for method in matching if wanted in _tags(method)[what]]
    return matching


def _tags(method: Method) -> dict[str, Sequence[str]]:
    """For each filter, the values under which it finds the method."""
    return {
        "method": [method.name, method.objective] if method.objective else [method.name],
        "kind": [method.kind],
        "need": method.needs or ["nothing"],
        "level of evidence": [method.level],
    }


def _describe_stage(stage: Stage) -> Method:
    docstring = inspect.getdoc(type(stage)) or ""
    defaults = ", ".join(f"{key}={value!r}" for key, value in stage.settings().items())
    summary, _, _ = docstring.partition("\n")
    return Method(
        name=stage.name,
        kind=stage.kind,
        summary=summary,
        needs=_needs(Chain(stage)),
        paper=stage.paper,
        evidence=stage.evidence,
        details=f"{docstring}\n\nDefaults: {stage.name}({defaults})",
    )


def _describe_recipe(name: str, recipe: Recipe) -> Method:
    settings = "".join(f" {key}={value}".replace(", ", ",") for key, value in recipe.settings.items())
    details = f'{recipe.summary}\n\nrecipe={name} stands for: estimator="{recipe.estimator}"{settings}'
    objective_name = None
    if "objective" in recipe.settings:
        objective = Objective.build(recipe.settings["objective"])
        objective_name = objective.name
        details += f"\n\n{inspect.getdoc(type(objective))}"
    return Method(
        name=name,
        kind="recipe",
        summary=recipe.summary,
        needs=_needs(Chain(recipe.estimator)),
        paper=recipe.paper,
        evidence=recipe.evidence,
        details=details,
        objective=objective_name,
    )


def _needs(chain: Chain) -> tuple[str, ...]:
    """The policy's plain signals go by their own names, and any other by the model that it is read from."""
    needs = []
    for signal in chain.needs:
        is_plain = signal.reader is None and signal.model == "policy"
        needs.append(signal.name if is_plain or signal.model is None else signal.model)
    for stage in chain.stages:
        needs += [*as_list(stage.needs_models), *as_list(stage.needs_columns)]
    return tuple(dict.fromkeys(needs))
