"""A tunnel's ssh command line, and its private folder."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from typing import List, Optional, Sequence

from raytop.errors import Problem, UsageError
from raytop.sources.ssh import hostlist
from raytop.text import clean

_LONGEST_SOCKET_PATH = 100
_OPTIONS = (
    "BatchMode=yes",
    "ControlMaster=no",  # an open master is used, which spares a second factor; none is made
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
)

# Waits for our end, however it comes. An open master would keep the forward, so it is told too.
_JANITOR = """
read _
rm -rf -- "$0"
[ -n "$1" ] || exit
master=$(ssh -G -- "$1" | sed -n 's/^controlpath //p')
[ -S "$master" ] && ssh -F /dev/null -S "$master" -O cancel -L "$2" -- "$1"
"""


def ssh_command(host: str, *words: str, extra: Sequence[str] = ()) -> List[str]:
    """`words` reach the user's login shell as they are. Options in `extra` win over ours."""
    if not hostlist.is_host(host):
        raise UsageError(f"'{clean(host)}' is not HOST or USER@HOST; a port goes in ~/.ssh/config")
    flags = [word for option in (*_OPTIONS, *_own_command()) for word in ("-o", option)]
    return ["ssh", "-T", "-a", "-x", *extra, *flags, "--", host, *words]


@functools.lru_cache(maxsize=None)
def _own_command() -> Sequence[str]:
    """Overrides a RemoteCommand in the user's configuration, where ssh knows it: from 7.6 on."""
    option = "RemoteCommand=none"
    with contextlib.suppress(OSError):
        if subprocess.call(["ssh", "-o", option, "-V"], stderr=subprocess.DEVNULL) == 0:
            return (option,)
    return ()


def private_folder() -> str:
    """A socket's path must be short, and ssh reads some characters in it as its own syntax."""
    for parent in (os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"), "/tmp", "/dev/shm"):
        if parent and parent.startswith("/") and not set(parent) & set(":%$[]\\ "):
            with contextlib.suppress(OSError):
                if (
                    len(os.fsencode(parent)) + len("/raytop-12345678/socket")
                    <= _LONGEST_SOCKET_PATH
                ):
                    return tempfile.mkdtemp(prefix="raytop-", dir=parent)
    raise Problem("cannot make a private folder for the tunnel: point TMPDIR at a short path")


class Janitor:
    """Removes `folder` at `close`, or when this process dies. `forward` is ssh's host and -L."""

    def __init__(self, folder: str, forward: Sequence[str]) -> None:
        self._folder = folder
        self._process: "Optional[subprocess.Popen[bytes]]" = None
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _JANITOR, folder, *forward],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)
