import dataclasses
import re

import pytest

from credit import Clip, estimators
from credit.core.recipes import recipes
from credit.estimators.objectives import HAPO, EntropyBand, Lopti
from credit.models.levers import LEVERS
from credit.training.config import Config
from credit.training.dpo import DPOConfig
from credit.training.search import SearchConfig
from tests.helpers import ROOT

OBJECTIVES = (HAPO, EntropyBand, Lopti)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("estimators", "audit", "scaling", "extending", "training", "viewing", "kernels")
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
        (
            "training.md",
            [field.name for cls in (Config, Clip, DPOConfig, SearchConfig) for field in dataclasses.fields(cls)],
        ),
        ("estimators.md shaping.md", [getattr(estimators, name).name for name in estimators.__all__] + list(recipes())),
        ("shaping.md", [field.name for cls in OBJECTIVES for field in dataclasses.fields(cls)[9:]]),
        ("performance.md", LEVERS),
    ],
)
def test_everything_is_documented(page, names):
    text = "".join((ROOT / "docs" / name).read_text() for name in page.split())
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
