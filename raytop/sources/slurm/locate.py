"""From a Slurm job's id to its nodes and a way to its Ray dashboard."""

import contextlib
import os
import socket
import time
from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from raytop.errors import Problem
from raytop.model import Cluster
from raytop.polling.poller import Feed, State
from raytop.sources.hosts.channels import Channel
from raytop.sources.http.address import bracket
from raytop.sources.slurm import find_ray, srun
from raytop.sources.slurm.find_ray import Dashboard
from raytop.sources.slurm.squeue import JobGone, Site, SlurmFeed, SlurmJob, find_job
from raytop.sources.ssh.tunnel import Tunnel
from raytop.text import clean

Step = Callable[[Cluster, State, float], Cluster]
_LONGEST_CONNECT_S = 1.0  # within a cluster, only a firewall takes longer


class Located(NamedTuple):
    hosts: List[str]
    url: Optional[str]  # from here, or from the tunnel's far end; None if the job has no Ray
    tunnel: Optional[Tunnel]  # open, and among the feeds
    token_file: Optional[str]
    feeds: List[Feed]
    steps: List[Step]
    site: Site
    job: SlurmJob


def locate(job_id: Optional[str], timeout_s: float, via: Optional[str]) -> Located:
    """Blocks for `timeout_s` at most. With `via`, Slurm's commands run on that host."""
    give_up = time.monotonic() + timeout_s

    def left_s() -> float:
        return max(give_up - time.monotonic(), 0.1)

    site = Site(via or None)
    try:
        job = find_job(site, job_id, timeout_s)
    except JobGone as gone:
        raise Problem(f"{gone}{_left_in_docker(site, job_id, left_s())}") from None
    hosts = job.hosts
    if not hosts:
        raise Problem(f"Slurm lists no nodes for job {job.id}")
    note = "the job had no Ray when raytop started, so its nodes are watched as hosts"
    dashboard = find_ray.read_record(site, job.number, left_s())
    if dashboard is None or dashboard.node not in hosts:  # another cluster may share this home
        try:
            dashboard = find_ray.search(site, job, hosts, left_s)
        except Problem as problem:
            dashboard, note = None, f"could not look for Ray in the job: {problem}"
    feed = SlurmFeed(site, job, None if dashboard else note)
    located = Located(hosts, None, None, None, [feed], [feed.step], site, job)
    return _reach(located, dashboard, left_s) if dashboard else located


def watch_nodes(
    located: Located, *, ray: bool, ssh: bool, exporter_ports: Sequence[int]
) -> Tuple[List[Feed], List[Step]]:
    from raytop.sources.hosts import watch

    def by_srun(closed: Sequence[str]) -> Optional[Channel]:
        wanted = set(closed)
        ours = [host for host in located.hosts if host in wanted]
        return srun.probe_channel(located.site, located.job, ours) if ours else None

    return watch.watch(
        located.hosts,
        local=False,
        ray=ray,
        ssh=ssh,
        exporter_ports=exporter_ports,
        fallback=by_srun,
    )


def _left_in_docker(site: Site, job_id: Optional[str], timeout_s: float) -> str:
    with contextlib.suppress(Problem):
        left = job_id and job_id.isdecimal() and find_ray.read_record(site, job_id, timeout_s)
        if left and left.in_docker:
            via, host = ("", left.node) if left.outside else (f"--via {left.node} ", left.inside)
            return clean(
                f" Its Ray was left running in Docker: raytop {via}--master {host}:{left.port} "
                f"--token-file {left.token_file}"
            ).replace(" ", "\n", 1)
    return ""


def _reach(located: Located, dashboard: Dashboard, left_s: Callable[[], float]) -> Located:
    """Directly if that works, else through ssh, else through a step of the job."""
    site, port = located.site, dashboard.port
    if site.via is None:
        if dashboard.token_file and os.access(dashboard.token_file, os.R_OK):
            located = located._replace(token_file=dashboard.token_file)
        on_the_head = socket.gethostname().partition(".")[0] == dashboard.node
        for host in (dashboard.inside,) if on_the_head else dashboard.outside:
            with contextlib.suppress(OSError):
                socket.create_connection((host, port), min(_LONGEST_CONNECT_S, left_s())).close()
                return located._replace(url=f"http://{bracket(host)}:{port}")
    reasons = []
    for tunnel in _tunnels(located, dashboard):
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(tunnel.close)
            try:
                share = 1 if isinstance(tunnel, srun.Relay) else 1 / 2
                tunnel.open(left_s() * share)
                _knock(tunnel, left_s() * share)
                if site.via and dashboard.token:
                    located = located._replace(token_file=_keep(dashboard.token, tunnel.folder))
            except Problem as problem:
                reasons.append(str(problem))
                continue
            unless_kept.pop_all()
        return located._replace(
            url=f"http://{bracket(tunnel.host)}:{port}",
            tunnel=tunnel,
            feeds=[*located.feeds, tunnel],
            steps=[*located.steps, tunnel.step],
        )
    raise Problem(
        f"cannot reach the Ray dashboard of job {located.job.id}, on port {port} of "
        f"{dashboard.node}: " + "; ".join(sorted(set(reasons), key=reasons.index))
    )


def _tunnels(located: Located, dashboard: Dashboard) -> Iterator[Tunnel]:
    if located.site.via is None:
        yield Tunnel(dashboard.node, dashboard.inside, dashboard.port)
    elif dashboard.outside:
        yield Tunnel(located.site.via, dashboard.outside[0], dashboard.port)
    yield srun.Relay(located.site, located.job, dashboard.node, dashboard.inside, dashboard.port)


def _knock(tunnel: Tunnel, timeout_s: float) -> None:
    """An sshd may let us in and still refuse to forward. This request carries no token."""
    with socket.socket(socket.AF_UNIX) as knocker:
        knocker.settimeout(timeout_s)
        with contextlib.suppress(OSError):
            knocker.connect(tunnel.socket_path)
            knocker.sendall(b"GET /api/authentication_mode HTTP/1.0\r\nHost: localhost\r\n\r\n")
            if knocker.recv(1):
                return
    raise Problem(tunnel.failure() or f"{tunnel.label}: the dashboard does not answer")


def _keep(token: str, folder: str) -> str:
    """The tunnel's private folder goes away with the tunnel."""
    path = os.path.join(folder, "token")
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(token.encode("utf-8", "replace"))
    except OSError as error:
        raise Problem(f"cannot write {path}: {error.strerror}") from None
    return path
