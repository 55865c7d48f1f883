"""Opens a way to a job's dashboard: directly, through ssh, or through a step of the job."""

import contextlib
import socket
from typing import Callable, Iterator, NamedTuple, Optional

from raytop.errors import Problem
from raytop.sources.http.address import bracket
from raytop.sources.slurm.find_ray import Dashboard
from raytop.sources.slurm.relay import Relay
from raytop.sources.slurm.srun import Steps
from raytop.sources.ssh.tunnel import Tunnel

_LONGEST_CONNECT_S = 1.0  # within a cluster, only a firewall takes longer


class Reached(NamedTuple):
    dashboard: Dashboard
    url: str  # from here, or from the tunnel's far end
    tunnel: Optional[Tunnel] = None  # open


def reach(steps: Steps, dashboard: Dashboard, left_s: Callable[[], float]) -> Reached:
    port = dashboard.port
    if steps.site.via is None:
        on_the_head = socket.gethostname().partition(".")[0] == dashboard.node
        for host in (dashboard.inside,) if on_the_head else dashboard.outside:
            with contextlib.suppress(OSError):
                socket.create_connection((host, port), min(_LONGEST_CONNECT_S, left_s())).close()
                return Reached(dashboard, f"http://{bracket(host)}:{port}")
    reasons = []
    for tunnel in _tunnels(steps, dashboard):
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(tunnel.close)
            try:
                share = 1 if isinstance(tunnel, Relay) else 1 / 2
                tunnel.open(left_s() * share)
                _check_forwarding(tunnel, left_s() * share)
            except Problem as problem:
                reasons.append(str(problem))
                continue
            unless_kept.pop_all()
        return Reached(dashboard, f"http://{bracket(tunnel.host)}:{port}", tunnel)
    raise Problem(
        f"cannot reach the Ray dashboard of job {steps.job.id}, on port {port} of "
        f"{dashboard.node}: " + "; ".join(sorted(set(reasons), key=reasons.index))
    )


def _tunnels(steps: Steps, dashboard: Dashboard) -> Iterator[Tunnel]:
    if steps.site.via is None:
        yield Tunnel(dashboard.node, dashboard.inside, dashboard.port)
    elif dashboard.outside:
        yield Tunnel(steps.site.via, dashboard.outside[0], dashboard.port)
    yield Relay(steps, dashboard.node, dashboard.inside, dashboard.port)


def _check_forwarding(tunnel: Tunnel, timeout_s: float) -> None:
    """An sshd may let us in and still refuse to forward. This request carries no token."""
    with socket.socket(socket.AF_UNIX) as trial:
        trial.settimeout(timeout_s)
        with contextlib.suppress(OSError):
            trial.connect(tunnel.socket_path)
            trial.sendall(b"GET /api/authentication_mode HTTP/1.0\r\nHost: localhost\r\n\r\n")
            if trial.recv(1):
                return
    raise Problem(tunnel.failure() or f"{tunnel.label}: the dashboard does not answer")
