"""Numbers as people read them. Unknown is `?`."""

import time
from typing import Mapping, Optional

UNKNOWN = "?"
GIGABIT = 1e9 / 8  # in bytes


def whole(value: Optional[float], unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def amount(value: Optional[float]) -> str:
    """A count that may be fractional, such as half a GPU."""
    return UNKNOWN if value is None else f"{value:.3f}".rstrip("0").rstrip(".")


def size(value: Optional[float]) -> str:
    """Bytes, in powers of 1024."""
    return _scaled(value, 1024, "BKMGTP")


def count(value: Optional[float]) -> str:
    return _scaled(value, 1000, " kMGTP").rstrip()


def _scaled(value: Optional[float], step: int, suffixes: str) -> str:
    if value is None:
        return UNKNOWN
    power = 0
    while value >= 999.5 and power < len(suffixes) - 1:
        value, power = value / step, power + 1
    return f"{value:.{1 if 0 < value < 9.95 and (power or value % 1) else 0}f}{suffixes[power]}"


def speed(bytes_per_s: Optional[float]) -> str:
    return UNKNOWN if bytes_per_s is None else size(round(bytes_per_s)).rstrip("B") + "B/s"


def gigabits(bytes_per_s: Optional[float]) -> str:
    if bytes_per_s is None:
        return UNKNOWN
    rate = bytes_per_s / GIGABIT
    return f"{rate:.{int(rate < 99.95)}f}"


def duration(seconds: Optional[float]) -> str:
    if seconds is None:
        return UNKNOWN
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    hours, days = minutes // 60, minutes // 1440
    if days:
        return f"{days}d{hours % 24:02}h"
    if hours:
        return f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m" if minutes else f"{rest}s"


def step_time(seconds: float) -> str:
    """Finer than `duration`, since steps are compared."""
    if seconds >= 600:
        return duration(seconds)
    return f"{seconds:.0f}s" if seconds >= 9.95 else f"{seconds:.2g}s"


def metric(value: float) -> str:
    """A loss or the like."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def local_time(moment: Optional[float], form: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return UNKNOWN if moment is None else time.strftime(form, time.localtime(moment))
    except (OverflowError, OSError, ValueError):
        return UNKNOWN


def utc_time(moment: float) -> str:
    try:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
    except (OverflowError, OSError, ValueError):
        return UNKNOWN


def resource_amount(name: str, value: Optional[float]) -> str:
    return size(value) if name in ("memory", "object_store_memory") else amount(value)


def resources(wanted: Mapping[str, float]) -> str:
    """`16 GPU, 1 CPU`, the GPUs first."""
    names = sorted(wanted, key=lambda name: (name != "GPU", name))
    return ", ".join(f"{resource_amount(name, wanted[name])} {name}" for name in names)
