"""Reads from the Serve controller's log why it killed replicas.

Serve's status has only the last failed start, and of a failed health check not even the error.
"""

import re
from typing import Dict, NamedTuple, Optional, Tuple

from raytop.logs.errors import cause_in
from raytop.sources.ray.fields import last_lines, string

_ENTRY = r"(?m)^(?=(?:\x1b\[[\d;]*m)?(?:INFO|WARNING|ERROR) \d{4}-)"
_REPLICA = r"Replica\(id='(\w+)', deployment='([^'\n]*)', app='([^'\n]*)'\)"


class Death(NamedTuple):
    deployment: Optional[str]  # its label
    error: str
    kind: Optional[str] = None  # as Job.error_kind
    detail: Tuple[str, ...] = ()


def deaths_in(log: str) -> Dict[str, Death]:
    """By replica id, the oldest first. A failed check counts only once Serve has acted on it."""
    starts = [found.start() for found in re.finditer(_ENTRY, log)]
    deaths: Dict[str, Death] = {}
    failed_checks: Dict[str, str] = {}
    for start, end in zip(starts, [*starts[1:], len(log)]):
        entry = log[start:end]
        heading = entry.partition("\n")[0][:1000]
        named = re.search(_REPLICA, heading)
        if not named:
            continue
        replica_id, label = named.group(1), string(f"{named.group(3)}/{named.group(2)}")
        if "Health check for " in heading:
            failed_checks[replica_id] = entry
        elif "Didn't receive health check response" in heading:
            failed_checks[replica_id] = ""
        elif "the replica will be stopped" in heading:
            deaths[replica_id] = _death(label, entry)
        elif "failed the health check" in heading and replica_id in failed_checks:
            check = failed_checks[replica_id]
            silent = Death(label, "it did not answer its health checks")
            deaths[replica_id] = _death(label, check) if check else silent
    return deaths


def _death(label: Optional[str], entry: str) -> Death:
    cause, lines = cause_in(entry[-20_000:]), last_lines(entry, 12)
    return Death(label, cause.line or lines[-1].strip(), cause.kind, lines)
