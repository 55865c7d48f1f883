"""The curses loop. It reads keys and the state dict, and never waits for a worker."""

import argparse
import contextlib
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, List, Sequence

from raytop import latency, stdio
from raytop.polling.poller import OnDemand
from raytop.tui.app import App
from raytop.tui.keyboard import Key, Keyboard
from raytop.tui.player import open_player
from raytop.widgets import graphics

if TYPE_CHECKING:
    from raytop.tui.terminal import Terminal

_ESCAPE_WAIT_S = 0.03  # a lone Esc, or the start of an arrow key?
_GIL_TURN_S = 0.001  # busy workers then delay a key by milliseconds, not by tens of them


class NoScreen(Exception):
    """The caller prints a snapshot instead."""


def watch(options: argparse.Namespace) -> int:
    try:
        from raytop.tui import terminal
    except ImportError:
        stdio.complain("this Python has no curses, so here is one snapshot")
        raise NoScreen from None
    try:
        keys_fd = 0 if os.isatty(0) else os.open("/dev/tty", os.O_RDONLY)
    except OSError:
        keys_fd = -1
    if keys_fd < 0 or not terminal.find_terminal():
        stdio.complain(
            "this terminal cannot show the live screen (see TERM), so here is one snapshot"
        )
        raise NoScreen
    ascii_only = not stdio.speaks_utf8() or options.ascii
    colour = not options.no_color and not os.environ.get("NO_COLOR")
    sys.setswitchinterval(_GIL_TURN_S)
    bugs: List[str] = []
    with contextlib.closing(open_player(options)) as player:
        if options.debug:
            player.poller.on_bug = lambda: bugs.append(stdio.traceback_text())
        app = App(player, options, graphics.ASCII if ascii_only else graphics.BLOCKS)
        with contextlib.suppress(KeyboardInterrupt), terminal.Terminal(
            colour, ascii_only
        ) as screen:
            _loop(app, screen, keys_fd)
    for said in bugs[-5:]:
        stdio.complain(said)
    if not player.has_had_data and app.trouble():
        stdio.complain(str(app.trouble()))
        return 1
    return 0


def _loop(app: App, screen: "Terminal", keys_fd: int) -> None:
    poller, keyboard = app.player.poller, Keyboard()
    signalled: List[int] = []

    def on_signal(number: int, _frame: object) -> None:
        signalled.append(number)
        poller.wake()

    for number in (signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT):
        signal.signal(number, on_signal)
    keys: List[Key] = []
    painted: Sequence[object] = ()
    on_demand, collector = OnDemand(), latency.Collector(time.monotonic())
    while True:
        if signal.SIGTSTP in signalled:
            screen.suspend()
        # Most wake-ups only say that one more source has answered.
        showing = (int(time.time()), *app.showing())
        with latency.handling_input():  # the tick too: a key that comes meanwhile waits for it
            if keys or signalled or showing != painted:
                signalled.clear()
                _react(app, screen, keys)
                painted, on_demand = showing, app.on_demand()
            if app.finished:
                return
            wait_s = min(app.player.tick(on_demand), 1.01 - time.time() % 1)
        collector.turn(time.monotonic(), typed=bool(keys))
        if poller.wait(_ESCAPE_WAIT_S if keyboard.pending else wait_s, keys_fd):
            try:
                typed = os.read(keys_fd, 4096)
            except OSError:
                typed = b""
            if not typed:
                return  # the terminal is gone
        else:
            typed = b""
        keys = keyboard.feed(typed)


def _react(app: App, screen: "Terminal", keys: List[Key]) -> None:
    for key in keys:
        app.press(key)
    if app.wants_repaint:
        app.wants_repaint = False
        screen.repaint_all()
    screen.paint(app.render(*screen.size()), app.theme)
