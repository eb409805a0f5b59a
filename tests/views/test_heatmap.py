"""What a heat map says. How it looks in a browser is in test_browser.py."""

import re

import pytest

import credit
from credit import CreditError, Rollouts
from credit.views import heatmap
from tests.views.helpers import Page


def test_colours_numbers_and_greyed_text():
    rollouts = Rollouts.from_lists(
        [[1, 2, 3], [4, 5]], [1, 0], [0, 0], action_mask=[[1, 0, 1], [1, 1]], entropy=[[4, 99, 1], [0, 3]]
    )
    result = credit.estimate(rollouts, "dr_grpo | entropy_forks(top_ratio=0.75)")
    assert [(span["class"], span["title"]) for span in Page(result._repr_html_()).spans()] == [
        ("l16", "token 0: 0.5"),
        ("foreign", "not written by the policy"),
        ("l16", "token 2: 0.5"),
        ("l0 dropped", "token 0: 0 (not in the loss)"),
        ("l-16", "token 1: -0.5"),
    ]
    for view, expected in (
        (result.show("entropy"), [16, 4, 0, 12]),
        (rollouts.show("entropy", limit=2), [16, 8, 0, 16]),
    ):
        assert [int(span["class"][1:]) for span in Page(view.html()).spans() if span["class"] != "foreign"] == expected
    assert "≥ 2" in view.html()
    with pytest.raises(CreditError, match="Did you mean 'entropy'"):
        result.show("entrop")


def test_a_large_batch_shows_a_page_of_whole_groups(monkeypatch):
    rollouts = Rollouts.from_lists([[7] * 10] * 600, [0, 1, 1] * 200, list(range(100)) * 6)
    view = credit.estimate(rollouts).show()
    assert view.pages == 50
    assert re.findall(r"#(\d+) reward", view.page(2)._repr_html_()) == [
        str(g + 100 * n) for g in (2, 3) for n in range(6)
    ]
    assert len(view.to_frame()) == 6000
    assert re.findall(r"#(\d+) reward", view.only([7, 3]).html()) == ["7", "3"]
    monkeypatch.setattr(heatmap, "PAGE_TOKENS", 25)
    assert credit.estimate(rollouts).show().pages == 300
    monkeypatch.setattr(heatmap, "MAX_FILE_TOKENS", 5999)
    with pytest.raises(CreditError, match="over the limit"):
        view.html()


@pytest.mark.parametrize("rewards", [[None, None], [1, 1]])
def test_a_batch_with_nothing_in_it_still_draws(rewards, tmp_path):
    rollouts = Rollouts.from_lists([[], []], rewards, [0, 0])
    for view in (credit.estimate(rollouts).show(), credit.compare(rollouts, ["grpo", "rloo"])):
        assert "#1" in str(view)
        assert "#1" in view.html()
        assert view.to_frame().empty
        view.save(tmp_path / "empty.png")
