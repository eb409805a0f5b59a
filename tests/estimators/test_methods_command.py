"""`credit methods`, which lists the stages' and recipes' own descriptions."""

from credit.cli import main
from credit.cli.methods import methods
from tests.helpers import (
    ROOT,
)


def test_credit_methods_filters_and_explains(capsys):
    def names(**filters):
        return {method.name for method in methods(**filters)}

    assert names(kind="outcome", needs="entropy") == {"grpo_s"}
    assert {"grpo", "tempo"} <= names(needs="nothing")
    assert {"gae", "rto"} <= names(needs="critic")
    levels = {name: methods(name)[0].level for name in ("tempo", "grpo", "rl_zvp", "thr", "probe")}
    assert list(levels.values()) == ["authors", "implementation", "follows", "summary", "ours"]
    assert main(["methods", "hapo"]) == 0
    shown = capsys.readouterr().out
    assert "objective=hapo dual_clip=10" in shown
    assert "loses the sign of h" in shown
    assert main(["methods", "--evidence", "author"]) == 1
    assert "Did you mean 'authors'" in capsys.readouterr().err


def test_the_docs_table_is_the_registry(capsys):
    assert main(["methods", "--markdown"]) == 0
    assert capsys.readouterr().out in (ROOT / "docs/methods.md").read_text(), "Paste in: credit methods --markdown"
