"""Makes outside text safe to show, and measures it in terminal cells."""

import itertools
import re
import unicodedata
from typing import Iterable, List

from raytop.secrets import masked

# Left as a pattern until needed: most runs meet no escape sequence.
_ESCAPE = (
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?"
    r"|(?:\x1b[]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c\n]*(?:\x07|\x1b\\|\x9c)?"
    r"|\x1b[ -/]*[0-~]?"
)
_SHORTEST_SECRET = 6
_secrets: List[str] = []  # a list may be read while another thread adds to it


def hide(secret: str) -> None:
    """Masks `secret` from now on: an entrypoint, a log or an error page may echo a token."""
    if len(secret) >= _SHORTEST_SECRET and secret not in _secrets:
        _secrets.append(secret)


def clean(text: str) -> str:
    """One printable line: no escape sequence, control or direction character, or secret."""
    if not text.isprintable():
        text = "".join(
            char if char.isprintable() else " " if char.isspace() else ""
            for char in re.sub(_ESCAPE, "", text)
        )
    for secret in _secrets:
        text = text.replace(secret, "***")
    return text


def mask(text: str) -> str:
    """Hides what looks like a credential in a command or a log's line, and cleans it."""
    return masked(clean(text))


def clean_lines(text: str) -> List[str]:
    """The lines as a terminal would leave them: of a progress bar, only its last state."""
    lines = []
    for line in text.rstrip("\n").split("\n") if text else ():
        states = (mask(state.expandtabs()).rstrip() for state in reversed(line.split("\r")))
        lines.append(next((state for state in states if state), ""))
    return lines


def is_ascii(text: str) -> bool:
    return len(text.encode("utf-8", "replace")) == len(text)


def to_ascii(text: str) -> str:
    """Keeps every cell in place, so columns still line up."""
    if is_ascii(text):
        return text
    return "".join(char if char < "\x80" else "?" * char_width(char) for char in text)


def char_width(char: str) -> int:
    if char < "\u0300":
        return 1
    if unicodedata.category(char) in ("Mn", "Me") or "\u1160" <= char <= "\u11ff":
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


# Latin, box drawing and blocks: all that the screen itself draws with.
_NOT_NARROW = re.compile("[^ -\u02ff\u2026\u2500-\u25cf]")


def width(text: str) -> int:
    return sum(map(char_width, text)) if _NOT_NARROW.search(text) else len(text)


def clip(text: str, cells: int) -> str:
    if not _NOT_NARROW.search(text):
        return text[: max(cells, 0)]
    for end, char in enumerate(text):
        cells -= char_width(char)
        if cells < 0:
            return text[:end]
    return text


def natural_keys(names: Iterable[str]) -> List[str]:
    """They sort n2 before n10. All in one pass, since there may be 10,000 behind a key press."""
    parts = re.split(r"([0-9]+)", "\n".join(names).lower())
    parts[1::2] = map(str.zfill, parts[1::2], itertools.repeat(12))
    return "".join(parts).split("\n")
