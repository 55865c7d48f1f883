"""What a worker does to its GPU, as a pure function of the time."""

import math
from typing import Callable, NamedTuple

CARD_MIB = 81559
IDLE_WATTS = 72.0


class Draw(NamedTuple):
    util: float
    mib: float
    watts: float


Load = Callable[[float, int], Draw]  # (seconds since the demo started, the worker's number)


def wobble(t: float, seed: int) -> float:
    """Between -1 and 1. It stands in for noise, and needs no state."""
    return 0.6 * math.sin(t * 0.37 + seed * 1.7) + 0.4 * math.sin(t * 0.113 + seed * 2.9)


def steady(util: float, mib: float, swing: float = 3.0) -> Load:
    def load(t: float, seed: int) -> Draw:
        now = min(max(util + swing * wobble(t, seed), 0.0), 100.0)
        return Draw(now, mib, IDLE_WATTS + now * (5.8 + 0.35 * wobble(t * 3, seed + 7)))

    return load


def idle(mib: float) -> Load:
    return steady(0, mib, swing=0)


def spinning(mib: float) -> Load:
    """A collective that waits for a lost peer: busy by the counter, but drawing little."""
    return lambda t, seed: Draw(100.0, mib, 128.0 + wobble(t, seed))


def leaking(mib: float, mib_per_s: float) -> Load:
    busy = steady(95, mib)
    return lambda t, seed: busy(t, seed)._replace(mib=min(mib + mib_per_s * t, CARD_MIB - 500))


def switching(before: Load, at_s: float, after: Load) -> Load:
    return lambda t, seed: (before if t < at_s else after)(t, seed)


def alternating(first: Load, first_s: float, second: Load, second_s: float) -> Load:
    return lambda t, seed: (first if t % (first_s + second_s) < first_s else second)(t, seed)
