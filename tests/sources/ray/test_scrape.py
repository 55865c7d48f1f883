"""When the nodes' metrics ports are read, and when their word counts."""

import contextlib
import re

import pytest

from raytop import connect, options
from raytop.demo import Demo
from raytop.polling.poller import OnDemand
from raytop.sources.http import metrics_port
from raytop.sources.ray import scrape
from tests.support import FakeClock, wait_for
from tests.support.staging import Stage, gpu, one

ALWAYS = ("--scrape", "always")


@pytest.fixture
def stage():
    with Stage() as staged:
        metrics = staged.metrics_of("127.0.0.11")
        metrics[2], count = re.subn(
            r'(gpus_utilization\{.*GpuIndex="0".*) 97.0', r"\1 55.0", metrics[2]
        )
        assert count == 1
        yield staged


def test_bars_come_from_the_scrape(stage):
    cluster = stage.snapshot(*ALWAYS)
    assert gpu(cluster, "gpu-a:0").util_percent == 55
    assert one(cluster.nodes, hostname="gpu-a").source == "metrics"


def test_never_means_never(stage):
    assert gpu(stage.snapshot("--scrape", "never"), "gpu-a:0").util_percent == 97
    assert stage.asked("/metrics") == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: "<html>login</html>",
        lambda text: text.replace("session_2026", "session_1999"),
    ],
    ids=["emptied", "a web page", "another cluster"],
)
def test_a_useless_scrape_leaves_the_bars_to_the_summary(stage, spoil):
    metrics = stage.metrics_of("127.0.0.11")
    metrics[2] = spoil(metrics[2])
    cluster = stage.snapshot(*ALWAYS)
    assert gpu(cluster, "gpu-a:0").util_percent == 97
    assert one(cluster.nodes, hostname="gpu-b").source == "metrics"


def test_frozen_series_give_way(stage):
    clock = FakeClock()
    with stage.monitor(*ALWAYS, clock=clock) as monitor:
        assert gpu(monitor.snapshot(), "gpu-a:0").util_percent == 55
        clock.advance(40)
        assert gpu(monitor.snapshot(), "gpu-a:0").util_percent == 97


def test_one_stalled_scrape_does_not_put_off_the_next(stage, monkeypatch):
    clock, read = FakeClock(), scrape.read_scrape
    with stage.monitor(*ALWAYS, clock=clock) as monitor:
        for stall_s in (0, 60, 0):
            monkeypatch.setattr(
                scrape, "read_scrape", lambda *args, s=stall_s: clock.advance(s) or read(*args)
            )
            asked = len(stage.asked("/metrics"))
            clock.advance(11)
            monitor.snapshot()
            assert len(stage.asked("/metrics")) == asked + 3


def test_bad_lines_are_counted(stage):
    stage.metrics_of("127.0.0.11")[2] += 'ray_node_gram_used{GpuIndex="0 1\n'
    assert one(stage.snapshot(*ALWAYS).sources, name="metrics").note == "1 bad lines skipped"


def test_releases_whose_gauges_a_scrape_empties_are_scraped_only_for_train(stage):
    with stage.editing("/api/version") as reply:
        reply["ray_version"] = "2.54.0"
    cluster = stage.snapshot()
    assert stage.asked("/metrics") == []
    assert "Prometheus" in one(cluster.sources, name="metrics").note
    assert gpu(cluster, "gpu-a:0").processes[0].mem_bytes is None  # wrong in that release
    assert one(stage.snapshot(train=True).train_runs, name="sft").ranks[0].blocked_s > 50
    assert stage.asked("127.0.0.11") == []
    assert len(stage.asked("127.0.0.10:8080/metrics")) == 1  # the controller's, for the run's state


@pytest.mark.parametrize(
    ("on_demand", "scrapes"), [({}, 0), ({"train": True}, 1), ({"recording": True}, 1)]
)
def test_a_first_look_waits_for_trains_controller_only_to_show_runs(stage, on_demand, scrapes):
    stage.snapshot(**on_demand)
    assert len(stage.asked("127.0.0.10:8080/metrics")) == scrapes


def test_a_node_that_names_no_port_is_found_by_service_discovery(stage):
    with stage.node("gpu-a") as node:
        node["raylet"]["metricsExportPort"] = 0
    assert gpu(stage.snapshot(*ALWAYS), "gpu-a:0").util_percent == 55


def test_an_address_is_never_a_url_part(stage):
    with stage.node("gpu-a") as node:
        node["raylet"]["nodeManagerAddress"] = "127.0.0.11/x?y#"
    assert one(stage.snapshot(*ALWAYS).nodes, hostname="gpu-a").source == "dashboard"
    assert stage.asked("127.0.0.11") == []


def test_loopback_is_not_scraped_for_a_dashboard_that_is_elsewhere(stage, monkeypatch):
    monkeypatch.setattr("raytop.sources.http.client.Access.is_local", False)
    assert "no node has an address" in one(stage.snapshot(*ALWAYS).sources, name="metrics").note
    assert stage.asked("/metrics") == []


@contextlib.contextmanager
def large_cluster(**demo_options):
    clock = FakeClock()
    with Demo(120, "healthy", now=clock.wall, **demo_options) as demo:
        parsed = options.parse(["--master", demo.url, "--timeout", "60"])
        with contextlib.closing(connect.open_monitor(parsed, clock)) as monitor:
            yield monitor, clock


def scraped(monitor):
    return {name[7:] for name in monitor.poller.state if name.startswith("scrape:")}


def test_nodes_on_screen_come_first_and_the_rest_take_turns():
    with large_cluster() as (monitor, clock):
        nodes = {node.id for node in monitor.snapshot().nodes}
        assert len(scraped(monitor)) == scrape.NODES_PER_ROUND
        on_screen = frozenset(sorted(scraped(monitor))[:5])
        for _ in range(3):
            clock.advance(11)
            monitor.snapshot(OnDemand(node_ids=on_screen))
            times = {monitor.poller.state[scrape.scrape_name(each)].time for each in on_screen}
            assert times == {clock.steady()}
        assert scraped(monitor) == nodes


def test_closed_ports_are_not_all_tried():
    with large_cluster(metrics=False) as (monitor, clock):
        cluster = monitor.snapshot()
        tried = wait_for(lambda: scraped(monitor), "a scrape")
        assert len(tried) <= scrape.CLOSED_AFTER + 16
        assert all(node.source == "dashboard" for node in cluster.nodes)
        clock.advance(2)
        monitor.snapshot()
        assert scraped(monitor) == tried


def test_a_large_scrape_is_read_whole_and_a_huge_one_refused(stage, monkeypatch):
    metrics = stage.metrics_of("127.0.0.11")
    metrics[2] = "other 1\n" * 400_000 + metrics[2]
    assert gpu(stage.snapshot(*ALWAYS), "gpu-a:0").util_percent == 55
    monkeypatch.setattr(metrics_port, "LONGEST_SCRAPE", 3 << 20)
    assert "over the limit of 3 MiB" in one(stage.snapshot(*ALWAYS).sources, name="metrics").error
