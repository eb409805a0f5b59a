import dataclasses
import re

import pytest

from credit import Clip, estimators
from credit.models.levers import LEVERS
from credit.training.config import Config
from tests.helpers import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/estimators.md", "docs/training.md", "docs/kernels.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "example"})


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("training.md", [field.name for cls in (Config, Clip) for field in dataclasses.fields(cls)]),
        ("estimators.md", [getattr(estimators, name).name for name in estimators.__all__]),
        ("performance.md", LEVERS),
    ],
)
def test_everything_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
