"""What a probe or an exporter says of one machine, before any rate is worked out."""

from typing import Any, Dict, NamedTuple, Optional, Tuple, Union

from raytop.model import Gpu, RdmaUser, Sources

NO_ADDRESS = "Ray gives no name or address for it that works from here"
PATIENCE = 0.8  # of the time-out, so that a snapshot can still say who is late
_LARGEST = 2.0**64


def probe_name(key: str) -> str:
    return f"{Sources.SSH}:{key}"


def exporter_name(port: int, key: str) -> str:
    return f"{Sources.EXPORTER}:{port}:{key}"


class MachineCounters(NamedTuple):
    time_s: float  # on the machine's own clock
    cpu_busy: Optional[float] = None
    cpu_total: Optional[float] = None
    cpu_count: Optional[int] = None
    mem_total_bytes: Optional[int] = None
    mem_available_bytes: Optional[int] = None
    mem_shared_bytes: Optional[int] = None
    interfaces: Dict[str, Tuple[float, float]] = {}  # name -> bytes in and out


class PortCounters(NamedTuple):
    device: str
    port: int
    time_s: float  # on the machine's own clock
    state: Optional[str] = None
    link_layer: Optional[str] = None
    rate_bytes_per_s: Optional[float] = None
    counters: Dict[str, float] = {}  # by sysfs file name, in that file's unit


Ports = Tuple[PortCounters, ...]
# By device and port. Port 0 stands for every port of the device.
Users = Dict[Tuple[str, int], Tuple[RdmaUser, ...]]
# More fields of Gpu, by the GPU's UUID or index.
Extras = Dict[Union[str, int], Dict[str, Any]]


class HostSample(NamedTuple):
    """The latest of each part, and the one before where rates need it. None is unknown."""

    machine: Optional[MachineCounters] = None
    machine_before: Optional[MachineCounters] = None
    ports: Optional[Ports] = None
    ports_before: Optional[Ports] = None
    ports_note: Optional[str] = None  # when set, the counters in `ports` are old
    gpus: Optional[Tuple[Gpu, ...]] = None
    gpus_note: Optional[str] = None
    users: Optional[Users] = None
    users_note: Optional[str] = None
    via: str = Sources.SSH
    links: Extras = {}
    health: Extras = {}


def number(text: Any, most: float = _LARGEST) -> Optional[float]:
    """A reading from 0 to `most`. `[N/A]`, NaN and the drivers' sentinels are unknown."""
    try:
        value = float(text)
    except (TypeError, ValueError, OverflowError):
        return None
    return value if 0 <= value <= most else None


def to_int(value: Optional[float], unit: int = 1) -> Optional[int]:
    return None if value is None else int(value * unit)


def known(**fields: Any) -> Dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
