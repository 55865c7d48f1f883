"""The curses loop. It reads keys and the state dict, and never waits for a worker."""

import argparse
import contextlib
import os
import signal
import time
from typing import List, Optional, Sequence

from raytop import latency, stdio
from raytop.connect import open_monitor
from raytop.errors import SeveralJobs, UsageError
from raytop.recording import Recording
from raytop.recording.archive import Archive
from raytop.recording.player import Live, Player, Replay
from raytop.tui import chooser, chrome, clipboard, terminal
from raytop.tui.app import App
from raytop.tui.keyboard import Key, Keyboard
from raytop.widgets import graphics


class NoScreen(Exception):
    """The caller prints a snapshot instead."""


def open_player(options: argparse.Namespace, purpose: str = "screen") -> Player:
    if options.replay:
        return Replay(Recording(options.replay))
    archive = Archive(options.record, options.interval, options.since) if options.record else None
    return Live(open_monitor(options, None, purpose), archive, options.since)


def watch(options: argparse.Namespace) -> int:
    try:
        keys_fd = 0 if os.isatty(0) else os.open("/dev/tty", os.O_RDONLY)
    except OSError:
        keys_fd = -1
    if keys_fd < 0 or not terminal.find_terminal():
        stdio.complain(
            "this terminal cannot show the live screen (see TERM), so here is one snapshot"
        )
        raise NoScreen
    if keys_fd == 0 and "-" in options.log:
        raise UsageError("--log - reads a pipe, and the input is a terminal")
    latency.shorten_gil_turns()
    # Each id is of a job or array that was picked from the list that the one before it gives.
    trail, purpose = [options.slurm], "screen"
    while trail:
        options.slurm = (trail[-1] or "") if purpose == "list" else trail[-1]
        try:
            player = open_player(options, purpose)
        except SeveralJobs as several:
            jobs = chooser.Chooser(several.rows)
            with contextlib.suppress(KeyboardInterrupt), _terminal(options) as screen:
                chooser.choose(jobs, screen, keys_fd, options.theme)
            trail = [*trail, jobs.chosen] if jobs.chosen else trail[:-1] if jobs.went_back else []
            purpose = "screen" if jobs.chosen else "list"
            continue
        held = player.blank.slurm
        if held and held.job_id == trail[-1]:
            trail.pop()
        with contextlib.closing(player):
            status = _show(player, options, keys_fd, has_list=bool(held and trail))
        if status is not None:
            return status
        purpose = "list"
    return 0


def _is_ascii(options: argparse.Namespace) -> bool:
    return options.ascii or not stdio.speaks_utf8()


def _terminal(options: argparse.Namespace) -> terminal.Terminal:
    colour = not options.no_color and not os.environ.get("NO_COLOR")
    return terminal.Terminal(colour, _is_ascii(options))


def _show(
    player: Player, options: argparse.Namespace, keys_fd: int, has_list: bool
) -> Optional[int]:
    """The exit status, or None if Esc has led back to the list of jobs."""
    bugs: List[str] = []
    if options.debug:
        player.poller.on_bug = lambda: bugs.append(stdio.traceback_text())
    app = App(player, options, graphics.ASCII if _is_ascii(options) else graphics.BLOCKS)
    app.ui.has_job_list = has_list
    with contextlib.suppress(KeyboardInterrupt), _terminal(options) as screen:
        run(app, screen, keys_fd)
    if app.ui.wants_job_list:
        return None
    for said in bugs[-5:]:
        stdio.complain(said)
    trouble = player.shown and chrome.trouble(player.shown.cluster)
    if not player.has_had_data and trouble:
        stdio.complain(trouble)
        return 1
    return 0


def run(app: App, screen: terminal.Terminal, keys_fd: int) -> None:
    poller, keyboard = app.player.poller, Keyboard()
    signalled: List[int] = []

    def on_signal(number: int, _frame: object) -> None:
        signalled.append(number)
        poller.wake()

    for number in (signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT):
        signal.signal(number, on_signal)
    keys: List[Key] = []
    painted: Sequence[object] = ()
    collector = latency.Collector(time.monotonic())
    while True:
        if signal.SIGTSTP in signalled:
            screen.suspend()
        with latency.handling_input():  # the tick too: a key that comes meanwhile waits for it
            if not keys:
                app.prepare()
            # Most wake-ups only say that one more source has answered.
            showing = (int(time.time()), *app.showing())
            if keys or signalled or showing != painted:
                signalled.clear()
                _react(app, screen, keys)
                painted = (showing[0], *app.showing())
            if app.ui.finished:
                return
            wait_s = min(app.tick(), 1.01 - time.time() % 1)
        collector.turn(time.monotonic(), typed=bool(keys))
        if keyboard.deadline is not None:
            wait_s = min(wait_s, keyboard.deadline - time.monotonic())
        typed = b""
        if poller.wait(wait_s, keys_fd):
            with contextlib.suppress(OSError):
                typed = os.read(keys_fd, 4096)
            if not typed:
                return  # the terminal is gone
        keys = keyboard.feed(typed)


def _react(app: App, screen: terminal.Terminal, keys: List[Key]) -> None:
    ui = app.ui
    for key in keys:
        app.press(key)
    if ui.wants_repaint:
        ui.wants_repaint = False
        screen.repaint_all()
    screen.paint(app.render(*screen.size()), ui.theme)
    if ui.to_copy:
        clipboard.copy(ui.to_copy)
        ui.to_copy = ""
