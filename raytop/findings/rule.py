"""A rule: its kind, its description, and the function that finds it."""

from typing import Callable, Dict, Iterator, NamedTuple, Optional, Tuple

from raytop.findings.context import RuleContext
from raytop.model import Finding

Check = Callable[[RuleContext], Iterator[Finding]]


class Rule(NamedTuple):
    kind: str  # scripts rely on it
    description: str
    order: int  # among findings of one severity: causes come before their symptoms
    check: Check
    # While this field of a Gpu or a Node is unknown, a warning stays, marked "last seen".
    gpu_reading: Optional[str] = None
    node_reading: Optional[str] = None
    ends_with_job: bool = False


DECLARED: Dict[str, Rule] = {}


def rule(
    kind: str,
    description: str,
    order: int = 1000,
    gpu_reading: Optional[str] = None,
    node_reading: Optional[str] = None,
    ends_with_job: bool = False,
) -> Callable[[Check], Check]:
    """Declares a kind. A function that finds two kinds has two of these."""

    def declare(check: Check) -> Check:
        DECLARED[kind] = Rule(
            kind, description, order, check, gpu_reading, node_reading, ends_with_job
        )
        return check

    return declare


Identity = Tuple[str, str, Optional[str]]


def identity(finding: Finding) -> Identity:
    """Equal for one problem from snapshot to snapshot, while its numbers change."""
    place = finding.node_id or (finding.jobs[0] if finding.jobs else None)
    return finding.kind, finding.subject, place
