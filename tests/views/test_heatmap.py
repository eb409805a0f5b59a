"""What a heat map says. How it looks in a browser is in test_browser.py."""

import re

import pytest

import credit
from credit import CreditError, Rollouts
from credit.views import explorer, heatmap
from tests.helpers import random_lists, seeds
from tests.views.helpers import explorer_content


def numbers_in(html):
    return explorer_content(html)["batches"][0]["responses"]["number"]


def test_scales_end_at_the_largest_action_or_at_the_limit():
    rollouts = Rollouts.from_lists(
        [[1, 2, 3], [4, 5]], [1, 0], [0, 0], action_mask=[[1, 0, 1], [1, 1]], entropy=[[4, 99, 1], [0, 3]]
    )
    result = credit.estimate(rollouts, "dr_grpo | entropy_forks(top_ratio=0.75)")
    for view, expected in (
        (result.show("entropy"), [16, 4, 0, 12]),
        (rollouts.show("entropy", limit=2), [16, 8, 0, 16]),
    ):
        (layer,) = view.layers
        assert [layer.scale.level(value) for value in (4, 1, 0, 3)] == expected
    assert "≥ 2" in str(view)
    with pytest.raises(CreditError, match="Did you mean 'entropy'"):
        result.show("entrop")


@pytest.mark.parametrize("length", [3, 50, 5000])
def test_one_outlier_cannot_bleach_the_rest(length):
    rollouts = Rollouts.from_lists([[1] * length], [1], [0], entropy=[[1e6] + [1.0] * (length - 1)])
    (layer,) = rollouts.show("entropy").layers
    assert (layer.scale.level(1.0), layer.scale.high_label) == (8, "≥ 2")


@seeds
def test_centred_values_and_differences_in_a_window(seed):
    compared = credit.compare(Rollouts.from_lists(**random_lists(seed, gaps=True)), ["grpo", "tempo"])
    raw = compared.to_frame().query("action")
    added = raw["tempo"] - raw["grpo"]
    expected = (added - added.groupby(raw["response"]).transform("mean"))[raw["position"].between(1, 2)]
    drawn = compared.minus("grpo").centred().window(1, 3).to_frame().query("action")
    assert drawn["tempo"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    assert "grpo" not in drawn
    assert not compared.centred().to_frame()["grpo"].any(), "exactly 0, or rounding error would fill the scale"


def test_a_window_shows_its_tokens_alone_and_says_so():
    result = credit.estimate(Rollouts.from_lists([[11, 12, 13, 14], [11]], [1, 0], [0, 0]))
    for text in (str(result.show().window(1, 3)), result.show().window(1, 3).latex()):
        assert re.findall(r" (1\d)\b", text) == ["12", "13"]
        assert "tokens 1 to 2 of 4" in text
    assert result.plot().window(1, 3).to_frame()["token"].tolist() == [" 12", " 13"]
    assert result.rollouts.tree().window(1, 3).to_frame()["text"].tolist()[1:] == ["", " 12 13"]
    for start, stop, message in ((2, 2, "start < stop"), (-1, 2, "0 <="), (0.5, 2, "whole"), (4, 9, "has 4 tokens")):
        with pytest.raises(CreditError, match=message):
            result.show().window(start, stop)


@seeds
def test_the_explorer_holds_every_value_exactly(seed, monkeypatch):
    monkeypatch.setattr(explorer, "_BLOCK_TOKENS", 10)
    rollouts = Rollouts.from_lists(**random_lists(seed, gaps=True, shortest=0))
    compared = credit.compare(rollouts, ["grpo", "tempo"])
    (batch,) = explorer_content(compared.html())["batches"]
    rows = batch["responses"]["number"]
    tempo = compared.credits["tempo"][rows]
    assert sorted(rows) == list(range(len(rollouts)))
    assert batch["tokens"] == tempo.rollouts.tokens()
    for name, own_name in (("tempo", "advantages"), ("tempo: td", "td"), ("entropy", "entropy")):
        assert batch["values"][name] == tempo.rollouts.unpad(tempo.per_token()[own_name].float())


def test_a_large_batch_shows_a_page_of_whole_groups(monkeypatch):
    rollouts = Rollouts.from_lists([[7] * 10] * 600, [0, 1, 1] * 200, list(range(100)) * 6)
    view = credit.estimate(rollouts).show()
    assert view.pages == 50
    second_page = [group + 100 * n for group in (2, 3) for n in range(6)]
    assert re.findall(r"#(\d+)  reward", str(view.page(2))) == list(map(str, second_page))
    assert len(view.to_frame()) == 6000
    assert numbers_in(view.only([7, 3]).html()) == [7, 3]
    monkeypatch.setattr(heatmap, "NOTEBOOK_TOKENS", 200)
    assert numbers_in(view.page(2)._repr_html_()) == second_page
    assert "12 of 600 responses" in view.page(2)._repr_html_()
    monkeypatch.setattr(heatmap, "PAGE_TOKENS", 25)
    assert credit.estimate(rollouts).show().pages == 300
    monkeypatch.setattr(explorer, "MAX_TOKENS", 5999)
    with pytest.raises(CreditError, match="over the limit"):
        view.html()


@pytest.mark.parametrize("rewards", [[None, None], [1, 1]])
def test_a_batch_with_nothing_in_it_still_draws(rewards, tmp_path):
    rollouts = Rollouts.from_lists([[], []], rewards, [0, 0])
    for view in (credit.estimate(rollouts).show(), credit.compare(rollouts, ["grpo", "rloo"])):
        assert "#1" in str(view)
        assert numbers_in(view.html()) == [0, 1]
        assert view.to_frame().empty
        view.save(tmp_path / "empty.png")
