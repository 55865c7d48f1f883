"""One running probe: which parts to ask it for, and the sample that its answers make."""

import math
from typing import Dict, List, Optional, Tuple

from raytop.model import Gpu
from raytop.sources.hosts import nvidia, probe_answers, rdma
from raytop.sources.hosts.probe_script import GPUS, HEALTH, LINKS, MACHINE, PARTS, PORTS, USERS
from raytop.sources.hosts.samples import HostSample

# The node's clock ticks every 10 ms, so rates over a shorter span would be mostly noise.
SHORTEST_SPAN_S = 0.4
SECOND_SAMPLE_S = 0.5
_REST_S = {
    MACHINE: SHORTEST_SPAN_S, PORTS: SHORTEST_SPAN_S, GPUS: 0.0, USERS: 5.0, LINKS: 10.0,
    HEALTH: 60.0,
}  # fmt: skip
_ASK_AGAIN_S = 1.0
_MOST_LINES = 5000


class _Part:
    def __init__(self) -> None:
        self.lines: List[str] = []
        self.last_lines: Optional[List[str]] = None
        self.answers = 0
        self.asked = self.answered = -math.inf
        self.waiting_since: Optional[float] = None
        self.took_s = 0.0
        self.overdue = False


class Probe:
    def __init__(self, via: str, patience_s: float) -> None:
        self.sample = HostSample(gpus_note="waiting for the first GPU readings", via=via)
        self.complete = False  # each part has answered, twice where rates need it, or is overdue
        self.routine = False  # it is complete, and no part is overdue
        self._patience_s = patience_s
        self._parts = {name: _Part() for name in PARTS}

    def due(self, now: float, new_round: bool) -> List[str]:
        """The parts to ask for. Rates need a second sample, which does not wait for a round."""
        if new_round:
            return [name for name, part in self._parts.items() if now >= part.asked + _REST_S[name]]
        return [name for name in PARTS if now >= self._due_between_rounds(name)]

    def _due_between_rounds(self, name: str) -> float:
        part = self._parts[name]
        if part.waiting_since is not None:
            # A request is dropped while that part still runs, and no round may come to repeat it.
            return part.asked + _ASK_AGAIN_S if part.answers < 2 and not part.overdue else math.inf
        if part.answers == 1 and name in (MACHINE, PORTS):
            return part.answered + SECOND_SAMPLE_S
        return math.inf if part.answers else -math.inf

    def asked(self, names: List[str], now: float) -> None:
        for part in map(self._parts.__getitem__, names):
            part.asked = now
            if part.waiting_since is None:
                part.waiting_since = now

    def take(self, line: str, now: float) -> bool:
        """True when the line ends an answer. Anything else that the host prints is ignored."""
        part = self._parts.get(line[1:2]) if line.startswith("@") else None
        if part is None:
            return False
        if line[2:3] == " ":
            if len(part.lines) < _MOST_LINES:
                part.lines.append(line[3:])
            return False
        lines, part.lines = part.lines, []
        # A shared channel also answers what other hosts were asked, too soon for a rate.
        unasked = part.waiting_since is None and part.answers and line[1] in (MACHINE, PORTS)
        if line[2:] != "." or unasked:
            return False
        part.took_s = 0.0 if part.waiting_since is None else now - part.waiting_since
        # Users, and idle GPUs, mostly repeat themselves. The other parts hold the node's clock.
        if part.overdue or lines != part.last_lines or line[1] in (MACHINE, PORTS):
            try:
                self.sample, part.last_lines = self._with(line[1], lines), lines
            except (ValueError, LookupError, ArithmeticError):
                return False  # one thread reads every host; this one now counts as unanswered
        part.waiting_since, part.overdue = None, False
        part.answers, part.answered = part.answers + 1, now
        if not self.routine:
            self._review()
        return True

    def _with(self, name: str, lines: List[str]) -> HostSample:
        last = self.sample
        if name == MACHINE:
            return last._replace(machine=probe_answers.machine(lines), machine_before=last.machine)
        if name == PORTS:
            ports = rdma.without_flushes(rdma.parse_ports(lines), last.ports)
            return last._replace(ports=ports, ports_before=last.ports, ports_note=None)
        if name == USERS:
            users, note = probe_answers.users(lines)
            return last._replace(users=users, users_note=note)
        if name == LINKS:
            return last._replace(links=probe_answers.links(lines))
        if name == HEALTH:
            return last._replace(health=probe_answers.health(lines))
        gpus, note = probe_answers.gpus(lines)
        if note:
            return self._without_gpu_readings(note)
        return last._replace(gpus=_with_vanished(gpus, last.gpus or ()), gpus_note=None)

    def _without_gpu_readings(self, note: str) -> HostSample:
        gpus = tuple(_blank(gpu, note) for gpu in self.sample.gpus or ())
        return self.sample._replace(gpus=gpus, gpus_note=note)

    def expire(self, now: float) -> bool:
        """Drops the readings of parts that have stopped answering. True if there were any."""
        late = [
            name
            for name, part in self._parts.items()
            if part.waiting_since is not None
            and not part.overdue
            and now >= part.waiting_since + self._patience_s
        ]
        for name in late:
            self._parts[name].overdue = True
            if name == GPUS:
                self.sample = self._without_gpu_readings("the GPU driver's tool does not answer")
            elif name == PORTS:
                self.sample = self.sample._replace(ports_note="reading the RDMA counters hangs")
            elif name == USERS:
                note = "listing the processes that use RDMA hangs"
                self.sample = self.sample._replace(users=None, users_note=note)
            elif name == LINKS:
                self.sample = self.sample._replace(links={})
        if late:
            self._review()
        return bool(late)

    def _review(self) -> None:
        parts = self._parts.items()
        self.complete = all(
            p.overdue or p.answers > (name in (MACHINE, PORTS)) for name, p in parts
        )
        self.routine = self.complete and not any(part.overdue for _, part in parts)

    def age_s(self, now: float) -> float:
        """The age of the oldest reading in `sample`, but for the parts that are asked seldom."""
        parts = (self._parts[name] for name in (MACHINE, PORTS, GPUS))
        return now - min((p.answered for p in parts if p.answers and not p.overdue), default=now)

    @property
    def silent_since(self) -> Optional[float]:
        """Set when not even /proc is answered for: the machine or the way to it is gone."""
        part = self._parts[MACHINE]
        return part.waiting_since if part.overdue else None

    @property
    def heard(self) -> bool:
        return self._parts[MACHINE].answers > 0

    def expected_until(self, grace_s: float) -> float:
        """Until when a snapshot should wait for answers that usually come within `grace_s`."""
        return max(
            -math.inf if part.waiting_since is None or part.took_s > grace_s
            else part.waiting_since + grace_s
            for part in self._parts.values()
        )  # fmt: skip

    def next_time(self) -> float:
        """When `due` or `expire` next has work."""
        overdue_at = (
            part.waiting_since + self._patience_s
            for part in self._parts.values()
            if part.waiting_since is not None and not part.overdue
        )
        return min(*map(self._due_between_rounds, PARTS), *overdue_at)


def _blank(gpu: Gpu, note: str) -> Gpu:
    return Gpu(
        gpu.index, gpu.name, uuid=gpu.uuid, lost=gpu.lost, note=gpu.note if gpu.lost else note
    )


def _with_vanished(gpus: Tuple[Gpu, ...], before: Tuple[Gpu, ...]) -> Tuple[Gpu, ...]:
    """A GPU that falls off the bus may simply leave the list, and the rest be renumbered."""
    if len(gpus) >= len(before):
        return gpus
    listed: Dict[int, Gpu] = {gpu.index: gpu for gpu in gpus}
    uuids = {gpu.uuid for gpu in gpus}
    for gpu in before:
        gone = gpu.uuid not in uuids if gpu.uuid else gpu.index not in listed
        if gone and len(listed) < len(before):
            index = nvidia.free_index(listed) if gpu.index in listed else gpu.index
            blank = _blank(gpu, "the driver no longer lists it")
            listed[index] = blank._replace(index=index, lost=True)
    return tuple(listed[index] for index in sorted(listed))
