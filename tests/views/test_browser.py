"""Pages as headless Chromium shows them."""

import io
import os
import shutil

import numpy as np
import pytest

import credit
from credit import Rollouts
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
    page = browser.new_page(color_scheme=theme)
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))  # a blocked load is reported here
    page.on("pageerror", lambda error: events.append(error))
    page.goto(path.as_uri())
    return page, events


def test_every_character_shows_as_written_on_every_page_and_nothing_loads_or_runs(browser, tmp_path):
    texts = AWKWARD * 4
    path = tmp_path / "credit.html"
    prompts = [AWKWARD[1]] * 12 + [AWKWARD[0]] * 12
    credit.estimate(Rollouts.from_texts(trained_tokenizer("bytes"), prompts, texts, [0, 1] * 12), "tempo").save(path)
    page, events = opened(browser, path)
    expected = [*AWKWARD[:-1], "esc \\x1b[2J, nul \\x00, cr \r\n and \\u202eflipped"] * 2
    for prompt in (AWKWARD[1], AWKWARD[0]):
        assert page.locator(".text").all_inner_texts() == expected
        assert page.locator(".prompt").all_inner_texts() == [prompt]
        assert page.locator(".responses :not(div, span, i.break)").count() == 0
        page.click("#on")
    assert page.title() == "Credit"
    assert events == [path.as_uri()]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_is_readable_on_the_strongest_colours(browser, tmp_path, theme):
    from matplotlib.image import imread

    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), ["Q"] * 2, ["█ so"] * 2, [1, 0])
    credit.estimate(rollouts).save(tmp_path / "credit.html")
    page, _ = opened(browser, tmp_path / "credit.html", theme)

    def luminance(colour):
        return np.where(colour > 0.04045, ((colour + 0.055) / 1.055) ** 2.4, colour / 12.92) @ [0.2126, 0.7152, 0.0722]

    ink = page.evaluate("getComputedStyle(document.querySelector('.text')).color.match(/\\d+/g).map(Number)")
    papers = []
    for level in ("l16", "l-16"):
        pixels = imread(io.BytesIO(page.locator(f".text span.{level}").last.screenshot()))[..., :3].reshape(-1, 3)
        colours, counts = np.unique(pixels, axis=0, return_counts=True)
        papers.append(colours[counts.argmax()])
        darker, lighter = sorted([luminance(papers[-1]), luminance(np.array(ink) / 255)])
        assert (lighter + 0.05) / (darker + 0.05) > 4.5  # WCAG's contrast for body text
    assert papers[0][0] - papers[0][2] > 0.3 > -0.3 > papers[1][0] - papers[1][2], "orange, and blue"


def test_a_runs_report_loads_nothing(browser, settings, tmp_path):
    credit.train(**settings, out=tmp_path)
    page, events = opened(browser, tmp_path / "report.html")
    assert page.locator("h3").all_inner_texts() == ["Step 1", "Step 3"]
    assert page.locator("svg polyline").first.bounding_box()["width"] > 100
    assert events == [(tmp_path / "report.html").as_uri()]
