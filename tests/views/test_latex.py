"""What is exported as LaTeX compiles with pdflatex."""

import shutil
import subprocess

import pytest

import credit
from credit import Rollouts
from credit.views.tables import Bold, latex
from tests.scorers import AWKWARD, trained_tokenizer

pytestmark = pytest.mark.slow
EVERY_CHARACTER = "".join(map(chr, [*range(0x500), *range(0x2000, 0x2300), 0x4E2D, 0x1F600]))


def compile_document(folder, preamble):
    assert shutil.which("pdflatex"), "Install pdflatex, with xcolor and booktabs."
    source = rf"\documentclass{{article}}{preamble}\begin{{document}}\input{{exported}}\end{{document}}"
    (folder / "paper.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Missing character" not in (folder / "paper.log").read_text(errors="replace")


@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs}\usepackage[T1]{fontenc}"])
def test_a_table_of_any_text_compiles(tmp_path, preamble):
    pieces = [EVERY_CHARACTER[start : start + 40] for start in range(0, len(EVERY_CHARACTER), 40)]
    cells = [["[name]", "*"], *([piece, Bold(piece)] for piece in [*AWKWARD, *pieces])]
    (tmp_path / "exported.tex").write_text(latex(cells, [AWKWARD[-1]]), encoding="utf-8")
    compile_document(tmp_path, preamble)


@pytest.mark.parametrize("estimators", [["grpo"], {"a_b$": "grpo", "}\n": "tempo"}])
def test_a_heat_map_of_any_text_compiles(tmp_path, estimators):
    texts = [*AWKWARD, EVERY_CHARACTER, "\n\n", ""]
    rewards = [number % 2 for number in range(len(texts))]
    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), ["".join(AWKWARD)] * len(texts), texts, rewards)
    view = credit.compare(rollouts, estimators)
    assert view.pages == 1
    view.save(tmp_path / "exported.tex")
    compile_document(tmp_path, r"\usepackage{xcolor}")
