"""Jobs: fetches their list, and works out what each one holds."""

import re
from collections import defaultdict
from typing import (
    Any,
    DefaultDict,
    Dict,
    List,
    Optional,
    Sequence,
    Tuple,
)

from raytop.latency import yield_to_ui
from raytop.model import (
    Actor,
    Job,
    Node,
    PlacementGroup,
    Sources,
)
from raytop.sources.ray.actors import count_states
from raytop.sources.ray.api import (
    collect,
)
from raytop.sources.ray.fields import (
    command,
    identifier,
    integer,
    last_lines,
    moment,
    record,
    root_cause_line,
    string,
)
from raytop.sources.ray.owners import Holder
from raytop.sources.ray.route import Known, Route


def listed_job(row: Any) -> Optional[Job]:
    get = record(row).get
    job_id, submission_id = identifier(get("job_id")), string(get("submission_id"))
    if not job_id and not submission_id:
        return None
    status = string(get("status"))
    lines = last_lines(get("message"), 60 if status == "FAILED" else 2)
    if "runtime_env" in str(get("message"))[:200]:
        # A failed set-up quotes the whole runtime_env, secrets and all.
        lines = tuple(re.sub(r"\{.*", "{...}", line) for line in lines)
    exit_code = get("driver_exit_code")
    return Job(
        id=job_id,
        submission_id=submission_id,
        status=status,
        entrypoint=command(get("entrypoint")),
        start_time=moment(get("start_time")),
        end_time=moment(get("end_time")),
        driver_pid=integer(record(get("driver_info")).get("pid")) or None,
        driver_node_id=identifier(get("driver_node_id")),
        exit_code=exit_code if type(exit_code) is int and abs(exit_code) < 1 << 32 else None,
        error=root_cause_line(lines) if status == "FAILED" else None,
        message=lines,
    )


def _fetch(known: Known) -> Tuple[Job, ...]:
    jobs: List[Job] = []
    known.api.each("/api/jobs/", r"^\s*\[", collect(jobs, listed_job))
    return tuple(jobs)


def recent_jobs(known: Known) -> Tuple[Job, ...]:
    """The jobs that are active or ended within --since, with times on the head's clock."""
    return known.value(Sources.JOBS) or ()


def find_job(known: Known, label: str) -> Optional[Job]:
    return next((job for job in recent_jobs(known) if job.label == label), None)


def assemble_jobs(
    jobs: Sequence[Job],
    nodes: Sequence[Node],
    holders: Optional[Dict[str, List[Holder]]],
    groups: Sequence[PlacementGroup],
    actors: Optional[Sequence[Actor]],
    skew_s: float,
) -> List[Job]:
    """`holders` and `actors` are None when their source has not answered."""
    held = _gpus_held(nodes, holders or {}, groups)
    utils: DefaultDict[Optional[str], List[float]] = defaultdict(list)
    for node in nodes:
        yield_to_ui()
        for gpu in node.gpus if node.fresh else ():
            if gpu.util_percent is not None:
                for label in {owner.job for owner in gpu.owners}:
                    utils[label].append(gpu.util_percent)
    members: DefaultDict[Optional[str], List[Actor]] = defaultdict(list)
    for actor in actors or ():
        members[actor.job].append(actor)
    result = []
    for job in jobs:
        label, known = job.label, utils.get(job.label)
        result.append(
            job._replace(
                start_time=job.start_time and job.start_time - skew_s,
                end_time=job.end_time and job.end_time - skew_s,
                message=job.message[-12:],
                gpus_held=None if holders is None else round(held.get(label, 0), 3),
                gpu_util_percent=round(sum(known) / len(known), 1) if known else None,
                actor_counts=None if actors is None else count_states(members.get(label, ())),
            )
        )
    result.sort(key=_place)
    return result


def _place(job: Job) -> Tuple[Any, ...]:
    running = job.status == "RUNNING"
    latest = job.end_time or job.start_time or 0
    return (not running, not job.active, -(job.gpus_held or 0), -latest, job.label)


def _gpus_held(
    nodes: Sequence[Node], holders: Dict[str, List[Holder]], groups: Sequence[PlacementGroup]
) -> Dict[Optional[str], float]:
    """A bundle is held whether or not a worker uses it."""
    direct: DefaultDict[Optional[str], float] = defaultdict(float)
    grouped: DefaultDict[Optional[str], float] = defaultdict(float)
    bundled: DefaultDict[Optional[str], float] = defaultdict(float)
    live = {node.id for node in nodes if node.gpus}
    for node_id in live:
        yield_to_ui()
        for holder in holders.get(node_id, ()):
            tally = grouped if holder.worker.in_group else direct
            tally[holder.job] += sum(holder.worker.shares.values())
    for group in groups:
        placed = (bundle for bundle in group.bundles if bundle.node_id in live)
        bundled[group.job] += sum(bundle.resources.get("GPU", 0) for bundle in placed)
    labels = {*direct, *grouped, *bundled}
    return {label: direct[label] + max(grouped[label], bundled[label]) for label in labels}


ROUTE = Route(Sources.JOBS, _fetch)
