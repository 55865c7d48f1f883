"""One node's scrape, cut down to the machine's readings and the series that subjects ask for."""

import functools
from typing import Any, Callable, Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Tuple

from raytop.errors import Problem
from raytop.model import MIB, STALE_S, Gpu, Sources
from raytop.polling.poller import Key
from raytop.sources.prometheus import Parser, Sample
from raytop.sources.ray.fields import identifier, integer, number, string
from raytop.sources.ray.route import Context, JoinContext

_HOST_FIELDS = {
    "ray_node_cpu_utilization": "cpu_percent",
    "ray_node_cpu_count": "cpu_count",
    "ray_node_mem_used": "mem_used_bytes",
    "ray_node_mem_total": "mem_total_bytes",
    "ray_node_mem_available": "mem_available_bytes",
    "ray_node_mem_shared_bytes": "mem_shared_bytes",
    "ray_node_disk_io_read_speed": "disk_read_bytes_per_s",
    "ray_node_disk_io_write_speed": "disk_write_bytes_per_s",
    "ray_node_disk_read_iops": "disk_reads_per_s",
    "ray_node_disk_write_iops": "disk_writes_per_s",
    "ray_node_network_receive_speed": "net_rx_bytes_per_s",
    "ray_node_network_send_speed": "net_tx_bytes_per_s",
    "ray_node_network_received": "net_rx_bytes",
    "ray_node_network_sent": "net_tx_bytes",
}
_UTIL, _USED, _FREE = "ray_node_gpus_utilization", "ray_node_gram_used", "ray_node_gram_available"
_POWER, _TEMPERATURE = "ray_node_gpu_power_milliwatts", "ray_node_gpu_temperature_celsius"
_GPU_SERIES = (_UTIL, _USED, _FREE, _POWER, _TEMPERATURE)
_TRAIN_FIELDS = {
    "ray_train_controller_state": "state",
    "ray_train_worker_group_start_total_time_s": "worker_group_start_s",
    "ray_train_worker_group_shutdown_total_time_s": "worker_group_shutdown_s",
    "ray_train_report_total_blocked_time_s": "blocked_s",
    "ray_train_checkpoint_sync_total_time_s": "sync_s",
    "ray_train_checkpoint_transfer_total_time_s": "transfer_s",
}
# In these releases a scrape empties the gauges, and so blanks the site's own Prometheus.
DRAINING_RELEASES = ((2, 50), (2, 56))
METRICS: Key[Optional[str]] = Key(Sources.METRICS)  # a note on what is not scraped
WANTED = (*_HOST_FIELDS, *_GPU_SERIES, *_TRAIN_FIELDS)


class Series(NamedTuple):
    """What a subject reads from the metrics ports. List it in `scrape.SUBJECTS`."""

    prefixes: Tuple[str, ...]  # a scrape with no such line is not searched for the names
    names: Tuple[str, ...]
    # The nodes that export them. These are scraped first, and a snapshot waits for them.
    # It is called on the main thread, and may read the nodes, the live actors and the jobs.
    nodes: Callable[[Context], FrozenSet[str]]


class TrainPoint(NamedTuple):
    run_id: str
    run_name: Optional[str]
    field: str  # of TrainRun or Rank
    value: float
    state: Optional[str]
    rank: Optional[int]
    actor_id: Optional[str]


class Scrape(NamedTuple):
    host: Dict[str, Any]  # fields of Node
    gpus: Dict[int, Gpu]
    train: Tuple[TrainPoint, ...]
    bad_lines: int
    changed_at: float  # on the steady clock: Ray's series sometimes freeze
    # None where no subject was looked for. Values are finite; labels are not yet cleaned.
    samples: Optional[Dict[Series, List[Sample]]] = None


@functools.lru_cache(None)
def _parser(names: Tuple[str, ...]) -> Parser:
    return Parser(names)


def read_scrape(
    body: bytes,
    session: Optional[str],
    last: Optional[Scrape],
    now: float,
    subjects: Sequence[Series] = (),
) -> Scrape:
    present = [each for each in subjects if any(name.encode() in body for name in each.prefixes)]
    subject_of = {name: each for each in present for name in each.names}
    samples, bad_lines = _parser((*WANTED, *subject_of)).parse(body)
    if not samples and body.lstrip().startswith(b"<"):
        raise Problem("the metrics port answers with a web page")
    ours = [s for s in samples if not session or s.labels.get("SessionName", session) == session]
    if samples and not ours:
        raise Problem("the metrics port belongs to another Ray cluster")
    host: Dict[str, Any] = {}
    readings: Dict[int, Dict[str, Any]] = {}
    train: List[TrainPoint] = []
    by_subject: Dict[Series, List[Sample]] = {}
    for sample in ours:
        name, value = sample.name, number(sample.value)
        if name in _GPU_SERIES:
            index = integer(sample.labels.get("GpuIndex"))
            if index is not None:
                readings.setdefault(index, {"name": sample.labels.get("GpuDeviceName")})[name] = (
                    value
                )
        elif value is not None and name in _HOST_FIELDS:
            field = _HOST_FIELDS[name]
            host[field] = int(value) if field.endswith("_bytes") else value
        elif value is not None and name in _TRAIN_FIELDS:
            train.append(_train_point(sample))
        elif value is not None and name in subject_of:
            by_subject.setdefault(subject_of[name], []).append(sample)
    gpus = {index: _gpu(index, series) for index, series in readings.items()}
    changed_at = last.changed_at if last and (last.host, last.gpus) == (host, gpus) else now
    return Scrape(host, gpus, tuple(train), bad_lines, changed_at, by_subject if subjects else None)


def _gpu(index: int, series: Dict[str, Any]) -> Gpu:
    used, free, milliwatts = series.get(_USED), series.get(_FREE), series.get(_POWER)
    total = None if used is None or free is None else int((used + free) * MIB) or None
    return Gpu(
        index,
        string(series["name"]),
        series.get(_UTIL),
        integer(used, MIB) if total else None,
        total,
        None if milliwatts is None else milliwatts / 1000,
        temperature_c=series.get(_TEMPERATURE),
    )


def _train_point(sample: Sample) -> TrainPoint:
    label = sample.labels.get
    name = string(label("ray_train_run_name"))
    return TrainPoint(
        string(label("ray_train_run_id")) or name or "",
        name,
        _TRAIN_FIELDS[sample.name],
        sample.value,
        string(label("ray_train_controller_state")),
        integer(label("ray_train_worker_world_rank")),
        identifier(label("ray_train_worker_actor_id")),
    )


def scrape_name(node_id: str) -> Key[Scrape]:
    return Key(f"scrape:{node_id}")


class Scraped(NamedTuple):
    """One subject's samples from one node."""

    samples: Sequence[Sample] = ()
    time: Optional[float] = None  # on the steady clock
    missing: Optional[str] = None  # why there is no fresh scrape


def scraped(context: JoinContext, series: Series, node_id: Optional[str]) -> Scraped:
    reading = context.reading(scrape_name(node_id or ""))
    scrape: Optional[Scrape] = reading.value
    is_fresh = reading.time is not None and context.now - reading.time <= STALE_S
    if is_fresh and scrape and scrape.samples is not None:
        return Scraped(scrape.samples.get(series, ()), reading.time)
    if reading.error:
        return Scraped(missing=f"a metrics port gave nothing ({reading.error})")
    if Sources.METRICS not in context.state:
        return Scraped(missing="the metrics ports are not scraped")
    note = context.value(METRICS)
    return Scraped(missing=f"metrics are {note}" if note else "a node has no recent scrape")
