"""The part of a cluster that is active or ended lately."""

from typing import Optional, Set

from raytop.model import DEAD, ENDED, Cluster


def recent(cluster: Cluster, since_s: float, keep_job: Optional[str] = None) -> Cluster:
    """Leaves out the jobs, nodes and actors that ended over `since_s` ago, and counts them.

    Whatever a finding or a remaining record refers to stays, and so does the job with the label
    `keep_job`. Totals, such as `actor_counts`, still cover everything.
    """
    cutoff = cluster.time - since_s
    current = [
        job for job in cluster.jobs if (job.end_time or job.start_time or cutoff) >= cutoff
        or job.active or job.status is None
    ]  # fmt: skip
    labels: Set[Optional[str]] = {job.label for job in current}
    # Ray's list gives no time for a death, and raytop asks only for those of failures.
    all_young = (cluster.start_time or 0) >= cutoff
    young = {job.label for job in current if not job.active or (job.start_time or 0) >= cutoff}
    listed = {job.label for job in cluster.jobs} if len(current) < len(cluster.jobs) else labels
    lost = {n.id for n in cluster.nodes if (n.end_time or 0) >= cutoff and not n.expected_death}
    named = {finding.actor_id for finding in cluster.findings}
    actors = [
        actor
        for actor in cluster.actors
        if actor.state != DEAD
        or actor.id in named
        or (
            actor.end_time >= cutoff
            if actor.end_time
            else all_young
            or actor.job in young
            or (actor.node_id in lost and actor.job in labels)
            or (actor.death_kind != ENDED and (actor.job in labels or actor.job not in listed))
        )
    ]
    jobs = current
    if len(current) < len(cluster.jobs):
        labels.update(actor.job for actor in actors)
        labels.update(group.job for group in cluster.placement_groups)
        labels.update(demand.job for demand in cluster.demands)
        labels.update(label for finding in cluster.findings for label in finding.jobs)
        labels.update(each.job for each in cluster.serve_deployments)
        labels.add(keep_job)
        jobs = [job for job in cluster.jobs if job.label in labels]
    node_ids = {finding.node_id for finding in cluster.findings}
    node_ids.update(actor.node_id for actor in actors)
    nodes = [
        node
        for node in cluster.nodes
        if node.state != DEAD or (node.end_time or cutoff) >= cutoff or node.id in node_ids
    ]
    return cluster._replace(
        nodes=tuple(nodes),
        jobs=tuple(jobs),
        actors=tuple(actors),
        nodes_omitted=cluster.nodes_omitted + len(cluster.nodes) - len(nodes),
        jobs_omitted=cluster.jobs_omitted + len(cluster.jobs) - len(jobs),
        actors_omitted=cluster.actors_omitted + len(cluster.actors) - len(actors),
    )
