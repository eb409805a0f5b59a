"""The gallery's page, in Markdown."""

from collections.abc import Mapping

from credit.paper_figures import PAPERS
from credit.paper_figures.claims import RULES, Finding
from credit.views.tables import escape_markdown, markdown


def page(findings: Mapping[str, Finding], method: str = "") -> str:
    """`method` follows the opening table, and says how the figures were made."""
    summary = [["Claim", "Model", "Effect", "Verdict"]]
    for finding in findings.values():
        for result in finding.results[: finding.main_results]:
            summary.append([result.claim, finding.model, result.effect, result.verdict])
    parts = ["# The papers' figures, at our size" if method else "# The papers' figures"]
    if len(summary) > 1:
        parts += [markdown(summary, []), RULES]
    parts.append(method)
    for paper, names in PAPERS.items():
        drawn = [name for name in names if name in findings]
        if drawn:
            parts += [f"## {paper}", *(_entry(name, findings[name]) for name in drawn)]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _entry(name: str, finding: Finding) -> str:
    lines = [
        f"### {name}",
        "",
        f"[![{name}](images/{name}.png)](images/{name}.pdf)",
        "",
        f"- **The paper:** {finding.paper}",
        f"- **Here:** {escape_markdown(f'{finding.model}; {finding.scale}')}",
    ]
    if finding.remark:
        lines.append(f"- {finding.remark}")
    if finding.results:
        rows = [["Claim", "Effect", "Smallest that matters", "Verdict"], *map(list, finding.results)]
        lines += ["", markdown(rows, [])]
    else:
        lines.append("- This is one example, so it has no verdict.")
    return "\n".join(lines)
