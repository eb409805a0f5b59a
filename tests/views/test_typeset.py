import credit
from credit import Rollouts
from tests.scorers import trained_tokenizer


def test_a_figure_keeps_every_character_inside_its_frame():
    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), ["so " * 60], ["great " * 50 + "\n" + "x" * 250], [1])
    figure = credit.compare(rollouts, ["grpo", "rloo"]).figure()
    figure.set_dpi(600)
    figure.draw_without_rendering()
    texts = figure.axes[0].texts
    assert "".join(text.get_text() for text in texts).count("x") == 500
    assert all(
        figure.bbox.padded(10).fully_contains(*corner) for t in texts for corner in t.get_window_extent().corners()
    )
