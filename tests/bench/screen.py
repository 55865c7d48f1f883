"""The live screen, through a pty."""

import compileall
import contextlib
import itertools
import math
import re
import socket
import statistics
import subprocess
import tempfile

from tests.bench.measure import RECORDING, ROOT, Row, Skipped, at_most, reported, server, simulator
from tests.bench.terminal import Terminal

BASELINE = "a226417"
TABS_ROW = 3
HAS_DATA = r"\d+ alive.*\n.*ACTORS \d"
CLOCK = re.compile(r"\d\d:\d\d:\d\d +\+\w+ *$")


def marked(terminal, row, is_marked):
    cells = (terminal.screen.buffer[row][column] for column in range(terminal.size[0]))
    return "".join(cell.data for cell in cells if is_marked(cell))


# What a key changes and a refresh does not, so that a refresh's paint is not taken for the key's.
def view(terminal):
    return marked(terminal, TABS_ROW, lambda cell: cell.bg != "default")


def title(terminal):
    return re.match(r"\W*(\w*)", terminal.line(TABS_ROW + 1))[1]


def selected_rows(terminal):
    buffer = terminal.screen.buffer
    return [row for row in range(TABS_ROW + 3, terminal.size[1]) if buffer[row][2].bg != "default"]


def sorted_column(terminal):
    return marked(terminal, TABS_ROW + 2, lambda cell: cell.underscore).strip()


def footer(terminal):
    return terminal.line(terminal.size[1] - 1)


ENTER, BACKSPACE = "\r", "\x7f"
MOVE = [("j", selected_rows), ("j", selected_rows), ("k", selected_rows)]
OPEN = [(ENTER, title), (BACKSPACE, title)]
SORT = [(">", sorted_column), (">", sorted_column), ("<", sorted_column), ("<", sorted_column)]
FILTER = [(key, footer) for key in ("/", "p", "o", "l", ENTER, BACKSPACE)]
TOUR = [
    *[("2", view), *MOVE, *OPEN, *SORT, *FILTER],
    *[("4", view), *MOVE, *OPEN, *SORT, *FILTER],
    *[("3", view), ("7", view), ("1", view)],
]


def time_to_paint(terminal, key, watched):
    terminal.listen(0)
    list(terminal.frames())
    before, pressed = watched(terminal), terminal.press(key)
    for _ in range(100):
        terminal.listen(0.1)
        for written in terminal.frames():
            if watched(terminal) != before:
                # The rest of the same paint follows at once.
                for later in terminal.frames():
                    written = later if later - written < 0.005 else written
                return written - pressed
    raise RuntimeError(f"{key!r} did not change the {watched.__name__}:\n{terminal.text()}")


def percentile_99(values):
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def keys():
    """From a key to its paint at 1,000 nodes: views, moves, details, sorts and a filter."""
    every, refreshing = [], []
    with simulator(1000) as url, Terminal("--master", url) as terminal:
        terminal.wait_for(HAS_DATA)
        for key, watched in itertools.islice(itertools.cycle(TOUR), 2000):
            worked_s = terminal.workers_cpu_s()
            every.append((1000 * time_to_paint(terminal, key, watched), key))
            if terminal.workers_cpu_s() - worked_s >= 0.03:
                refreshing.append(every[-1])
            if len(refreshing) >= 200 and len(every) >= 400:
                break
        peak_mib = terminal.peak_mib()
    for when, presses in (("during a refresh", refreshing), ("at any time", every)):
        times = [ms for ms, _ in presses]
        evidence = f"{len(times)} keys, median {statistics.median(times):.1f} ms"
        evidence += ", worst {:.0f} ms ({!r})".format(*max(presses))
        yield at_most(f"key to paint, 99 %, {when}", percentile_99(times), 50, "ms", evidence)
    yield reported("  the live screen's peak memory", f"{peak_mib:.0f} MiB", "1,000 nodes, 200x60")


def cpu():
    """The live screen's share of a core, and at 1,000 nodes against an earlier commit's."""
    size = {"columns": 120, "rows": 40}
    with simulator(16) as url, Terminal("--master", url, **size) as terminal:
        share, peak_mib = _share_of_a_core(terminal)
    yield reported("the live screen, 16 nodes", f"{share:.1%} of a core", f"{peak_mib:.0f} MiB")
    costs = {}
    with checked_out(BASELINE) as baseline, simulator(1000) as url:
        for root in (baseline, ROOT):
            with Terminal("--master", url, root=root, **size) as terminal:
                costs[root] = _share_of_a_core(terminal)
    evidence = " against ".join(
        "{:.1%} of a core and {:.0f} MiB".format(*costs[root]) for root in (ROOT, baseline)
    )
    work = f"the live screen's CPU / {BASELINE}'s, 1,000 nodes"
    yield at_most(work, costs[ROOT][0] / costs[baseline][0], 0.5, "x", evidence)


def _share_of_a_core(terminal):
    terminal.wait_for(HAS_DATA)
    terminal.listen(10)
    return terminal.core_share(60), terminal.peak_mib()


@contextlib.contextmanager
def checked_out(commit):
    """A folder with that commit's package in it, compiled."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", commit, "raytop"], cwd=str(ROOT), stdout=subprocess.PIPE
        )
        if archive.returncode:
            raise Skipped(f"needs a clone that has commit {commit}")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        compileall.compile_dir(folder, quiet=1)
        yield folder


def unchanged():
    """What is written while the cluster stands still."""
    # The overview's graphs move with time, even where the readings do not. This view has none.
    arguments = ("--view", "actors", "--filter", "policy")
    with server("tests.support.replay", RECORDING) as url, Terminal(
        "--master", url, *arguments
    ) as terminal:
        terminal.wait_for(r"policy-3.* run ")
        terminal.listen(5)
        list(terminal.frames())
        first, changed = len(terminal.writes), set()
        terminal.screen.drawn = changed
        before = terminal.lines()
        terminal.listen(20)
        after = terminal.text().split("\n")
    clock = CLOCK.search(after[0])
    # An age that has ticked on is a change, and may be drawn.
    stray = [(row, column) for row, column in changed if before[row] == after[row]]
    stray += [(row, column) for row, column in changed if row == 0 and column < clock.start()]
    size = sum(len(data) for _, data in terminal.writes[first:])
    evidence = f"{size / 20:.0f} bytes a second in all"
    yield Row("cells written to an unchanged screen", str(len(stray)), "0", not stray, evidence)


def first_frame():
    """The first frame, from a head that takes the connection and never answers."""
    times = []
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        silent.listen(128)
        for _ in range(7):
            with Terminal("--master", f"127.0.0.1:{silent.getsockname()[1]}") as terminal:
                times.append(terminal.wait_for("q quit", timeout_s=9))
    figure = f"{1000 * statistics.median(times):.0f} ms"
    yield Row("the first frame", figure, "before any reply", True, "")
