"""Copies text to the clipboard of the user's terminal, by OSC 52."""

import base64
import contextlib
import os
import subprocess

from raytop import stdio


def copy(words: str) -> None:
    data = words.encode()
    sequence = b"\x1b]52;c;" + base64.b64encode(data) + b"\x07"
    if os.environ.get("TMUX"):
        # tmux before 3.3 passes a wrapped sequence on. From 3.2 it sends its own, if asked.
        sequence += b"\x1bPtmux;\x1b" + sequence + b"\x1b\\"
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = ["tmux", "load-buffer", "-w", "-"]
            subprocess.run(command, input=data, stderr=subprocess.DEVNULL, timeout=1, check=False)
    with contextlib.suppress(OSError):
        stdio.write(1, sequence)
