import shutil
import socket
import subprocess

import pytest

from raytop.errors import Problem
from raytop.model import ALIVE, MIB, UNREACHABLE
from raytop.sources.hosts import exporters, nvidia
from raytop.sources.hosts.merge import merge
from raytop.sources.hosts.meter import Meter
from tests.support import SHARED, needs_shared
from tests.support.hosts import free_port, listens, until


def read(*bodies):
    sample = None
    for time_s, body in enumerate(bodies):
        sample = exporters.read(body if isinstance(body, bytes) else body.encode(), time_s, sample)
    return Meter().read(sample)._replace(age_s=0.0)


@pytest.fixture
def node_exporter(machine):
    program = shutil.which("prometheus-node-exporter")
    if not program:
        pytest.skip("needs Debian's prometheus-node-exporter")
    machine.port()
    port = free_port()
    argv = [program, f"--web.listen-address=127.0.0.1:{port}", "--collector.disable-defaults"]
    argv += [f"--collector.{name}" for name in ("infiniband", "cpu", "meminfo", "netdev", "time")]
    argv += [f"--path.sysfs={machine.folder}/sys"]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: listens(port), "node_exporter")
            yield port
        finally:
            process.kill()


def test_the_real_node_exporter(machine, node_exporter, watch):
    closed = free_port()
    watching = watch("me@127.0.0.1", ssh=False, exporter_ports=[node_exporter, closed])
    cluster = watching.snapshot()
    (node,) = cluster.nodes
    assert (node.hostname, node.state, node.source) == ("me@127.0.0.1", ALIVE, "exporter")
    assert 0 <= node.cpu_percent <= 100 and 0 < node.mem_used_bytes < node.mem_total_bytes
    assert node.rdma[0][:7] == ("mlx5_0", 1, "ACTIVE", None, 50e9, 0, 0)
    assert f":{closed}" in node.note
    assert {source.name: source.ok for source in cluster.sources} == {
        f"exporter {node_exporter}": True,
        f"exporter {closed}": False,
    }
    machine.port(files={"counters/port_rcv_data": 1000 + 10**9, "counters/link_downed": 1})
    (port,) = watching.node(lambda node: node.rdma[0].rx_bytes_per_s, "traffic").rdma
    sample = watching.poller.value(f"exporter:{node_exporter}:me@127.0.0.1")
    span_s = sample.ports[0].time_s - sample.ports_before[0].time_s
    assert port.rx_bytes_per_s == pytest.approx(4e9 / span_s)  # times 4 once, not twice
    assert port.health_rises == {"link_downed": 1}


def test_later_rounds_do_not_wait_for_a_mute_port(watch):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        mute.listen(8)
        ports = [mute.getsockname()[1]]
        watching = watch("127.0.0.1", ssh=False, exporter_ports=ports, timeout_s=0.3)
        assert watching.node().state == UNREACHABLE
        mute.accept()[0].close()
        mute.setblocking(False)

        def retried():
            watching.begin_round()
            watching.peek()
            assert watching.settled
            try:
                return mute.accept()[0]
            except BlockingIOError:
                return None

        until(retried, "another try").close()


def test_a_port_that_serves_something_else():
    with pytest.raises(Problem, match="no node_exporter"):
        read("<html>\ngo_goroutines 7\n")


def dcgm(gpu, labels="", **fields):
    return "".join(
        f'DCGM_FI_DEV_{name}{{gpu="{gpu}",UUID="GPU-{gpu}"{labels}}} {value}\n'
        for name, value in fields.items()
    )


def test_dcgm():
    body = dcgm(0, GPU_UTIL=80, FB_USED=10, FB_FREE=20, FB_RESERVED=2, XID_ERRORS=79)
    body += dcgm(0, ',pod="b"', FB_USED=10, CLOCK_THROTTLE_REASONS=64, ECC_DBE_VOL_TOTAL=1)
    body += dcgm(1, GPU_UTIL=9223372036854775794, POWER_USAGE="NaN", XID_ERRORS=0)
    for instance in (1, 2):
        body += dcgm(2, f',GPU_I_ID="{instance}"', FB_USED=3, FB_FREE=7, POWER_USAGE=90)
    shared, blank, sliced = read(body + 'DCGM_FI_DEV_GPU_TEMP{gpu="0",x="a"b"} 1\n').gpus
    assert shared[2:5] == (80, 10 * MIB, 32 * MIB)
    assert (shared.xid, shared.throttle_reasons, shared.ecc_uncorrected) == (79, ("hw_thermal",), 1)
    assert (blank.util_percent, blank.power_watts, blank.xid, blank.processes) == (None,) * 4
    assert sliced[2:6] == (None, 6 * MIB, 20 * MIB, 90) and sliced.note == nvidia.MIG_NOTE


def test_two_exporters_describe_one_efa_port():
    labels = '{device="rdmap0s6",port="1"}'
    state = read(f"node_infiniband_state_id{labels} 4\n")
    lines = f"node_amazonefa_tx_bytes{labels} %d\nnode_amazonefa_rdma_read_wr_err{labels} %d\n"
    (port,) = merge(state, read(lines % (0, 0), lines % (50, 2))).rdma
    assert (port.state, port.link_layer, port.tx_bytes_per_s) == ("ACTIVE", "EFA", 50)
    assert (port.health_rises, port.note) == ({"rdma_read_wr_err": 2}, None)


@needs_shared
def test_real_scrapes():
    def sample(name):
        return (SHARED / "samples/prometheus" / name).read_bytes()

    (gpu,) = read(sample("dcgm-exporter-t4.txt")).gpus
    assert (gpu.name, gpu.util_percent, gpu.power_watts) == ("Tesla T4", 0, 8.969)
    assert (gpu.power_limit_watts, gpu.temperature_c, gpu.xid) == (70, 25, None)
    efa = sample("efa-node-exporter-4nics.txt")
    ports = read(efa, efa.replace(b"1.04739451962e+12", b"1.04739452962e+12")).rdma
    assert sorted(port.tx_bytes_per_s for port in ports) == [0, 0, 0, 10000]
    assert {port.link_layer for port in ports} == {"EFA"}
    node = read(sample("node_exporter-v1.8.2-e2e-output.txt"))
    assert (node.cpu_count, node.mem_total_bytes) == (8, 3831959552)
    assert [port.rate_bytes_per_s for port in node.rdma] == [1.25e9, 5e9, 5e9]
