"""Text and heat maps as LaTeX that pdfLaTeX compiles, whatever characters they hold."""

# ruff: noqa: RUF001

import unicodedata
from collections.abc import Sequence

from credit.views.cells import Cell, Legend, Response
from credit.views.palette import on_white
from credit.views.view import mark_line_breaks

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after a line's end they would be its argument
    "`": "{`}",
    "\t": r"\ensuremath{\rightarrow}",
    "\xa0": "~",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_MATHS = {
    "±": "pm",
    "×": "times",
    "÷": "div",
    "·": "cdot",
    "≤": "leq",
    "≥": "geq",
    "≠": "neq",
    "≈": "approx",
    "∞": "infty",
    "√": "surd",
    "∈": "in",
    "→": "rightarrow",
    "⇒": "Rightarrow",
    "↵": "hookleftarrow",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
# What LaTeX's default fonts have: these characters, and ASCII letters with one of these accents.
_AS_THEY_ARE = "ßæÆøØœŒłŁ‘’“”–—…°£€²³½¼¾¿¡"
_ACCENTED = "àáâãäåçèéêëìíîïñòóôõöùúûüýÿćčěğńňřśšşůźżž"
_MACROS = r"""\setlength{\fboxsep}{0pt}\setlength{\parindent}{0pt}\raggedright\ttfamily\small
\def\creditbox#1#2{\colorbox[rgb]{#1}{\strut#2}\allowbreak}
\def\creditbar#1{\hbox{\color[rgb]{#1}\rule{\wd0}{2.5pt}}\kern0.5pt}
\def\creditbars#1#2{\leavevmode\sbox0{\strut#1}\vtop{\offinterlineskip\copy0 #2\kern2pt}\allowbreak}"""


def escape_latex(text: str) -> str:
    """A character that LaTeX's default fonts lack is written as its code point, such as [U+4E2D]."""
    return "".join(map(_escape_character, text))


def heat_map_latex(
    responses: Sequence[Response], names: Sequence[str], legends: Sequence[Legend], notes: Sequence[str]
) -> str:
    """One layer colours the text; several are bars under it. The notes are comments."""
    lines = [r"% Needs \usepackage{xcolor}.", *(f"% {mark_line_breaks(note)}" for note in notes)]
    lines += [r"\begingroup", _MACROS, *map(_legend, legends)]
    if len(names) > 1:
        lines.append(_small_print(f"Bars, from the top: {', '.join(names)}"))
    for response in responses:
        if response.prompt:
            prompt = escape_latex(mark_line_breaks(response.prompt))
            lines.append(rf"\medskip{{\rmfamily\bfseries {prompt}\par}}")
        lines.append(rf"\smallskip{_small_print(response.heading)}")
        lines += [f"{_cell(cell)}%" for cell in response.cells]
        lines.append(r"\par")
    return "\n".join([*lines, r"\endgroup", ""])


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character in _MATHS:
        return rf"\ensuremath{{\{_MATHS[character]}}}"
    if character in _GREEK:
        letter = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return rf"\ensuremath{{\{letter.title() if character.isupper() else letter}}}"
    if character.isascii() or character in _AS_THEY_ARE or character in _ACCENTED + _ACCENTED.upper():
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _cell(cell: Cell) -> str:
    parts = mark_line_breaks(cell.text, "\n").split("\n")
    boxes = []
    for part in parts:
        text = escape_latex(part).replace(" ", r"\ ")
        if not cell.is_action:
            text = rf"\textcolor[gray]{{0.4}}{{\itshape {text}}}"
        colours = [_colour(cell.strongest_level(layer)) for layer in range(len(cell.levels))]
        if not part:
            boxes.append("")
        elif len(colours) == 1:
            boxes.append(rf"\creditbox{{{colours[0]}}}{{{text}}}")
        else:
            bars = "".join(rf"\creditbar{{{colour}}}" for colour in colours)
            boxes.append(rf"\creditbars{{{text}}}{{{bars}}}")
    return r"\par".join(boxes)


def _legend(legend: Legend) -> str:
    scale = legend.scale
    bar = "".join(rf"\textcolor[rgb]{{{_colour(level)}}}{{\rule{{2pt}}{{6pt}}}}" for level in scale.levels)
    label = escape_latex(mark_line_breaks(f"{scale.high_label} {legend.name}"))
    return rf"{{\rmfamily\footnotesize {escape_latex(scale.low_label)} {bar} {label}\par}}"


def _small_print(text: str) -> str:
    return rf"{{\rmfamily\footnotesize {escape_latex(mark_line_breaks(text))}\par}}"


def _colour(level: int) -> str:
    return ",".join(f"{channel:.2f}" for channel in on_white(level))
