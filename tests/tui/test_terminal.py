"""Whatever happens to the terminal: no traceback, a prompt exit, and the terminal restored."""

import base64
import contextlib
import functools
import itertools
import os
import re
import signal
import socket
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytop.tui import clipboard, keys
from raytop.tui import screen as live_screen
from raytop.tui.keyboard import Keyboard, Mouse
from raytop.widgets import THEMES, line, themes
from tests.support import wait_for
from tests.support.screens import InProcess, Tmux, opener
from tests.support.staging import Stage


@pytest.fixture(scope="module")
def url():
    with Stage() as stage:
        yield stage.url


@pytest.fixture
def silent_url():
    with socket.socket() as never_answers:
        never_answers.bind(("127.0.0.1", 0))
        never_answers.listen(64)
        yield f"127.0.0.1:{never_answers.getsockname()[1]}"


@pytest.fixture
def open_screen():
    with opener(Tmux) as opened:
        yield functools.partial(opened, size=(99, 31))


def raytop_pid(screen):
    shell = screen.tmux("display", "-p", "#{pane_pid}").strip()
    return int(subprocess.check_output(["pgrep", "-P", shell]))


@pytest.mark.parametrize("key", ["q", "F10", "Ctrl-C"])
def test_the_first_frame_and_the_exit_wait_for_no_reply(open_screen, silent_url, key):
    screen = open_screen("--master", silent_url, "--timeout", "3000")
    screen.see(f"Waiting for {silent_url}", "q quit")
    screen.press(key)
    screen.see_exit(0)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_signals(open_screen, url, number):
    screen = open_screen("--master", url)
    screen.see("policy-3")
    os.kill(raytop_pid(screen), number)
    screen.see_exit(0)


def test_ctrl_z(open_screen, url):
    screen = open_screen("--master", url)
    screen.see("policy-3")
    screen.press("Ctrl-Z")
    screen.see("Stopped")
    assert screen.modes() == "001"
    screen.press("fg", "Enter")
    screen.see("policy-3")
    screen.press("3")
    screen.see("workload.py crash")
    assert screen.modes() == "110"
    screen.press("q")
    screen.see_exit(0)


def test_it_leaves_when_the_terminal_has_gone(url):
    with opener(Tmux) as open_screen:
        screen = open_screen("--master", url)
        screen.see("policy-3")
        pid = raytop_pid(screen)
    state = ["ps", "-o", "stat=", "-p", str(pid)]
    wait_for(lambda: subprocess.run(state, stdout=subprocess.PIPE).stdout[:1] in b"Z", "its exit")


@pytest.mark.parametrize(
    ("env", "bar", "coloured"),
    [
        ({"LC_ALL": "C"}, "[#####", True),
        ({"TERM": "never-heard-of"}, "▆▆▆", True),
        ({"TERM": "vt100"}, "▆▆▆", False),
        ({"TERM": "xterm"}, "▆▆▆", True),
        ({"NO_COLOR": "1"}, "▆▆▆", False),
    ],
)
def test_poor_terminals(open_screen, url, env, bar, coloured):
    screen = open_screen("--master", url, env=env)
    screen.see("policy-3", bar)
    assert bool(re.search(r"\x1b\[(\d+;)*3[0-8]", screen.tmux("capture-pane", "-pe"))) == coloured
    assert (max(screen.text()) < "\x7f") == ("LC_ALL" in env)


def test_a_dumb_terminal_gets_one_snapshot(open_screen, url):
    screen = open_screen("--master", url, size=(200, 70), env={"TERM": "dumb"})
    screen.see("cannot show the live screen", "policy-3")
    screen.see_exit(0)


def test_a_sequence_may_come_in_parts():
    keyboard = Keyboard(itertools.count().__next__)
    parts = [
        b"\x1b",
        b"[",
        b"Bj\xe5\xa0",
        b"\xb1\x1b[<64;3",
        b";4M\x1b[M!!!\x1b[M !#\x1b[15~\x1b",
        b"",
    ]
    assert [key for part in parts for key in keyboard.feed(part)] == [
        "Down", "j", "報", Mouse("WheelUp", 2, 3), Mouse("Click", 0, 2), "Esc",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        ([(0, b"\x1b"), (0.001, b""), (0.002, b""), (0.01, b"["), (0.5, b""), (0.6, b"A")], ["Up"]),
        ([(0, b"\x1b"), (0.06, b""), (0.3, b"[A")], ["Esc", "Up"]),
        ([(0, b"\x1b"), (0.06, b""), (0.3, b"["), (0.5, b"[")], ["Esc", "[", "["]),
        ([(0, b"\x1b["), (2, b""), (3, b"j")], ["j"]),
        ([(0, b"\x1b[[C\x1b[[D\x1b[[B")], ["F3", "F4"]),
    ],
)
def test_only_time_ends_the_wait_for_a_sequence(reads, expected):
    keyboard = Keyboard(iter([now for now, _ in reads]).__next__)
    assert [key for _, data in reads for key in keyboard.feed(data)] == expected


class SlowLink:
    """Stands in for the poller's wait: each byte comes after a worker's wake-up."""

    def __init__(self, data, fd):
        self._turns, self._fd = iter([turn for byte in data for turn in (None, byte)]), fd

    def __call__(self, *_):
        byte = next(self._turns)
        return byte is not None and os.write(self._fd, bytes([byte]))


def test_a_workers_wake_up_does_not_split_an_arrow_key(url, monkeypatch):
    pressed, (ours, theirs) = [], socket.socketpair()
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(live_screen, "Keyboard", lambda: Keyboard(lambda: 0.0))
    with ours, theirs, opener(InProcess) as opened:
        app = opened("--master", url).app
        press = app.press
        app.press = lambda key: (pressed.append(key), press(key))
        app.player.poller.wait = SlowLink(b"\x1b[Aq", theirs.fileno())
        terminal = SimpleNamespace(paint=lambda *_: None, size=lambda: (80, 24))
        live_screen.run(app, terminal, ours.fileno())
    assert pressed == ["Up", "q"]


def test_y_reaches_the_clipboard_through_tmux(open_screen, url):
    screen = open_screen("--master", url, "--view", "gpus")
    screen.see("policy-3")
    ours, theirs = os.openpty()
    attach = [*screen.command, "attach"]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(attach, stdin=theirs, stdout=theirs, env=env) as client:
        try:
            wait_for(lambda: screen.tmux("list-clients"), "the client")
            screen.press("j", "y")
            os.set_blocking(ours, False)
            shown = bytearray()

            def copied():
                with contextlib.suppress(BlockingIOError):
                    shown.extend(os.read(ours, 1 << 16))
                return re.search(rb"\x1b\]52;c?;([^\x07\x1b]+)[\x07\x1b]", shown)

            assert base64.b64decode(wait_for(copied, "OSC 52").group(1)) == b"gpu-a:1"
        finally:
            client.kill()
            os.close(ours)
            os.close(theirs)


def test_y_without_tmux_writes_one_sequence(monkeypatch, capfdbinary):
    monkeypatch.delenv("TMUX", raising=False)
    clipboard.copy("sft")
    assert capfdbinary.readouterr().out == b"\x1b]52;c;c2Z0\x07"


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize("colours", [0, 8, 256])
def test_every_theme_shows_the_selection_within_the_terminals_colours(theme, colours):
    looks = themes.looks(theme, colours)
    assert looks[line.SELECTED].reverse or looks[line.SELECTED].background >= 0
    assert all(max(look[:2]) < max(colours, 0) for look in looks.values())


@pytest.fixture(scope="module")
def demo_screen():
    with opener(InProcess) as opened:
        screen = opened("--demo", "7", "--timeout", "60")
        screen.see("RUNNING")
        yield screen


any_key = st.sampled_from(sorted({key for each in keys.BINDINGS for key in each.keys}))
any_click = st.builds(
    Mouse, st.sampled_from(["Click", "WheelDown"]), st.integers(0, 99), st.integers(0, 40)
)
any_size = st.tuples(st.integers(1, 220), st.integers(1, 70))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(any_key | st.just("Enter") | any_click, min_size=5, max_size=25), any_size)
def test_any_keys_at_any_size_fill_the_window(demo_screen, pressed, size):
    demo_screen.resize(*size)
    for key in pressed:
        demo_screen.app.press(key)
        assert len(demo_screen.text().split("\n")) == size[1]
