"""Two ways to run a key script: in this process, and in a real tmux."""

import contextlib
import itertools
import shlex
import shutil
import subprocess
import tempfile

import pytest

from raytop import options
from raytop.tui.app import App
from raytop.tui.keyboard import Keyboard
from raytop.tui.screen import open_player
from raytop.widgets import graphics, line
from tests.support import RAYTOP, raytop_env, wait_for

BYTES = {
    "Enter": "\r", "Esc": "\x1b", "Tab": "\t", "Space": " ", "Up": "\x1b[A", "Down": "\x1bOB",
    "Right": "\x1b[C", "PgDn": "\x1b[6~", "Backspace": "\x7f", "Ctrl-C": "\x03", "Ctrl-Z": "\x1a",
    "F3": "\x1bOR", "F4": "\x1b[14~", "F6": "\x1b[17~", "F10": "\x1b[21~",
}  # fmt: skip


def click(x, y, button=0):
    return f"\x1b[<{button};{x + 1};{y + 1}M\x1b[<{button};{x + 1};{y + 1}m"


class Screen:
    def press(self, *keys):
        for key in keys:
            self.send(BYTES.get(key, key).encode())

    def until(self, condition, what):
        try:
            wait_for(lambda: condition(self.text()), what)
        except AssertionError:
            pytest.fail(f"never saw {what} in:\n{self.text()}")

    def see(self, *words):
        self.until(lambda text: all(each in text for each in words), words)

    def lose(self, words):
        self.until(lambda text: words not in text, f"the end of {words!r}")

    def row_of(self, words):
        self.see(words)
        return next(y for y, row in enumerate(self.text().split("\n")) if words in row)


class InProcess(Screen):
    def __init__(self, flags, size):
        parsed = options.parse(flags)
        self.player = open_player(parsed)
        self.app, self.size = App(self.player, parsed, graphics.BLOCKS), size

    def send(self, data):
        keyboard = Keyboard(itertools.count().__next__)  # a second goes by between two reads
        for key in keyboard.feed(data) + keyboard.feed(b""):
            self.app.press(key)

    def resize(self, *size):
        self.size = size

    def lines(self):
        self.app.prepare()
        lines = self.app.render(*self.size)
        self.app.tick()
        self.player.poller.wait(0)
        return lines

    def text(self):
        text = "\n".join(line.plain(line.clip(each, self.size[0])) for each in self.lines())
        assert "could not be drawn" not in text
        return text

    def close(self):
        self.player.close()


class Tmux(Screen):
    """raytop runs under a shell, so that what it leaves behind can be seen."""

    def __init__(self, flags, size, env=None):
        if not shutil.which("tmux"):
            pytest.skip("needs tmux")
        self._folder = tempfile.mkdtemp()
        self.command = ["tmux", "-u", "-S", f"{self._folder}/socket"]
        shell = ["env", "PS1=ready>", "HISTFILE=", "bash", "--norc", "--noprofile"]
        self.tmux("-f", "/dev/null", "new-session", "-d", "-x", size[0], "-y", size[1], *shell)
        self.tmux("set", "status", "off")
        self.resize(*size)
        words = [
            "env",
            *(f"{name}={value}" for name, value in (env or {}).items()),
            *RAYTOP,
            *flags,
        ]
        with open(f"{self._folder}/run", "w", encoding="utf-8") as script:
            script.write("exec " + " ".join(map(shlex.quote, words)))
        self.see("ready>")
        self.press(f"sh {self._folder}/run", "Enter")

    def tmux(self, *words):
        return subprocess.check_output([*self.command, *map(str, words)], env=raytop_env()).decode()

    def send(self, data):
        self.tmux("send-keys", "-H", *(f"{byte:x}" for byte in data))

    def resize(self, columns, rows):
        self.tmux("resize-window", "-x", columns, "-y", rows)

    def text(self):
        return self.tmux("capture-pane", "-p")

    def modes(self):
        """Whether the alternate screen, the mouse and the cursor are on."""
        return self.tmux("display", "-p", "#{alternate_on}#{mouse_any_flag}#{cursor_flag}").strip()

    def see_exit(self, status):
        self.until(lambda text: text.rstrip().endswith("ready>"), "the prompt")
        self.press("echo status=$?; stty -a | grep -c -e -echo' ' -e -icanon", "Enter")
        self.see(f"status={status}\n0\n")
        assert self.modes() == "001"
        assert "Traceback" not in self.text()

    def close(self):
        self.tmux("kill-server")
        shutil.rmtree(self._folder)


@contextlib.contextmanager
def opener(kind):
    with contextlib.ExitStack() as stack:

        def opened(*flags, size=(80, 24), **more):
            return stack.enter_context(
                contextlib.closing(kind(list(map(str, flags)), size, **more))
            )

        yield opened
