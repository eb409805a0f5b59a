import dataclasses
import re

import pytest

from credit import Objective, estimators
from credit.core.preferences import PairLoss
from credit.core.recipes import recipes
from credit.models.levers import LEVERS
from credit.training.config import Config
from credit.training.dpo import DPOConfig
from credit.training.search import SearchConfig
from tests.helpers import ROOT


def keys(*classes):
    return [field.name for cls in classes for field in dataclasses.fields(cls)]


def built_in(base):
    return {name: cls for name, cls in base.registry.classes().items() if cls.__module__.startswith("credit.")}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in (
                "estimators",
                "audit",
                "scaling",
                "extending",
                "training",
                "viewing",
                "kernels",
                "objectives",
                "spans",
                "environments",
            )
        ),
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "example"})


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("training.md", keys(Config, SearchConfig)),
        ("preferences.md", [*keys(DPOConfig), *built_in(PairLoss)]),
        (
            "estimators.md shaping.md objectives.md spans.md environments.md",
            [getattr(estimators, name).name for name in estimators.__all__] + list(recipes()),
        ),
        ("objectives.md shaping.md", [*built_in(Objective), *keys(*built_in(Objective).values())]),
        ("performance.md", LEVERS),
    ],
)
def test_everything_is_documented(page, names):
    text = "".join((ROOT / "docs" / name).read_text() for name in page.split())
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
