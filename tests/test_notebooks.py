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
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        shown = [output.get("data", {}) for output in cell.outputs]
        assert sum("image/png" in data for data in shown) == cell.source.endswith(".figure()")
    assert any(
        'class="tc ' in output.get("data", {}).get("text/html", "")
        for c in notebook.cells
        for output in c.get("outputs", ())
    )
