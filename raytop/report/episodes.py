"""The findings of many snapshots as a timeline: each problem once, from when to when."""

from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from raytop.findings.rule import Identity, identity
from raytop.model import INFO, SEVERITY_RANK, Finding

MOST_EPISODES = 2000  # of warnings and worse; and a tenth as many that never got past info
FLICKER_S = 60.0  # a finding that is back within this time never left


class Episode(NamedTuple):
    kind: str
    severity: str  # its worst
    subject: str
    message: str  # as it read when it first had that severity
    jobs: Tuple[str, ...]
    since: Optional[float]  # may be before the recording starts
    first_seen: float
    last_seen: float
    cleared: Optional[float] = None  # the first snapshot without it; None if there is none
    node_id: Optional[str] = None


class Episodes:
    def __init__(self) -> None:
        self.omitted = 0
        self._open: Dict[Identity, Episode] = {}
        self._closed: Dict[bool, List[Episode]] = {True: [], False: []}

    def add(self, time: float, findings: Iterable[Finding]) -> None:
        present: Dict[Identity, Finding] = {}
        for finding in findings:
            present.setdefault(identity(finding), finding)
        for key, episode in list(self._open.items()):
            if episode.cleared is not None and abs(time - episode.cleared) > FLICKER_S:
                self._close(self._open.pop(key))
            elif episode.cleared is None and key not in present:
                self._open[key] = episode._replace(cleared=time)
        for key, finding in present.items():
            known = self._open.get(key)
            if known is None or _rank(finding.severity) > _rank(known.severity):
                first, since = (known.first_seen, known.since) if known else (time, finding.since)
                known = Episode(
                    *finding[:4], finding.jobs, since, first, time, None, finding.node_id
                )
            self._open[key] = known._replace(last_seen=time, cleared=None)

    def finish(self) -> Tuple[Episode, ...]:
        for episode in self._open.values():
            self._close(episode)
        self._open = {}
        episodes = self._closed[False] + self._closed[True]
        return tuple(sorted(episodes, key=lambda each: (each.first_seen, -_rank(each.severity))))

    def _close(self, episode: Episode) -> None:
        minor = episode.severity == INFO
        if len(self._closed[minor]) < MOST_EPISODES // (10 if minor else 1):
            self._closed[minor].append(episode)
        else:
            self.omitted += 1


def _rank(severity: str) -> int:
    return SEVERITY_RANK.get(severity, 0)
