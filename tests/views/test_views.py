"""What each view says. How a page looks in a browser is in test_browser.py."""

import math
import re
from html.parser import HTMLParser

import pytest
import torch

import credit
from credit import CreditError, Rollouts
from credit.views import heatmap
from credit.views.comparison import agreement
from tests.helpers import random_lists, seeds
from tests.scorers import AWKWARD, FAMILIES, trained_tokenizer

ANSI = re.compile(r"\x1b\[[\d;]*m")


def awkward(family="bytes"):
    count = len(AWKWARD)
    return Rollouts.from_texts(trained_tokenizer(family), [AWKWARD[0]] * count, AWKWARD, [n % 2 for n in range(count)])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def spans(self):
        return [attributes for tag, attributes in self.tags if tag == "span" and "title" in attributes]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_join_to_the_text_as_it_was_written_whatever_the_tokenizer_loses(family):
    assert list(map("".join, awkward(family).tokens())) == AWKWARD


@pytest.mark.parametrize("family", ["bytes", "metaspace"])
def test_sampled_ids_are_spelt_with_their_special_tokens_and_survive_saving(family, tmp_path):
    tokenizer = trained_tokenizer(family)
    ids = [[*tokenizer(text, add_special_tokens=False)["input_ids"], 1] for text in (" so great", " a😀 中")]
    rollouts = Rollouts.from_lists(ids, [0, 1], [0, 0], [tokenizer("The")["input_ids"]] * 2).with_tokenizer(tokenizer)
    assert list(map("".join, rollouts.tokens())) == [" so great<eos>", " a😀 中<eos>"]
    assert list(map(len, rollouts.tokens())) == list(map(len, ids))
    rollouts.save(tmp_path / "saved.parquet")
    assert Rollouts.load(tmp_path / "saved.parquet")[1].tokens() == rollouts.tokens()[1:]
    with pytest.raises(CreditError, match="another tokenizer"):
        Rollouts.load(tmp_path / "saved.parquet", trained_tokenizer("wordpiece"))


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


def test_markup_makes_no_elements_and_a_terminal_gets_no_commands():
    rollouts = awkward()
    comparison = credit.compare(rollouts, {"<b>one</b>": "grpo", "two\x1b[2J": "tempo"})
    for view in (credit.estimate(rollouts).show(), comparison, rollouts.tree(), credit.estimate(rollouts).plot()):
        assert not {"script", "img", "think", "a"} & {tag for tag, _ in Page(view.html()).tags}
        assert "<b>one" not in view.html()
        assert not re.search("[\x00-\x08\x0b-\x1f\u202e]", ANSI.sub("", str(view)))
    assert AWKWARD[0] in ANSI.sub("", str(credit.estimate(rollouts).show()))


def test_dollar_signs_and_backslashes_survive_in_figures(tmp_path):
    import matplotlib

    text = r"$\frac{1$ costs $5 \\ a_b^c \$"
    rollouts = Rollouts.from_texts(trained_tokenizer("wordpiece"), [text] * 2, [text, "x"], [1, 0])
    whole = Rollouts(**vars(rollouts) | {"spelling": ((text, *[""] * (len(rollouts.tokens()[0]) - 1)), ("x",))})
    for view in (credit.estimate(whole).show(), credit.estimate(whole).plot(), whole.tree()):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            view.save(tmp_path / "figure.svg")
        assert text[:23] in (tmp_path / "figure.svg").read_text()
    for suffix, start in ((".pdf", b"%PDF"), (".png", b"\x89PNG")):
        credit.estimate(rollouts).save(tmp_path / f"figure{suffix}")
        assert (tmp_path / f"figure{suffix}").read_bytes().startswith(start)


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


def test_the_frame_has_a_row_a_token():
    rollouts = Rollouts.from_lists(**random_lists(0, gaps=True, shortest=0))
    result = credit.estimate(rollouts, "tempo")
    frame = result.to_frame()
    assert len(frame) == rollouts.response_lengths.sum()
    for name, values in (
        ("advantages", result.advantages),
        ("td", result.details["td"]),
        ("token_id", rollouts.response_ids),
    ):
        assert frame[name].tolist() == values[frame["response"].tolist(), frame["position"].tolist()].tolist()
    drawn = result.plot("td", "entropy", response=2).to_frame()
    assert drawn[drawn["name"] == "td"]["value"].tolist() == result.details["td"][2][rollouts.action_mask[2]].tolist()


@seeds
def test_the_tree_holds_tempos_values(seed):
    rollouts = Rollouts.from_lists(**random_lists(seed, binary=False))
    details, nodes = credit.estimate(rollouts, "tempo").details, rollouts.tree(group=2).to_frame()
    for node in nodes[1:].itertuples():
        for row in node.responses:
            assert float(details["prefix_value"][row, node.start]) == pytest.approx(node.value, abs=1e-5)
            assert float(details["td"][row, node.start]) == pytest.approx(node.change, abs=1e-5)
    for row in nodes["responses"][0]:
        path = [node.text for node in nodes[1:].itertuples() if row in node.responses]
        assert "".join(path) == "".join(rollouts.tokens()[row])


def test_agreement():
    from scipy.stats import pearsonr

    first, second = torch.tensor([[5.0, -4, 0, 1, 1, 1, 1, 1, 1, -1], [9.0, 1, 2, 0, 1, 1, 1, 1, 1, 1]]).double()
    expected = {"correlation": pearsonr(first, second)[0], "sign_agreement": 6 / 8, "top_overlap": 1 / 2}
    assert agreement(first, second) == pytest.approx(expected)
    flat = agreement(first, torch.ones(10).double())
    assert math.isnan(flat["correlation"])
    assert flat["top_overlap"] == pytest.approx(0.2), "a flat estimator overlaps by chance"


def test_compare_tabulates_and_checks_everything_first():
    rollouts, calls = Rollouts.from_lists(**random_lists(0)), []

    @credit.stage("modifier")
    def flipped(rollouts, so_far):
        calls.append(1)
        return -so_far.advantages

    with pytest.raises(CreditError, match="thr reads a model"):
        credit.compare(rollouts, [flipped, "thr"])
    assert not calls
    compared = credit.compare(rollouts, ["grpo", flipped, "entropy_forks", credit.estimate(rollouts)])
    assert compared.table.loc["flipped"].tolist()[:3] == pytest.approx([-1, 0, 1])
    assert compared.table.loc["given"].tolist()[:3] == pytest.approx([1, 1, 1])
    assert compared.table.loc["entropy_forks", "sparsity"] == pytest.approx(0.8, abs=0.02)
    assert len(compared.pairs) == 6
    assert compared.to_frame()["flipped"].tolist() == (-compared.to_frame()["grpo"]).tolist()
    for estimators, message in (
        ("grpo", "as a list"),
        (["grpo"] * 2, "one name"),
        ([credit.estimate(rollouts[:3])], "other"),
    ):
        with pytest.raises(CreditError, match=message):
            credit.compare(rollouts, estimators)


@pytest.mark.parametrize("rewards", [[None, None], [1, 1]])
def test_a_batch_with_nothing_in_it_still_draws(rewards, tmp_path):
    rollouts = Rollouts.from_lists([[], []], rewards, [0, 0])
    for view in (credit.estimate(rollouts).show(), credit.compare(rollouts, ["grpo", "rloo"])):
        assert "#1" in str(view)
        assert "#1" in view.html()
        assert view.to_frame().empty
        view.save(tmp_path / "empty.png")
