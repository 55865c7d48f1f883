"""The live screen, through a pty."""

import itertools
import math
import re
import statistics

from tests.bench.measure import at_most, reported, simulator
from tests.bench.terminal import Terminal

TABS_ROW = 3
HAS_DATA = r"\d+ alive.*\n.*ACTORS \d"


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
