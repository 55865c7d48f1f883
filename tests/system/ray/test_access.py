"""Tokens, a firewall, and readings that change."""

import json
import os
import re

import pytest

from tests.support import run_raytop, wait_for
from tests.system.ray.support import (
    MIB,
    SCRAPES_DRAIN,
    STATE,
    firewall,
    gpu,
    needs_token,
    nft,
    one,
    snapshot,
)


def utilization(cluster):
    return [card["util_percent"] for card in one(cluster["nodes"], hostname="gpu-a")["gpus"]]


@needs_token
@pytest.mark.parametrize("token", [None, "not-the-token"])
def test_a_missing_or_wrong_token_gets_a_plain_message(token, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    done = run_raytop(
        "--once", env={"HOME": str(tmp_path), **({"RAY_AUTH_TOKEN": token} if token else {})}
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert 1 <= len(done.stderr.splitlines()) <= 2
    assert "RAY_AUTH_TOKEN" in done.stderr
    assert "not-the-token" not in done.stderr


@needs_token
def test_the_token_is_found_where_ray_keeps_it(monkeypatch, tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").write_text(os.environ["RAY_AUTH_TOKEN"] + "\n")
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    done = run_raytop("--once", "--json", env={"HOME": str(tmp_path)})
    assert utilization(json.loads(done.stdout))[0] == 97


def test_the_bars_stay_behind_a_firewall():
    firewall("on")
    try:
        cluster, insisting = snapshot(), snapshot("--scrape", "always")
    finally:
        firewall("off")
    for each in (cluster, insisting):
        assert utilization(each) == [97, 96, 98, 31, 0, 0, 0, None]
        assert one(each["nodes"], hostname="gpu-a")["source"] == "dashboard"
        assert gpu(each, "gpu-a", 0)["mem_used_bytes"] == 79900 * MIB
    assert not one(insisting["sources"], name="metrics")["ok"]
    assert one(insisting["findings"], kind="source_stale", subject="metrics")["severity"] == "info"


def connections_to_metrics_ports(*arguments):
    nft(
        "add table inet seen; add chain inet seen in { type filter hook input priority 0; };"
        "add rule inet seen in tcp dport 8080-8083 tcp flags == syn counter"
    )
    try:
        snapshot(*arguments)
        return int(re.search(r"packets (\d+)", nft("list table inet seen"))[1])
    finally:
        nft("delete table inet seen")


def test_nodes_are_scraped_unless_that_would_blank_the_sites_prometheus():
    assert (connections_to_metrics_ports() == 0) == SCRAPES_DRAIN
    assert connections_to_metrics_ports("--scrape", "never") == 0
    assert connections_to_metrics_ports("--scrape", "always") >= 3


@pytest.mark.skipif(SCRAPES_DRAIN, reason="in this Ray most scrapes hold no GPU")
def test_the_metrics_and_the_dashboard_agree():
    for scrape, source in [("always", "metrics"), ("never", "dashboard")]:
        cluster = snapshot("--scrape", scrape)
        assert one(cluster["nodes"], hostname="gpu-a")["source"] == source
        assert utilization(cluster) == [97, 96, 98, 31, 0, 0, 0, None]


@pytest.mark.parametrize("scrape", ["auto", "never"])
def test_a_changed_gpu_shows_up(scrape):
    def reading(*arguments):
        card = gpu(snapshot(*arguments), "gpu-b", 7)
        return card["util_percent"], card["mem_used_bytes"] // MIB

    path = STATE / "gpus" / "gpu-b" / "7"
    before = path.read_text()
    path.write_text("55 700 81559 300000 50\n")
    try:
        wait_for(lambda: reading("--scrape", scrape) == (55, 700), "the new reading")
    finally:
        path.write_text(before)
    wait_for(lambda: reading() == reading("--scrape", "never") == (0, 0), "the old reading")
