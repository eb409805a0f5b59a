"""Pages as headless Chromium shows them."""

import dataclasses
import io
import os
import re
import shutil

import numpy as np
import pytest
import torch

import credit
from credit import Rollouts
from tests.helpers import random_lists
from tests.scorers import AWKWARD, trained_tokenizer

pytestmark = pytest.mark.slow
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install Chromium, or set CHROMIUM to it."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


def opened(browser, path, theme="light"):
    page = browser.new_page(color_scheme=theme, viewport={"width": 1300, "height": 800})
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))  # a blocked load is reported here
    page.on("pageerror", lambda error: events.append(error))
    page.goto(path.as_uri())
    return page, events


def settle(page):
    page.wait_for_selector("body[aria-busy=false]")
    assert page.inner_text("#error") == ""
    return page


def explore(browser, view, folder, theme="light"):
    view.save(folder / "credit.html")
    return settle(opened(browser, folder / "credit.html", theme)[0])


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return settle(page)


def place(page):
    """The response and the position that the side panel describes."""
    return tuple(map(int, re.search(r"#(\d+), token (\d+)", settle(page).inner_text("#token")).groups()))


def listed(page):
    return [int(label.split()[0][1:]) for label in settle(page).locator(".strip button").all_inner_texts()]


def panel_values(page, kind="raw"):
    rows = page.locator(f"#layers tr:has(.{kind})").all()
    return {row.locator("button").inner_text(): float(row.locator(f".{kind}").inner_text().split()[-1]) for row in rows}


def levels(page):
    """Of the tokens of the text, read back from their colours."""
    script = "spans => spans.map(span => getComputedStyle(span).backgroundColor.match(/[\\d.]+/g).map(Number))"
    colours = page.eval_on_selector_all(".text span", script)
    return [round(opacity / 0.66 * 16) * (1 if red > blue else -1) for red, _, blue, opacity in colours]


@pytest.fixture(scope="module")
def long_comparison():
    """Two groups of 16 responses of 4,000 tokens. `spiky` is GRPO but for three tokens."""
    ids = torch.ones(32, 4000, dtype=torch.long)
    ids[2, 1234] = ids[2, 3000] = ids[20, 7] = 55

    @credit.stage("modifier")
    def spiky(rollouts, so_far):
        return so_far.advantages + 0.25 * (rollouts.response_ids == 55)

    rollouts = Rollouts.from_tensors(ids, torch.ones_like(ids), torch.arange(32.0) % 2, torch.arange(32) // 16)
    return credit.compare(rollouts, ["grpo", spiky, "rloo"])


def test_every_character_shows_as_written_on_every_screen_and_nothing_loads_or_runs(browser, tmp_path):
    texts = AWKWARD * 4
    path = tmp_path / "credit.html"
    prompts = [AWKWARD[1]] * 12 + [AWKWARD[0]] * 12
    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), prompts, texts, [0, 1] * 12)
    name = "</script><!--<script><img src=x>"
    credit.compare(rollouts.with_columns(data_source=[name] * 24), {name: "tempo"}).save(path)
    page, events = opened(browser, path)
    expected = [*AWKWARD[:-1], "esc \\x1b[2J, nul \\x00, cr \r\n and \\u202eflipped"] * 2
    for prompt in (AWKWARD[1], AWKWARD[0]):
        assert settle(page).locator(".text").all_inner_texts() == expected
        assert page.locator(".prompt").all_inner_texts() == [prompt]
        assert page.locator("#reader :not(div, span, i.break), img").count() == 0
        press(page, ".")
    assert page.locator("#layers button").first.inner_text() == name
    assert events == [path.as_uri()]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_is_readable_on_the_strongest_colours(browser, tmp_path, theme):
    from matplotlib.image import imread

    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), ["Q"] * 2, ["█ so"] * 2, [1, 0])
    page = explore(browser, credit.estimate(rollouts), tmp_path, theme)

    def luminance(colour):
        return np.where(colour > 0.04045, ((colour + 0.055) / 1.055) ** 2.4, colour / 12.92) @ [0.2126, 0.7152, 0.0722]

    read_ink = "getComputedStyle(document.querySelector('.text')).color.match(/\\d+/g).map(Number)"
    ink = page.evaluate(read_ink)
    papers = []
    for text in page.locator(".text").all():
        pixels = imread(io.BytesIO(text.locator("span").last.screenshot()))[..., :3].reshape(-1, 3)
        colours, counts = np.unique(pixels, axis=0, return_counts=True)
        papers.append(colours[counts.argmax()])
        darker, lighter = sorted([luminance(papers[-1]), luminance(np.array(ink) / 255)])
        assert (lighter + 0.05) / (darker + 0.05) > 4.5  # WCAG's contrast for body text
    assert papers[0][0] - papers[0][2] > 0.3 > -0.3 > papers[1][0] - papers[1][2], "orange, and blue"
    assert press(page, "t").evaluate(read_ink) == [255 - channel for channel in ink]


def test_the_script_colours_tokens_as_a_figure_does(browser, tmp_path):
    lists = random_lists(0, binary=False)
    rollouts = Rollouts.from_lists(**lists)[:12]
    view = credit.estimate(rollouts, "tempo").show()
    for drawn in (view, view.centred(), view.minus("entropy"), view.minus("td").centred().window(1, 4)):
        page = explore(browser, drawn, tmp_path)
        (layer,) = drawn.layers
        frame = drawn.to_frame()
        values = [value for row in listed(page) for value in frame[frame["response"] == row]["advantages"]]
        assert levels(page) == list(map(layer.scale.level, values))


def test_hover_gives_every_value_and_episodes_are_marked(browser, tmp_path):
    signals = {"entropy": [[4, 99, 1], [0, 3]], "turn": [[0, 0, 1], [0, 0]]}
    rollouts = Rollouts.from_lists([[1, 2, 3], [4, 5]], [1, 0], [0, 0], action_mask=[[1, 0, 1], [1, 1]], **signals)
    page = explore(browser, credit.estimate(rollouts, "dr_grpo | entropy_forks(top_ratio=0.75)"), tmp_path)
    assert "dr_grpo | entropy_forks(top_ratio=0.75)" in page.inner_text("#facts")
    assert page.locator(".turn").all_inner_texts() == ["[1]", "[2]", "[1]"]
    assert page.locator(".foreign, .dropped").all_inner_texts() == [" 2", " 4"]
    page.locator(".text span").last.hover()
    assert place(page) == (1, 1)
    assert panel_values(page).items() >= {"advantages": -0.5, "entropy": 3, "loss_mask": 1}.items()
    page.click("#layers button:text-is('entropy')")
    assert levels(settle(page))[2:] == [4, 0, 12]


def test_a_long_group_fits_a_screen_and_keys_and_clicks_find_its_peaks(browser, long_comparison, tmp_path):
    page = explore(browser, long_comparison, tmp_path)
    assert listed(page) == list(range(16))
    assert page.evaluate("overview.scrollHeight <= overview.clientHeight")
    assert page.locator(".text span").count() == 4000, "one response, and its text once"
    assert page.locator(".text span").first.evaluate("span => span.style.backgroundImage").count("gradient") == 3

    press(page, "d")
    assert [place(press(page, key)) for key in "nnnnp"] == [(2, 1234), (2, 3000), (20, 7), (2, 1234), (20, 7)]
    assert panel_values(page, "drawn")["spiky"] == 0.25
    assert place(press(page, "ArrowRight")) == (20, 8)
    assert place(press(page, "k", "ArrowRight")) == (19, 0)

    press(page, "d", "c", ",")
    box = page.locator("canvas").nth(2).bounding_box()
    column = int(3000.99 / 4000 * box["width"])
    page.mouse.click(box["x"] + column + 0.5, box["y"] + box["height"] / 2)
    assert place(page) == (2, 3000), "the strongest of the pixel's tokens"
    assert page.inner_text(".cursor") == " 55"
    assert page.locator("#reader").bounding_box()["y"] < page.locator(".cursor").bounding_box()["y"] < 800


def test_a_jump_far_into_many_lines_lands_in_view(browser, tmp_path):
    rollouts = Rollouts.from_lists([[1] * 5000], [1], [0], entropy=[[float(n in (2500, 4700)) for n in range(5000)]])
    tokens = tuple("\n" if position % 7 == 6 else " so" for position in range(5000))
    page = explore(browser, dataclasses.replace(rollouts, spelling=(tokens,)).show("entropy"), tmp_path)
    assert page.locator(".text").text_content() == "".join(tokens)
    for key, position in (("n", 2500), ("n", 4700), ("p", 2500)):
        assert place(press(page, key)) == (0, position)
        page.wait_for_timeout(300)  # for the sections around it to be laid out
        assert page.locator("#reader").bounding_box()["y"] < page.locator(".cursor").bounding_box()["y"] < 800


def test_search_sort_and_filters(browser, long_comparison, tmp_path):
    texts = ["so (great)", "Not great. GREAT!", "a", "bad, very bad indeed", "c", "d"]
    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), list("AAABBC"), texts, [1, 0.5, 0, 1, 1, None])
    page = explore(browser, credit.estimate(rollouts.with_columns(data_source=list("xxxyyx"))), tmp_path)
    longest_first = rollouts.response_lengths.argsort(descending=True, stable=True).tolist()
    for control, value, expected in (
        ("#sort", "reward 1", [2, 1, 0, 3, 4, 5]),
        ("#sort", "length -1", longest_first),
        ("#tied", "false", [0, 1, 2]),
        ("#source", "source y", [3, 4]),
        ("#reward-max", "0.5", [1, 2]),
        ("#length-max", "1", [2, 4, 5]),
        ("#search", "(gr", [0]),
        ("#search", "nowhere", []),
    ):
        choose = page.select_option if control in ("#sort", "#tied", "#source") else page.fill
        choose(control, value)
        assert listed(page) == expected
        choose(control, "")

    press(page, "Escape", "/").keyboard.type("eat")
    assert listed(page) == [0, 1]
    assert [place(press(page, "Enter"))[0] for _ in range(4)] == [0, 1, 1, 0]
    assert "".join(page.locator(".match").all_inner_texts()).lower().count("eat") == 3

    page = explore(browser, long_comparison, tmp_path)
    page.select_option("#sort", "disagreement -1")
    assert listed(page)[:2] == [2, 20]
    page.fill("#disagreement-min", "0.001")
    assert listed(page) == [2, 20]


def test_a_runs_report_loads_nothing_and_steps_through_training(browser, settings, tmp_path):
    run = credit.train(**settings, out=tmp_path)
    page, events = opened(browser, tmp_path / "report.html")
    assert {"reward", "step"} <= set(page.locator(".curves svg text").all_text_contents())
    explorer = settle(page.frames[1])  # embedded as in a notebook
    explorer.click("#facts")
    for step in reversed(run.steps):
        assert settle(explorer).inner_text("#step-number") == str(step)
        tokens = run.rollouts(step)[listed(explorer)[0]].tokens()[0]
        assert explorer.locator(".text").first.inner_text() == "".join(tokens)
        page.keyboard.press("[")
    assert events == [(tmp_path / "report.html").as_uri()]
