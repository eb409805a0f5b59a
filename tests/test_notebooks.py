import json
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs_from_top_to_bottom_and_draws(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JUPYTER_PATH", f"{sys.prefix}/share/jupyter")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=1200)
    shows_a_view = False
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        outputs = [output.get("data", {}) for output in cell.outputs]
        num_images = sum("image/png" in data for data in outputs)
        assert num_images == (1 if cell.source.endswith(".figure()") else 0)
        shows_a_view |= any('class="tc ' in data.get("text/html", "") for data in outputs)
    assert shows_a_view


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_keeps_small_outputs(path):
    outputs = [output for cell in json.loads(path.read_text())["cells"] for output in cell.get("outputs", [])]
    assert any("image/png" in output["data"] for output in outputs), "Run: python -m experiments.notebook_outputs"
    assert path.stat().st_size < 500_000
