"""Probes that follow Ray's nodes, and add to them."""

import contextlib
import os
import socket

import pytest

from raytop.model import ALIVE, FREE, MIB, OWNED, UNMANAGED, Actor, Cluster, Gpu, Node, Owner
from raytop.polling.poller import Poller
from raytop.sources.hosts import watch as hosts_watch
from raytop.sources.hosts.merge import merge
from raytop.sources.hosts.roster import Roster
from raytop.sources.hosts.samples import NO_ADDRESS
from raytop.sources.hosts.simulated import watch_demo
from tests.support.hosts import free_port, until

OWNER = Owner("01", "a1", "policy-0", "Worker", job="rl", pid=os.getpid())
ACTOR = Actor("a1", "Worker", "policy-0", ALIVE, node_id="id-a", pid=os.getpid(), job="rl")


def ray_node(letter, ip="127.0.0.1", **fields):
    gpus = (
        Gpu(0, "H100", 50, 5 * MIB, 9 * MIB, uuid="GPU-0", allocation=OWNED, owners=(OWNER,)),
        Gpu(1, "H100", None, 0, 9 * MIB, uuid="GPU-1", allocation=FREE),
    )
    node = Node(f"id-{letter}", f"ray-{letter}", ip, age_s=1.0, source="metrics", gpus=gpus)
    return node._replace(**fields)


def test_probes_follow_the_nodes_and_add_to_them(remote, watch, monkeypatch):
    a, b = remote("ray-a"), remote("ray-b")
    remote("ray-c", f"Port {free_port()}")
    a.gpus({"clocks_throttle_reasons.active": "0x8"}, {})
    a.apps(f"GPU-0, {os.getpid()}, 5, python")
    a.port()
    a.tool("rdma", f"echo 'link mlx5_0/1 lqpn 2 pid {os.getpid()} comm python '")
    monkeypatch.setattr(hosts_watch, "_ray_nodes", lambda state: watching.base.nodes)
    watching = watch(ray=True)
    assert watching.snapshot().nodes == ()
    watching.base = Cluster(0, ray=True, nodes=(ray_node("a"), ray_node("c")), actors=(ACTOR,))
    cluster = watching.snapshot()
    probed, refused = cluster.nodes
    held, free = probed.gpus
    assert (held.owners, held.allocation, held.util_percent) == ((OWNER,), OWNED, 50)
    assert (held.power_limit_watts, held.throttle_reasons) == (700, ("hw_slowdown",))
    assert held.ecc_uncorrected == 0 and "python" in held.processes[0].command
    assert (free.allocation, free.util_percent) == (FREE, 97)
    assert probed.rdma[0].users[0].actor == "rl/policy-0"
    assert refused._replace(note=None) == ray_node("c") and "refused" in refused.note
    assert not cluster.sources[0].ok
    watching.base = Cluster(0, ray=True, nodes=(ray_node("b"),))
    cluster = watching.snapshot()
    assert cluster.nodes[0].gpus[0].power_limit_watts == 700 and cluster.sources[0].ok
    until(lambda: b.processes() and not a.processes(), "the probe of the node that left to end")


def test_a_node_with_no_way_in_says_so(watch, monkeypatch):
    nodes = (ray_node("a", "0.0.0.0", hostname="-oProxyCommand=x"),)
    monkeypatch.setattr(hosts_watch, "_ray_nodes", lambda state: nodes)
    watching = watch(ray=True)
    watching.base = Cluster(0, nodes=nodes)
    assert watching.node().note == NO_ADDRESS


def machines(*members, named=(), **options):
    nodes = tuple(Node(str(n), name, ip) for n, (name, ip) in enumerate(members))
    return Roster(named, False, lambda state: nodes, **options).machines({})


@pytest.mark.parametrize("ip", ["127.0.0.1", "127.0.0.11", "0.0.0.0", "::1"])
def test_a_loopback_address_would_be_the_login_node(ip):
    assert machines(("gpu1", ip))[0].names == ("gpu1",)
    assert machines(("localhost", ip))[0].names == ()


def test_the_ways_to_a_node():
    assert machines(("gpu1", "10.0.0.1"))[0].names == ("gpu1", "10.0.0.1")
    assert machines(("a", "127.0.0.11"), loopback_is_the_node=True)[0].names == ("a", "127.0.0.11")
    assert machines((socket.gethostname(), "127.0.0.1"))[0].local
    twins = machines(("ray", "10.0.0.1"), ("ray", "10.0.0.2"), ("ray", "10.0.0.2"))
    assert [(each.names, each.node_ids) for each in twins] == [
        (("10.0.0.1",), ("0",)),
        (("10.0.0.2",), ("1", "2")),
    ]
    named = machines(("gpu1.example.org", "10.0.0.1"), named=["me@gpu1", "nfs"])
    assert [(each.names, each.node_ids) for each in named] == [
        (("me@gpu1",), ("0",)),
        (("nfs",), ()),
    ]


def test_a_worker_with_an_older_state_does_not_rewind_the_roster():
    a, b = ray_node("a", "10.0.0.1"), ray_node("b", "10.0.0.2")
    roster = Roster([], False, lambda state: state["nodes"])
    with contextlib.closing(Poller(2, 2)) as poller:
        poller.state["nodes"] = (a, b)
        current = roster.current(poller)
        assert len(current) == 2
        assert len(roster.machines({"nodes": (a,)})) == 1
        assert roster.current(poller) is current
        poller.round_started += 2
        assert roster.current(poller) is current


def probed(*gpus):
    return Node("", "", age_s=0.1, source="ssh", cpu_percent=5.0, gpus=gpus)


def test_a_confined_login_is_matched_by_uuid():
    first, second = merge(ray_node("a"), probed(Gpu(0, uuid="GPU-1", power_limit_watts=1))).gpus
    assert (first.power_limit_watts, second.power_limit_watts) == (None, 1)


def test_stale_ray_readings_are_replaced_not_refreshed():
    stale = ray_node("a", age_s=99.0, cpu_percent=80.0, disk_read_bytes_per_s=7.0)
    node = merge(stale, probed(Gpu(0, None, 3, 1, 9, uuid="GPU-0")))
    assert (node.fresh, node.source, node.cpu_percent) == (True, "ssh", 5)
    assert (node.gpus[0].util_percent, node.gpus[0].owners) == (3, (OWNER,))
    assert (node.gpus[1].mem_used_bytes, node.disk_read_bytes_per_s) == (None, None)


def test_a_lost_gpu_keeps_its_owner_and_an_unlisted_one_is_added():
    more = probed(Gpu(0, lost=True), Gpu(1, uuid="GPU-1"), Gpu(2, allocation=UNMANAGED))
    lost, _, extra = merge(ray_node("a"), more).gpus
    assert (lost.lost, lost.util_percent, lost.owners) == (True, None, (OWNER,))
    assert (extra.index, extra.allocation) == (2, UNMANAGED)


@pytest.mark.parametrize("source, lost", [("ssh", False), ("exporter", True)])
def test_only_a_probe_refutes_a_loss_that_ray_suggests(source, lost):
    more = probed(Gpu(0, None, 50, MIB, uuid="GPU-0"))._replace(source=source)
    (gpu,) = merge(ray_node("a", gpus=(Gpu(0, lost=True, note="unlisted"),)), more).gpus
    assert (gpu.lost, gpu.util_percent) == (lost, None if lost else 50)


def test_the_demos_fabric_follows_its_gpus():
    _, (step,) = watch_demo()
    nodes = (ray_node("a"), ray_node("b", state="DEAD"))
    for now in (100.0, 100.1, 102.0):
        live, dead = step(Cluster(0, nodes=nodes, actors=(ACTOR,)), {}, now).nodes
        busy, idle = live.rdma[:2]
        assert 0 < busy.tx_bytes_per_s < busy.rate_bytes_per_s / 2 and idle.tx_bytes_per_s == 0
        assert busy.users[0].actor == "rl/policy-0" and not busy.health_rises
        assert dead.rdma == ()
