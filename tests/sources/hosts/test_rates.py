from raytop.sources.hosts.meter import Meter
from raytop.sources.hosts.samples import HostSample, MachineCounters, PortCounters


def port(time_s, state="ACTIVE", **counters):
    return (PortCounters("mlx5_0", 1, time_s, state, "InfiniBand", 50e9, counters),)


def between(before, now):
    return Meter().read(HostSample(ports=now, ports_before=before)).rdma[0]


def test_infiniband_counts_data_in_fours():
    names = ["port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets"]
    names += ["port_xmit_discards", "out_of_buffer", "rx_read_requests", "rx_write_requests"]
    names += ["packet_seq_err", "roce_adp_retrans"]
    rises = dict(zip(names, (100, 50, 20, 10, 2, 4, 8, 16, 6, 8)))
    got = between(port(10, **dict.fromkeys(names, 0)), port(12, **rises))
    assert (got.tx_bytes_per_s, got.rx_bytes_per_s) == (200, 100)
    assert (got.tx_packets_per_s, got.rx_packets_per_s, got.drops_per_s) == (10, 5, 3)
    assert (got.reads_per_s, got.writes_per_s, got.retransmits_per_s) == (4, 8, 7)
    assert (got.health_events, got.health_rises, got.note) == ({}, {}, None)


def test_efa_counts_plain_bytes_once():
    got = between(port(0, tx_bytes=0, send_bytes=0), port(1, tx_bytes=100, send_bytes=60))
    assert (got.tx_bytes_per_s, got.drops_per_s) == (100, None)


def test_one_sample_gives_no_rate_and_no_rise():
    got = between(None, port(1, port_xmit_data=9, link_downed=2))
    assert (got.tx_bytes_per_s, got.health_events, got.health_rises) == (
        None,
        {"link_downed": 2},
        {},
    )


def test_a_stuck_counter_is_unknown_not_idle():
    full = {"port_xmit_data": 2**32 - 1, "port_xmit_discards": 65535, "port_rcv_data": 2**40}
    got = between(port(0, **full), port(1, **full))
    assert (got.tx_bytes_per_s, got.drops_per_s, got.rx_bytes_per_s) == (None, None, 0)
    assert got.note == "stuck at the maximum: port_xmit_data, port_xmit_discards"


def test_a_wide_counter_replaces_a_stuck_one():
    before, now = (port(n, port_xmit_data=2**32 - 1, port_xmit_data_64=5 * n) for n in (1, 2))
    assert (between(before, now).tx_bytes_per_s, between(before, now).note) == (20, None)


def test_a_reset_is_unknown_and_no_rise():
    got = between(
        port(0, port_xmit_data=900, symbol_error=9), port(1, port_xmit_data=5, symbol_error=1)
    )
    assert (got.tx_bytes_per_s, got.health_rises) == (None, {})
    assert "reset" in got.note


def test_a_clock_that_stands_or_falls_gives_no_rate():
    for time_s in (5, 4):
        assert between(port(5, tx_bytes=1), port(time_s, tx_bytes=2)).tx_bytes_per_s is None


def test_a_down_ports_rate_is_a_placeholder():
    assert between(None, port(0, "DOWN")).rate_bytes_per_s is None


def test_a_rise_between_two_snapshots_is_not_missed():
    samples = [port(n, link_downed=count) for n, count in enumerate((0, 0, 1, 1, 1))]
    meter = Meter()
    rises = [
        meter.read(HostSample(ports=samples[n], ports_before=samples[n - 1])).rdma[0].health_rises
        for n in (1, 3, 4)
    ]
    assert rises == [{}, {"link_downed": 1}, {}]


def test_hung_counters_are_not_shown():
    sample = HostSample(ports=port(2, tx_bytes=2), ports_before=port(1, tx_bytes=1), ports_note="x")
    got = Meter().read(sample).rdma[0]
    assert (got.state, got.tx_bytes_per_s, got.note) == (None, None, "x")


def machine(time_s, **interfaces):
    return MachineCounters(time_s, time_s, 4 * time_s, 4, 100, 30, 5, interfaces)


def test_cpu_memory_and_physical_network():
    before = machine(10, eth0=(0, 0), ib0=(0, 0), bond0=(0, 0), lo=(0, 0))
    now = machine(12, eth0=(20, 40), ib0=(2, 4), bond0=(20, 40), lo=(99, 99), eth1=(999, 999))
    node = Meter().read(HostSample(now, before))
    assert (node.cpu_percent, node.mem_used_bytes) == (25, 70)
    assert (node.net_rx_bytes_per_s, node.net_tx_bytes_per_s) == (11, 22)


def test_no_rate_spans_a_reconnection():
    meter = Meter()
    meter.read(HostSample(machine(1), machine(0), port(1, tx_bytes=1), port(0, tx_bytes=0)))
    node = meter.read(HostSample(machine(50), None, port(50, tx_bytes=7), None))
    assert (node.cpu_percent, node.rdma[0].tx_bytes_per_s) == (None, None)
