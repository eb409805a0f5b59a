"""`View`: the base class of everything that is drawn, as HTML, terminal text, a figure or a DataFrame."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from credit.core.errors import unknown
from credit.core.files import atomic
from credit.views.palette import CSS_COLOURS

DRAWINGS = (".html", ".pdf", ".png", ".svg")
# Control characters, which a terminal would obey and a page would hide; and those that reverse the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# For characters that DejaVu lacks.
_FALLBACK_FONTS = re.compile(
    r"Noto Sans (Mono )?CJK SC|WenQuanYi Micro Hei Mono|PingFang SC|Microsoft YaHei|Noto Emoji|Segoe UI Emoji"
)


class View:
    """Draws itself in a notebook. `print` shows it in colour in a terminal."""

    title = "Credit"

    def to_frame(self) -> Any:
        """The numbers, as a tidy pandas DataFrame."""
        raise NotImplementedError

    def figure(self) -> Any:
        """A matplotlib figure."""
        raise NotImplementedError

    def fragment(self) -> Markup:
        """HTML to embed in a notebook or a page."""
        raise NotImplementedError

    def html(self) -> str:
        """A whole page, which loads nothing else."""
        return document(self.title, self.fragment())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write .html, .pdf, .png or .svg."""
        suffix = Path(path).suffix.lower()
        if suffix not in DRAWINGS:
            raise unknown("kind of drawing", suffix, DRAWINGS)
        with atomic(Path(path).expanduser()) as draft:
            if suffix == ".html":
                draft.write_text(self.html(), encoding="utf-8")
            else:
                import matplotlib

                with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals refuse the default, Type 3
                    self.figure().savefig(draft, format=suffix.removeprefix("."), dpi=200, bbox_inches="tight")

    def _repr_html_(self) -> str:
        return self.fragment()


def render(template: str, **values: Any) -> Markup:
    """Fill in templates/TEMPLATE.html. Every value is escaped, unless it is already `Markup`."""
    page = _environment().get_template(f"{template}.html").render(**values)
    return Markup(page.replace("\r", "&#13;"))  # a browser would read the bare character as a line break


def document(title: str, body: str) -> str:
    return str(render("document", title=title, body=body))


def printable(text: str) -> str:
    """Escape control characters as Python does. Tabs and line ends stay."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def mark_line_breaks(text: str, line_end: str = "") -> str:
    """For a terminal or a figure: printable, with a mark for each line break, and `line_end` after it."""
    return printable(text).replace("\r", "\\r").replace("\n", f"↵{line_end}")


def new_figure(width: float, height: float, **options: Any) -> Any:
    """Made through pyplot, so that a notebook can show it, and closed, so that it does so only once."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(width, height), facecolor="white", **options)
    pyplot.close(figure)
    return figure


def literal_text_options() -> dict[str, Any]:
    """Options under which matplotlib leaves dollar signs and backslashes alone, and finds more scripts if it can."""
    return {"parse_math": False, "usetex": False, "family": _fonts()}


@cache
def _fonts() -> list[str]:
    from matplotlib.font_manager import fontManager

    installed = {font.name for font in fontManager.ttflist}
    fallbacks = sorted(name for name in installed if _FALLBACK_FONTS.fullmatch(name))
    return ["DejaVu Sans Mono", "DejaVu Sans", *fallbacks]


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals["colours"] = CSS_COLOURS
    environment.filters["printable"] = printable
    return environment
