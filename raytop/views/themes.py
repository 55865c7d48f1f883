"""What each style looks like. No meaning rests on colour alone, so `mono` loses nothing."""

from typing import Dict, NamedTuple, Sequence

from raytop.views import line
from raytop.views.line import Line

RAMP_STEPS = 5
DEFAULT = -1  # the terminal's own colour
_BLACK, _RED, _GREEN, _YELLOW, _BLUE, _MAGENTA, _CYAN, _WHITE = range(8)


class Look(NamedTuple):
    foreground: int = DEFAULT
    background: int = DEFAULT
    bold: bool = False
    reverse: bool = False
    underline: bool = False


class _Palette(NamedTuple):
    dim: int
    border: int
    accent: int
    good: int
    warn: int
    crit: int
    heading: Look
    selected: Look
    work: Sequence[int]  # low to high, for what should be high
    fill: Sequence[int]  # low to high, for what runs out


def _basic(accent: int, good: int, warn: int, crit: int) -> _Palette:
    heading, selected = Look(reverse=True), Look(_BLACK, _CYAN)
    work, fill = [good] * RAMP_STEPS, [accent] * 3 + [warn, crit]
    return _Palette(DEFAULT, accent, accent, good, warn, crit, heading, selected, work, fill)


_RICH = {
    "dark": _Palette(
        244, 240, 81, 114, 221, 203, Look(252, 237, True), Look(231, 24, True),
        (30, 36, 42, 77, 119), (61, 69, 111, 179, 203),
    ),
    "light": _Palette(
        242, 248, 25, 28, 130, 160, Look(235, 253, True), Look(16, 153, True),
        (73, 36, 35, 28, 22), (110, 68, 26, 130, 160),
    ),
    "colorblind": _Palette(
        245, 240, 117, 39, 227, 208, Look(252, 237, True), Look(231, 239, True),
        (25, 32, 39, 75, 117), (243, 246, 250, 227, 208),
    ),
    "ember": _Palette(
        245, 95, 215, 143, 220, 167, Look(223, 237, True), Look(230, 52, True),
        (94, 136, 172, 214, 222), (66, 109, 145, 175, 167),
    ),
}  # fmt: skip
_BASIC = {
    "dark": _basic(_CYAN, _GREEN, _YELLOW, _RED),
    "light": _basic(_BLUE, _GREEN, _MAGENTA, _RED),
    "colorblind": _basic(_CYAN, _CYAN, _YELLOW, _MAGENTA),
    "ember": _basic(_YELLOW, _GREEN, _YELLOW, _RED),
}
_MONO = {
    line.BOLD: Look(bold=True),
    line.WARN: Look(bold=True),
    line.CRIT: Look(bold=True),
    line.KEY: Look(bold=True),
    line.HEADING: Look(bold=True, underline=True),
    line.SORTED: Look(bold=True, reverse=True),
    line.SELECTED: Look(reverse=True),
    line.MATCH: Look(bold=True, reverse=True),
}


def looks(theme: str, colours: int) -> Dict[str, Look]:
    """For a terminal with that many colours. A style that is left out is plain."""
    if theme == "mono" or colours < 8:
        return _MONO
    palette = (_RICH if colours >= 256 else _BASIC)[theme]
    ramps = {f"work{step}": colour for step, colour in enumerate(palette.work)}
    ramps.update((f"fill{step}", colour) for step, colour in enumerate(palette.fill))
    behind = palette.selected.background if colours >= 256 else DEFAULT
    return {
        line.BOLD: Look(bold=True),
        line.DIM: Look(palette.dim),
        line.BORDER: Look(palette.border),
        line.ACCENT: Look(palette.accent),
        line.KEY: Look(palette.accent, bold=True),
        line.GOOD: Look(palette.good),
        line.WARN: Look(palette.warn),
        line.CRIT: Look(palette.crit, bold=True),
        line.HEADING: palette.heading,
        line.SORTED: palette.heading._replace(foreground=palette.accent, underline=True),
        line.SELECTED: palette.selected,
        line.MATCH: Look(palette.warn, bold=True, reverse=True),
        **{style: Look(colour) for style, colour in ramps.items()},
        **{f"{line.SELECTED} {style}": Look(colour, behind) for style, colour in ramps.items()},
    }


def ansi(styled: Line, theme: Dict[str, Look]) -> str:
    """For print to a terminal."""
    parts = []
    for words, style in styled:
        look = theme.get(style, Look())
        codes = ["1"] * look.bold + ["4"] * look.underline + ["7"] * look.reverse
        for base, colour in ((3, look.foreground), (4, look.background)):
            if colour != DEFAULT:
                codes.append(f"{base}{colour}" if colour < 8 else f"{base}8;5;{colour}")
        parts.append(f"\x1b[{';'.join(codes)}m{words}\x1b[0m" if codes and words else words)
    return "".join(parts)
