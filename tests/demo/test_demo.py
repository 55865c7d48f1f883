"""The simulator's own behaviour, which other tests and the benchmarks rely on."""

import email.utils
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import requests

from raytop.demo import SCENARIOS, Demo, server, state
from raytop.errors import UsageError

START = 1.8e9
ACTORS = "/api/v0/actors?limit=10000&filter_keys=state&filter_predicates={}&filter_values={}"


def get(url, **headers):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, headers=headers, timeout=30)


def scrape(node, **headers):
    return get(f"http://{node.ip}:{node.metrics_port}/metrics", **headers)


def gpus(demo):
    summary = get(demo.url + "/nodes?view=summary").json()["data"]["summary"]
    return [node.get("gpus", []) for node in summary]


def test_replies_depend_only_on_the_clock():
    now = [START]
    with Demo(now=lambda: now[0]) as one, Demo(now=lambda: now[0]) as other:
        first = gpus(one)
        now[0] += 3600
        assert gpus(one) == gpus(other) != first
        date = get(one.url + "/api/version").headers["Date"]
    assert date == email.utils.formatdate(START + 3600, usegmt=True)


@pytest.mark.parametrize("name", sorted(SCENARIOS))
def test_a_scenario_never_puts_more_on_a_gpu_than_it_has(name):
    with Demo(nodes=2, scenario=name) as demo:
        for node in demo.world.nodes:
            for t in (0, 40, 1000):
                seated = [worker for worker in node.running(t) if worker.device is not None]
                for device in {worker.device for worker in seated}:
                    assert sum(w.wants[node.resource] for w in seated if w.device == device) <= 1
        assert all(g["memoryUsed"] <= g["memoryTotal"] for node in gpus(demo) for g in node)


def test_a_thousand_nodes_have_their_own_addresses_on_few_sockets():
    threads = threading.active_count()
    with Demo(nodes=1000) as demo:
        nodes = demo.world.nodes
        assert len({(node.ip, node.metrics_port) for node in nodes}) == 1000
        assert len({socket.inet_aton(node.ip) for node in nodes}) <= server.MOST_SOCKETS
        assert all(socket.inet_aton(node.ip)[0] == 127 for node in nodes)
        assert threading.active_count() <= threads + 1
        assert sum(actor.state(0) == "ALIVE" for actor in demo.world.actors(0)) == 10000
        for node in (nodes[1], nodes[1 + server.MOST_SOCKETS], nodes[-1]):
            assert f"GPU-{node.id[:8]}" in scrape(node).text


def test_it_works_where_only_one_loopback_address_exists(monkeypatch):
    class Strict(socket.socket):
        def bind(self, address):
            if address[0] != "127.0.0.1":
                raise OSError("Can't assign requested address")
            super().bind(address)

    monkeypatch.setattr(socket, "socket", Strict)
    with Demo() as demo:
        for node in demo.world.nodes[1:]:
            assert node.ip == "127.0.0.1"
            assert f"GPU-{node.id[:8]}" in scrape(node).text


def test_only_equality_is_applied_before_the_cap(monkeypatch):
    monkeypatch.setattr(state, "MOST_ROWS", 10)
    with Demo(scenario="cannot_fit") as demo:  # 17 live actors, then 120 pending
        pages = [
            get(demo.url + ACTORS.format(*test)).json()["data"]["result"]
            for test in (("%3D", "PENDING_CREATION"), ("!%3D", "ALIVE"))
        ]
    counts = [(page["total"], page["num_after_truncation"], page["num_filtered"]) for page in pages]
    assert counts == [(137, 27, 10), (137, 10, 0)]


def test_the_token_guards_the_dashboard_and_the_metrics():
    with Demo(token="secret") as demo:
        node = demo.world.nodes[1]
        for ask in (lambda **h: get(demo.url + "/nodes", **h), lambda **h: scrape(node, **h)):
            assert ask().status_code == 401
            assert ask(Authorization="Bearer wrong").status_code == 403
            assert ask(Authorization="Bearer secret").status_code == 200
        assert demo.requests == {"/nodes": 3, "/metrics": 3}


def test_logs_grow_and_are_lost_with_their_node():
    now = [START]
    with Demo(now=lambda: now[0]) as demo:
        actor = next(each for each in demo.world.actors(0) if each.name == "policy-0")
        url = f"{demo.url}/api/v0/logs/file?lines=3&suffix=out&actor_id={actor.id}"
        before = get(url).text.splitlines()
        now[0] += 55
        after = get(url).text.splitlines()
        assert len(after) == 3 and after[:2] == before[1:] and after[2].startswith("step:179 ")
        demo.kill_node(actor.node.hostname)
        assert get(url).status_code == 500


def test_closed_metrics_ports_refuse():
    with Demo(metrics=False) as demo, pytest.raises(requests.ConnectionError, match="refused"):
        scrape(demo.world.nodes[1])


@pytest.mark.parametrize("wrong", [{"nodes": 0}, {"nodes": 10**6}, {"scenario": "nope"}])
def test_a_wrong_call_is_refused(wrong):
    with pytest.raises(UsageError):
        Demo(**wrong)


def test_the_command_prints_its_url_and_ends_with_its_input():
    command = [sys.executable, "-m", "raytop.demo", "7", "--no-metrics"]
    environment = dict(os.environ, PYTHONPATH=str(Path(__file__).resolve().parents[2]))
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as child:
        url = child.stdout.readline().decode().strip()
        assert get(url + "/api/v0/nodes").json()["data"]["result"]["total"] == 7
        child.stdin.close()
        assert child.wait(30) == 0
