"""Machines watched through ssh probes and exporters, alone or as Ray's nodes.

Where ssh is closed, `watch(..., fallback=hook)` carries the probe another way. The probe loop
calls `hook(hosts)` on its own thread, so it must not block, with the hosts that ssh has just failed
for: each as the user gave it, or else by Ray's hostname. It returns a list of channels, each
to its own part of them, spelled as they were passed:

    Channel(argv=["srun", "--overlap", "--label", ..., *PROBE_COMMAND], hosts=[...])

The script and then the requests go to the command's standard input, which it must copy to every
task. Output lines open with `N: `; see Channel for whose they are. Closing the input ends each
task, by SIGKILL to its process group. When the command ends, ssh is tried again, and then the
hook, at growing intervals of up to five minutes.
"""

from typing import List, Optional, Sequence, Tuple

from raytop.errors import UsageError
from raytop.model import Node, Sources
from raytop.polling.monitor import Step
from raytop.polling.poller import NOTHING, Feed, State
from raytop.sources.hosts.assemble import HostsStep
from raytop.sources.hosts.channels import Channel, Fallback
from raytop.sources.hosts.exporter_feed import ExporterFeed
from raytop.sources.hosts.probe_feed import ProbeFeed
from raytop.sources.hosts.probe_script import COMMAND as PROBE_COMMAND
from raytop.sources.hosts.roster import Roster
from raytop.sources.ray.nodes import live_nodes
from raytop.sources.ssh import hostlist

__all__ = ["PROBE_COMMAND", "Channel", "Fallback", "named_hosts", "watch"]


def named_hosts(hostfile: Optional[str], host_list: Optional[str]) -> List[str]:
    """The hosts of the file and then of the list, each once."""
    names = [] if hostfile is None else hostlist.read_hostfile(hostfile)
    if host_list is not None:
        try:
            listed = hostlist.expand(host_list)
        except UsageError as error:
            raise UsageError(f"--hosts: {error}") from None
        if not listed:
            raise UsageError("--hosts names no host; it looks like 'gpu[01-16]'")
        names += listed
    return hostlist.unique(names)


def _ray_nodes(state: State) -> Tuple[Node, ...]:
    return live_nodes(state.get(Sources.NODES, NOTHING).value)


def watch(
    hosts: Sequence[str],
    *,
    local: bool,
    ray: bool,
    ssh: bool,
    exporter_ports: Sequence[int],
    fallback: Optional[Fallback] = None,
    loopback_is_the_node: bool = False,
) -> Tuple[List[Feed], List[Step]]:
    """With `ray`, a named host that is also a Ray node is reached by the name given here.

    `loopback_is_the_node` says that the dashboard is on this machine, not behind a tunnel.
    """
    roster = Roster(hosts, local, _ray_nodes if ray else None, loopback_is_the_node)
    ports = sorted(set(exporter_ports), key=exporter_ports.index)
    feeds: List[Feed] = []
    if ssh or local:
        feeds.append(ProbeFeed(roster, ssh, fallback))
    if ports:
        feeds.append(ExporterFeed(roster, ports))
    return feeds, [HostsStep(roster, ssh, ports)]
