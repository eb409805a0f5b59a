import re

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import credit
from credit import CreditError, Rollouts
from tests.helpers import random_lists
from tests.scorers import trained_tokenizer


def test_a_figure_keeps_every_character_inside_its_frame():
    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), ["so " * 60], ["great " * 50 + "\n" + "x" * 250], [1])
    figure = credit.compare(rollouts, ["grpo", "rloo"]).figure()
    figure.set_dpi(600)
    figure.draw_without_rendering()
    texts = figure.axes[0].texts
    assert [text.get_text() for text in texts].count("x") == 250
    assert all(
        figure.bbox.padded(10).fully_contains(*corner) for t in texts for corner in t.get_window_extent().corners()
    )


@pytest.mark.parametrize("estimators", [["grpo"], ["grpo", "rloo", "tempo"]])
def test_a_figure_keeps_to_a_page_and_counts_what_it_leaves_out(estimators):
    rollouts = Rollouts.from_lists([[777] * 400] * 16, [0, 1] * 8, [0] * 16)
    figure = credit.compare(rollouts, estimators).figure()
    texts = [text.get_text() for text in figure.axes[0].texts]
    cut_tokens = sum(map(int, re.findall(r"… (\d+) more tokens", "".join(texts))))
    cut_responses = int(re.search(r"… (\d+) more responses", "".join(texts))[1])
    assert texts.count(" 777") + cut_tokens + 400 * cut_responses == 16 * 400
    assert figure.get_figheight() <= 9


def test_every_figure_takes_a_width_a_font_size_and_axes(tmp_path):
    rollouts = Rollouts.from_lists(**random_lists(0))
    compared = credit.compare(rollouts, ["grpo", "tempo"])
    result = compared.credits["tempo"]
    questions = (result.top_tokens(), result.against("entropy"), compared.disagreements())
    for view in (compared, result.plot(), rollouts.tree(), *questions):
        view.save(tmp_path / "figure.png", width=3.25, font_size=7)
        assert imread(tmp_path / "figure.png").shape[1] == 650
        figure = Figure(figsize=(12, 8))
        left, right = figure.subplots(1, 2)
        assert view.figure(ax=right, font_size=6) is figure
        assert right.has_data()
        assert not left.has_data()
        assert max(text.get_size() for text in right.texts or [right.xaxis.label]) <= 6
    for options, message in (
        ({"ax": right}, "2 panels, but ax= has 1"),
        ({"ax": [left, right], "width": 3}, "Drop width"),
        ({"width": 800}, "inches"),
    ):
        with pytest.raises(CreditError, match=message):
            result.plot("td", "entropy").figure(**options)
