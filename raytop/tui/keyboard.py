"""Turns a terminal's bytes into keys. Old ncurses cannot report the mouse wheel; this can."""

import codecs
import re
from typing import List, NamedTuple, Union

MOUSE_ON, MOUSE_OFF = b"\x1b[?1000h\x1b[?1006h", b"\x1b[?1006l\x1b[?1000l"

_FINALS = {
    "A": "Up",
    "B": "Down",
    "C": "Right",
    "D": "Left",
    "H": "Home",
    "F": "End",
    "Z": "BackTab",
    "P": "F1",
    "M": "Enter",
}
_NUMBERED = {"1": "Home", "7": "Home", "4": "End", "8": "End", "5": "PgUp", "6": "PgDn", "11": "F1"}
_CONTROLS = {
    "\r": "Enter",
    "\n": "Enter",
    "\t": "Tab",
    "\x7f": "Backspace",
    "\b": "Backspace",
    "\x1b": "Esc",
    "\x15": "Ctrl-U",
    "\x0c": "Ctrl-L",
    "\x06": "PgDn",
    "\x02": "PgUp",
}
_SEQUENCE = re.compile(
    rb"\x1b\[M(...)|\x1b\[<(\d+);(\d+);(\d+)([mM])|\x1b(?:\[(?!M)|O)([0-?]*)([@-~])", re.S
)
_UNFINISHED = re.compile(rb"\x1b(\[M.{0,2}|\[[0-?]{0,32}|O)?\Z", re.S)
_WHEEL = {64: "WheelUp", 65: "WheelDown"}


class Mouse(NamedTuple):
    button: str  # Click, WheelUp or WheelDown
    x: int
    y: int


Key = Union[str, Mouse]


class Keyboard:
    def __init__(self) -> None:
        self.pending = b""  # the start of a sequence, or a lone Esc
        self._decode = codecs.getincrementaldecoder("utf-8")("ignore").decode

    def feed(self, data: bytes) -> List[Key]:
        """Called with nothing, it takes what is pending as it stands."""
        keys: List[Key] = []
        held, self.pending, at = self.pending + data, b"", 0
        while at < len(held):
            found = _SEQUENCE.match(held, at)
            if found:
                keys += _from_sequence(*found.groups())
            elif data and _UNFINISHED.match(held, at):
                self.pending = held[at:]
                break
            else:
                chars = self._decode(held[at : at + 1])
                keys += [_CONTROLS.get(c, c) for c in chars if c in _CONTROLS or c.isprintable()]
            at = found.end() if found else at + 1
        return keys


def _from_sequence(
    old_mouse: bytes, button: bytes, x: bytes, y: bytes, state: bytes, number: bytes, final: bytes
) -> List[Key]:
    if old_mouse:
        return _mouse(old_mouse[0] - 32, old_mouse[1] - 32, old_mouse[2] - 32)
    if button:
        return _mouse(int(button), int(x), int(y)) if state == b"M" else []
    name = (
        _NUMBERED.get(number.decode().partition(";")[0])
        if final == b"~"
        else _FINALS.get(final.decode())
    )
    return [name] if name else []


def _mouse(button: int, x: int, y: int) -> List[Key]:
    name = "Click" if button == 0 else _WHEEL.get(button & ~28)
    return [Mouse(name, x - 1, y - 1)] if name else []
