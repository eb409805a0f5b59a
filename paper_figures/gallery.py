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

HERE, FORMAT_VERSION = Path(__file__).parent, 1
logger = logging.getLogger("credit")


def make(recompute: Sequence[str], out: str | None, runs: str | None, swaps: Mapping[str, Any]) -> Path:
    """`swaps` holds the fields of `Source`. With `out` and `recompute`, only the recomputed figures are drawn."""
    names, folder = NAMES if "all" in recompute else recompute, Path(out).expanduser() if out else HERE
    for name in set(names) - set(NAMES):
        raise unknown("figure", name, [*NAMES, "all"])
    require(names or not (runs or any(swaps.values())), "These options act on --recompute NAME. Name a figure.")
    require(
        out or not any(value for key, value in swaps.items() if key != "data"),
        "Another model, size or setting makes other figures than the gallery's. Say where they go: --out DIR.",
    )
    scripts = {name: import_module(f"paper_figures.{name}") for name in NAMES}
    if names:
        from paper_figures.source import Source

        with tempfile.TemporaryDirectory() as scratch:
            source = Source(Path(runs or scratch).expanduser(), **swaps)
            if any(getattr(scripts[name], "READS_GSM8K", False) for name in names):
                source.gsm8k  # noqa: B018  first, since the hub may be out of reach
            for name in names:
                started = time.perf_counter()
                data = {"format_version": FORMAT_VERSION, **_rounded(scripts[name].compute(source))}
                _write(folder / "data" / f"{name}.json", json.dumps(data, separators=(",", ":")) + "\n")
                logger.info("Computed %s in %.0f s", name, time.perf_counter() - started)
    findings = {}
    for name, script in scripts.items():
        if (file := (folder if names else HERE) / "data" / f"{name}.json").exists():
            with wrap_errors(f"Cannot draw {file}", f"Make it again with --recompute {name}."):
                data = json.loads(file.read_text(encoding="utf-8"))
                require(data["format_version"] <= FORMAT_VERSION, f"Upgrade token-credit to read {file}.")
                findings[name] = script.judge(data)
                _save(script, data, folder / "images" / name)
    _write(folder / "README.md", page(findings))
    return folder / "README.md"


def page(findings: Mapping[str, Finding]) -> str:
    lines = [(HERE / "preface.md").read_text(encoding="utf-8"), "| Figure | Verdict |", "|---|---|"]
    lines += [f"| [{name}](#{name}) | {finding.verdict} |" for name, finding in findings.items()]
    for paper, names in PAPERS.items():
        lines += ["", f"## {paper}"] * any(name in findings for name in names)
        for name in (name for name in names if name in findings):
            headings = ("The paper", "Our scale", "Measured", "Verdict")
            lines += ["", f"### {name}", "", f"[![{name}](images/{name}.png)](images/{name}.pdf)", ""]
            lines += [f"- **{heading}:** {text}" for heading, text in zip(headings, findings[name], strict=True)]
    return "\n".join(lines) + "\n"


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
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
