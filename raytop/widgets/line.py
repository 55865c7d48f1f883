"""Styled lines. A style is a name that the theme turns into colours."""

from typing import Iterable, List, Tuple

from raytop import text

Span = Tuple[str, str]  # text, style
Line = List[Span]

PLAIN, DIM, BOLD, ACCENT = "plain", "dim", "bold", "accent"
GOOD, WARN, CRIT = "good", "warn", "crit"
HEADING, SORTED, SELECTED = "heading", "sorted", "selected"
BORDER, KEY, MATCH = "border", "key", "match"


def width(line: Line) -> int:
    return text.width(plain(line))


def plain(line: Line) -> str:
    return "".join([words for words, _ in line])


def clip(line: Line, cells: int, mark: str = "") -> Line:
    """`mark` takes the last cell of a line that had to be cut."""
    if width(line) <= cells:
        return line
    room = cells - len(mark)
    kept: Line = []
    for words, style in line:
        part = text.clip(words, room)
        kept.append((part, style))
        room -= text.width(part)
        if part != words:
            return [*kept, (mark, style)] if cells > 0 else []
    return kept


def fit(line: Line, cells: int, mark: str = "", right: bool = False, fill: str = PLAIN) -> Line:
    """Exactly `cells` wide."""
    spare = cells - width(line)
    if spare < 0:
        line = clip(line, cells, mark)
        spare = cells - width(line)
    if spare <= 0:
        return line
    return [(" " * spare, fill), *line] if right else [*line, (" " * spare, fill)]


def spread(left: Line, right: Line, cells: int, mark: str = "") -> Line:
    """The right part wins when both do not fit."""
    return fit(left, max(cells - width(right) - 1, 0), mark) + [(" ", PLAIN)] + right


def join(parts: Iterable[Line], gap: str = "  ") -> Line:
    joined: Line = []
    for part in parts:
        if part:
            joined += [(gap, PLAIN), *part] if joined else part
    return joined


def restyle(line: Line, style: str) -> Line:
    return [(plain(line), style)]


def wrap(words: str, cells: int) -> List[str]:
    """Breaks at spaces where it can."""
    lines = []
    cells = max(cells, 2)
    while text.width(words) > cells:
        head = text.clip(words, cells)
        space = words.rfind(" ", len(head) // 2, len(head) + 1)
        lines.append(head if space < 0 else words[:space])
        words = words[len(head) :] if space < 0 else words[space + 1 :]
    return [*lines, words]
