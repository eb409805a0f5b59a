"""One colour scale: blue below zero and orange above, which the common kinds of colour blindness keep apart.

On a page the colours are translucent, so that zero is the theme's own background and its text stays readable.
"""

import math
from typing import NamedTuple

NEGATIVE, POSITIVE = (30, 125, 235), (240, 120, 10)
STEPS, OPACITY = 16, 0.66
Colour = tuple[float, float, float]


class Scale(NamedTuple):
    """From -limit to limit, or from 0 if nothing is negative. `clipped` if some value lies beyond."""

    limit: float
    signed: bool = True
    clipped: bool = False

    def level(self, value: float) -> int:
        """From -STEPS to STEPS. Only 0 gets 0, so that no credit is invisible."""
        return 0 if math.isnan(value) else int(math.copysign(math.ceil(min(abs(value) / self.limit, 1) * STEPS), value))

    @property
    def levels(self) -> range:
        return range(-STEPS if self.signed else 0, STEPS + 1)

    @property
    def ends(self) -> tuple[str, str]:
        below, above = ("≤ ", "≥ ") if self.clipped else ("", "")
        return f"{below}{-self.limit:.3g}" if self.signed else "0", f"{above}{self.limit:.3g}"


def on_white(level: int) -> Colour:
    red, green, blue = (1 - _opacity(level) * (1 - part / 255) for part in (POSITIVE if level > 0 else NEGATIVE))
    return red, green, blue


def in_terminal(text: str, level: int) -> str:
    """Black on the colour, whatever the terminal's theme. Level 0 is left as it is."""
    red, green, blue = (round(255 * part) for part in on_white(level))
    return f"\x1b[38;2;0;0;0;48;2;{red};{green};{blue}m{text}\x1b[0m" if level else text


def _opacity(level: int) -> float:
    return OPACITY * abs(level) / STEPS


CLASSES = {
    f"l{level}": "rgb({} {} {} / {:.3f})".format(*(POSITIVE if level > 0 else NEGATIVE), _opacity(level))
    for level in range(-STEPS, STEPS + 1)
}
