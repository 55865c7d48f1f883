"""How old each node's readings are, though a node dates them by a clock that may be off."""

from typing import Dict, NamedTuple, Optional

RENEWED_S = 5.0  # an agent reports this often
WATCH_S = 7.0  # readings that stand still for this long have stopped
# Readings this far behind the head's clock may be new ones from a slow clock. Past five minutes
# they are not: Slurm's and Kerberos' logins fail on such a node.
_DOUBTFUL_S = (25.0, 300.0)


class Clocks(NamedTuple):
    """Each field is by node id."""

    reported_at: Dict[str, float] = {}  # on the node's clock
    ages_s: Dict[str, float] = {}  # when the reply came
    behind_s: Dict[str, float] = {}  # the least by which its clock is behind the head's
    doubted: Dict[str, float] = {}  # how long readings that only look old have been watched


def compare(
    reported_at: Dict[str, float], head_time: float, last: Clocks, since_last_s: float
) -> Clocks:
    """Ages go by the head's clock, but a reading that changed is new, whatever its date."""
    clocks = Clocks(reported_at, {}, {}, {})
    for node_id, at in reported_at.items():
        lag_s = max(head_time - at, 0.0)
        before, behind_s = last.reported_at.get(node_id), last.behind_s.get(node_id, 0.0)
        if before == at:
            clocks.ages_s[node_id] = last.ages_s[node_id] + since_last_s
            watched_s = last.doubted.get(node_id, WATCH_S) + since_last_s
            if watched_s < WATCH_S:
                clocks.doubted[node_id] = watched_s
        elif before is None:
            clocks.ages_s[node_id] = lag_s
            if _DOUBTFUL_S[0] < lag_s <= _DOUBTFUL_S[1]:
                clocks.doubted[node_id] = 0.0
        else:
            behind_s = min(max(behind_s, lag_s - since_last_s - RENEWED_S), lag_s)
            clocks.ages_s[node_id] = lag_s - behind_s
        if behind_s:
            clocks.behind_s[node_id] = behind_s
    return clocks


def corrected(clocks: Clocks, behind_s: Optional[Dict[str, float]]) -> Clocks:
    """With what a second look found out about the doubted nodes."""
    known = {key: behind_s[key] for key in clocks.doubted if behind_s and key in behind_s}
    if not known:
        return clocks
    return Clocks(
        clocks.reported_at,
        {key: max(age_s - known.get(key, 0.0), 0.0) for key, age_s in clocks.ages_s.items()},
        {**clocks.behind_s, **known},
        {key: watched_s for key, watched_s in clocks.doubted.items() if key not in known},
    )
