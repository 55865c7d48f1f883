"""What each style looks like. No meaning rests on colour alone, so `mono` loses nothing."""

from typing import Dict, NamedTuple, Sequence

from raytop.widgets import line
from raytop.widgets.line import Line

RAMP_STEPS = 5
DEFAULT = -1  # the terminal's own colour
_BLACK, _RED, _GREEN, _YELLOW, _BLUE, _MAGENTA, _CYAN, _WHITE = range(8)


class TextAttrs(NamedTuple):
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
    heading: TextAttrs
    selected: TextAttrs
    work: Sequence[int]  # low to high, for what should be high
    fill: Sequence[int]  # low to high, for what runs out


def _basic(accent: int, good: int, warn: int, crit: int) -> _Palette:
    heading, selected = TextAttrs(reverse=True), TextAttrs(_BLACK, _CYAN)
    work, fill = [good] * RAMP_STEPS, [accent] * 3 + [warn, crit]
    return _Palette(DEFAULT, accent, accent, good, warn, crit, heading, selected, work, fill)


_RICH = {
    "dark": _Palette(
        244, 240, 81, 114, 221, 203, TextAttrs(252, 237, True), TextAttrs(231, 24, True),
        (30, 36, 42, 77, 119), (61, 69, 111, 179, 203),
    ),
    "light": _Palette(
        242, 248, 25, 28, 130, 160, TextAttrs(235, 253, True), TextAttrs(16, 153, True),
        (73, 36, 35, 28, 22), (110, 68, 26, 130, 160),
    ),
    "colorblind": _Palette(
        245, 240, 117, 39, 227, 208, TextAttrs(252, 237, True), TextAttrs(231, 239, True),
        (25, 32, 39, 75, 117), (243, 246, 250, 227, 208),
    ),
    "ember": _Palette(
        245, 95, 215, 143, 220, 167, TextAttrs(223, 237, True), TextAttrs(230, 52, True),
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
    line.BOLD: TextAttrs(bold=True),
    line.WARN: TextAttrs(bold=True),
    line.CRIT: TextAttrs(bold=True),
    line.KEY: TextAttrs(bold=True),
    line.HEADING: TextAttrs(bold=True, underline=True),
    line.SORTED: TextAttrs(bold=True, reverse=True),
    line.SELECTED: TextAttrs(reverse=True),
    line.MATCH: TextAttrs(bold=True, reverse=True),
}


def looks(theme: str, colours: int) -> Dict[str, TextAttrs]:
    """For a terminal with that many colours. A style that is left out is plain."""
    if theme == "mono" or colours < 8:
        return _MONO
    palette = (_RICH if colours >= 256 else _BASIC)[theme]
    ramps = {f"work{step}": colour for step, colour in enumerate(palette.work)}
    ramps.update((f"fill{step}", colour) for step, colour in enumerate(palette.fill))
    behind = palette.selected.background if colours >= 256 else DEFAULT
    return {
        line.BOLD: TextAttrs(bold=True),
        line.DIM: TextAttrs(palette.dim),
        line.BORDER: TextAttrs(palette.border),
        line.ACCENT: TextAttrs(palette.accent),
        line.KEY: TextAttrs(palette.accent, bold=True),
        line.GOOD: TextAttrs(palette.good),
        line.WARN: TextAttrs(palette.warn),
        line.CRIT: TextAttrs(palette.crit, bold=True),
        line.HEADING: palette.heading,
        line.SORTED: palette.heading._replace(foreground=palette.accent, underline=True),
        line.SELECTED: palette.selected,
        line.MATCH: TextAttrs(palette.warn, bold=True, reverse=True),
        **{style: TextAttrs(colour) for style, colour in ramps.items()},
        **{
            f"{line.SELECTED} {style}": TextAttrs(colour, behind) for style, colour in ramps.items()
        },
    }


def ansi(styled: Line, theme: Dict[str, TextAttrs]) -> str:
    """For print to a terminal."""
    parts = []
    for words, style in styled:
        look = theme.get(style, TextAttrs())
        switches = (("1", look.bold), ("4", look.underline), ("7", look.reverse))
        codes = [code for code, is_on in switches if is_on]
        for base, colour in ((3, look.foreground), (4, look.background)):
            if colour != DEFAULT:
                codes.append(f"{base}{colour}" if colour < 8 else f"{base}8;5;{colour}")
        parts.append(f"\x1b[{';'.join(codes)}m{words}\x1b[0m" if codes and words else words)
    return "".join(parts)
