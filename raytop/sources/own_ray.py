"""Finds the user's own Ray on a shared machine, where Ray's usual port may be a stranger's."""

import contextlib
import glob
import os
from typing import Dict, Optional

_PORTS_TRIED = 50  # by Ray, after its usual one
_LISTEN = "0A"


def dashboard_port(usual: int) -> Optional[int]:
    """The port that this user's Ray dashboard took because `usual` was taken, if it did."""
    ports = _own_listeners(range(usual, usual + _PORTS_TRIED + 1))
    if not ports or usual in ports.values():
        return None
    found = []
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        with contextlib.suppress(OSError), open(path, "rb") as words:
            if b"ray/dashboard/dashboard.py" in words.read():
                links = glob.glob(path.replace("cmdline", "fd/*"))
                found += [ports.get(os.path.basename(os.path.realpath(each))) for each in links]
    return min(filter(None, found), default=None)


def _own_listeners(wanted: range) -> Dict[str, int]:
    """Each socket's port, by the name that the socket has in /proc/PID/fd."""
    ports = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table, encoding="ascii") as lines:
            next(lines, None)
            for cells in map(str.split, lines):
                if cells[3] != _LISTEN:
                    break  # listeners come first, and a login node has very many connections
                port = int(cells[1].partition(":")[2], 16)
                if port in wanted and int(cells[7]) == os.getuid():
                    ports[f"socket:[{cells[9]}]"] = port
    return ports
