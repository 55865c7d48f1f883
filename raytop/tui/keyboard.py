"""Turns a terminal's bytes into keys. Old ncurses cannot report the mouse wheel; this can."""

import codecs
import re
import time
from typing import Callable, List, NamedTuple, Optional, Union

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
    "R": "F3",
    "S": "F4",
    "M": "Enter",
}
_NUMBERED = {
    "1": "Home",
    "7": "Home",
    "4": "End",
    "8": "End",
    "5": "PgUp",
    "6": "PgDn",
    "11": "F1",
    "13": "F3",
    "14": "F4",
    "17": "F6",
    "21": "F10",
}
_LINUX_CONSOLE = {"A": "F1", "C": "F3", "D": "F4"}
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
    rb"\x1b\[M(...)|\x1b\[<(\d+);(\d+);(\d+)([mM])|\x1b(?:\[(?!M)|O)(\[?[0-?]*)([@-Z\\-~])", re.S
)
_UNFINISHED = re.compile(rb"\x1b(\[M.{0,2}|\[\[?[0-?]{0,32}|O)?\Z", re.S)
# A lone Esc may be the key or the start of a sequence. Anything longer is a sequence for sure.
_ESCAPE_WAIT_S, _SEQUENCE_WAIT_S = 0.05, 1.0
_WHEEL = {64: "WheelUp", 65: "WheelDown"}


class Mouse(NamedTuple):
    button: str  # Click, WheelUp or WheelDown
    x: int
    y: int


Key = Union[str, Mouse]


class Keyboard:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.pending = b""  # the start of a sequence, or a lone Esc
        self._last_byte_at = 0.0
        self._escape_taken = False  # the last byte was a lone Esc, and has been taken for the key
        self._decode = codecs.getincrementaldecoder("utf-8")("ignore").decode

    @property
    def deadline(self) -> Optional[float]:
        """When to stop waiting for the rest of a sequence."""
        if not self.pending:
            return None
        return self._last_byte_at + (_ESCAPE_WAIT_S if len(self.pending) == 1 else _SEQUENCE_WAIT_S)

    def feed(self, data: bytes) -> List[Key]:
        """Takes the bytes that have come, if any, and returns the keys that are complete."""
        now = self._clock()
        if not data:
            if self.deadline is None or now < self.deadline:
                return []
            self._escape_taken, self.pending = self.pending == b"\x1b", b""
            return ["Esc"] if self._escape_taken else []
        # On a slow link the rest may come later still. Nobody types `[A` within one read.
        is_late = self._escape_taken and now < self._last_byte_at + _SEQUENCE_WAIT_S
        if is_late and _SEQUENCE.match(b"\x1b" + data):
            self.pending = b"\x1b"
        keys: List[Key] = []
        held, at = self.pending + data, 0
        self.pending, self._last_byte_at, self._escape_taken = b"", now, False
        while at < len(held):
            found = _SEQUENCE.match(held, at)
            if found:
                keys += _from_sequence(*found.groups())
            elif _UNFINISHED.match(held, at):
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
    if number == b"[":
        name = _LINUX_CONSOLE.get(final.decode())
    elif final == b"~":
        name = _NUMBERED.get(number.decode().partition(";")[0])
    else:
        name = _FINALS.get(final.decode())
    return [name] if name else []


def _mouse(button: int, x: int, y: int) -> List[Key]:
    name = "Click" if button == 0 else _WHEEL.get(button & ~28)
    return [Mouse(name, x - 1, y - 1)] if name else []
