"""`credit figures`: recomputes data, redraws every figure that has some, and writes the gallery."""

import json
import logging
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import matplotlib

from credit.core.errors import require, unknown, wrap_errors
from credit.core.files import atomic
from paper_figures import NAMES, PAPERS
from paper_figures.common import STYLE, Data, Finding

HERE = Path(__file__).parent
FORMAT_VERSION = 1
logger = logging.getLogger("credit")


def make(recompute: Sequence[str], out: str | None, runs: str | None, overrides: Mapping[str, Any]) -> Path:
    """`overrides` holds the fields of `Source`. With `out` and `recompute`, only the recomputed figures are drawn."""
    names = NAMES if "all" in recompute else recompute
    folder = Path(out).expanduser() if out else HERE
    for name in names:
        if name not in NAMES:
            raise unknown("figure", name, [*NAMES, "all"])
    has_options = runs or any(overrides.values())
    require(names or not has_options, "These options act on --recompute NAME. Name a figure.")
    changes_the_figures = any(value for key, value in overrides.items() if key != "data")
    require(
        out or not changes_the_figures,
        "Another model, size or setting makes other figures than the gallery's. Say where they go: --out DIR.",
    )

    if names:
        _recompute(names, folder / "data", runs, overrides)
    data_folder = (folder if names else HERE) / "data"
    findings = {}
    for name in NAMES:
        file = data_folder / f"{name}.json"
        if not file.exists():
            continue
        script = _script(name)
        with wrap_errors(f"Cannot draw {file}", f"Make it again with --recompute {name}."):
            data = json.loads(file.read_text(encoding="utf-8"))
            require(data["format_version"] <= FORMAT_VERSION, f"Upgrade token-credit to read {file}.")
            findings[name] = script.judge(data)
            _save(script, data, folder / "images" / name)
    _write(folder / "README.md", page(findings))
    return folder / "README.md"


def page(findings: Mapping[str, Finding]) -> str:
    """The gallery, in Markdown."""
    lines = [(HERE / "preface.md").read_text(encoding="utf-8"), "| Figure | Verdict |", "|---|---|"]
    lines += [f"| [{name}](#{name}) | {finding.verdict} |" for name, finding in findings.items()]
    for paper, names in PAPERS.items():
        drawn = [name for name in names if name in findings]
        if drawn:
            lines += ["", f"## {paper}"]
        for name in drawn:
            finding = findings[name]
            lines += [
                "",
                f"### {name}",
                "",
                f"[![{name}](images/{name}.png)](images/{name}.pdf)",
                "",
                f"- **The paper:** {finding.claim}",
                f"- **Our scale:** {finding.our_scale}",
                f"- **Measured:** {finding.measured}",
                f"- **Verdict:** {finding.verdict}",
            ]
    return "\n".join(lines) + "\n"


def _script(name: str) -> Any:
    return import_module(f"paper_figures.{name}")


def _recompute(names: Sequence[str], data_folder: Path, runs: str | None, overrides: Mapping[str, Any]) -> None:
    from paper_figures.source import Source

    with tempfile.TemporaryDirectory() as scratch:
        source = Source(Path(runs or scratch).expanduser(), **overrides)
        if any(getattr(_script(name), "READS_GSM8K", False) for name in names):
            source.gsm8k  # noqa: B018  first, since the hub may be out of reach
        for name in names:
            started = time.perf_counter()
            data = {"format_version": FORMAT_VERSION, **_rounded(_script(name).compute(source))}
            _write(data_folder / f"{name}.json", json.dumps(data, separators=(",", ":")) + "\n")
            logger.info("Computed %s in %.0f s", name, time.perf_counter() - started)


def _save(script: Any, data: Data, stem: Path) -> None:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = script.draw(data)
        for form, metadata in (("png", {}), ("pdf", {"CreationDate": None})):  # undated, so that a redraw is the same
            with atomic(stem.with_suffix(f".{form}")) as draft:
                figure.savefig(draft, format=form, dpi=130, bbox_inches="tight", metadata=metadata)


def _write(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _rounded(value: Any) -> Any:
    """Plain lists and dicts, to four significant digits."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
