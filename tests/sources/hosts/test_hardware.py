"""Tensor activity, link rates and health, from the tools' output to the finding."""

import json
import os
import subprocess
import sys

import pytest

from raytop.findings import Judge
from raytop.history import History
from raytop.model import CRITICAL, INFO, MIB, WARNING, Cluster, Gpu, Node, Process
from raytop.sources.hosts import exporters, nvidia_extras
from raytop.sources.hosts.merge import merge
from raytop.sources.hosts.meter import Meter
from raytop.sources.hosts.probe import Probe
from raytop.sources.hosts.probe_script import PARTS
from tests.sources.hosts.test_probe import ask
from tests.support.hosts import put

PCIE_ONLY = "printf '# gpu  rxpci  txpci \\n# Idx   MB/s   MB/s \\n    0   3000   1000 \\n'"
DMON = f"""case $* in *gpm-metrics*) ;; *) {PCIE_ONLY}; exit ;; esac
echo '# gpu  rxpci  txpci     mmaact'
echo '# Idx   MB/s   MB/s      GPM:%'
echo '    0      5      5          -'
echo '    1      -      -          -'
sleep 0.5
echo '    0   3000   1000         42'
echo '    1      -      -          -'
"""
# Each of two links receives 1 GiB a second and sends half that, by the node's clock.
NVLINK = r"""awk '{
    print "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)"
    for (link = 0; link < 2; link++) {
        printf "\t Link %d: Data Tx: %.0f KiB\n", link, 5e12 + $1 * 524288
        printf "\t Link %d: Data Rx: %.0f KiB\n", link, 5e12 + $1 * 1048576
    }
    print "\t Link 2: Data Tx: N/A\nGPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-1)"
}' /proc/uptime"""


def gpus_of(machine, parts="glh"):
    return Meter().read(ask(machine, *parts)).gpus


def links(gpu):
    return gpu.tensor_percent, gpu.pcie_rx_bytes_per_s, gpu.pcie_tx_bytes_per_s


def test_nvidia_smi_gives_tensor_activity_and_link_rates(machine):
    put(machine.folder / "dmon", DMON)
    put(machine.folder / "nvlink", NVLINK)
    first, second = gpus_of(machine)
    assert links(first) == (42, 3e9, 1e9)
    assert first.nvlink_rx_bytes_per_s == pytest.approx(2 * first.nvlink_tx_bytes_per_s, rel=1e-3)
    assert (*links(second), second.nvlink_rx_bytes_per_s) == (None,) * 4


@pytest.mark.parametrize(
    "after, rate",
    [("0 2 4096 2048", 2 * MIB), ("0 2 0 0", 0), ("0 3 4096 2048", None), ("1 2 9 9", None)],
)
def test_an_nvlink_rate_needs_the_same_links_twice(after, rate):
    found = nvidia_extras.parse_links([], ["10.0 5", "0 2 0 0"], ["12.0 5", after])
    assert found.get(0, {}).get("nvlink_rx_bytes_per_s") == rate
    assert not nvidia_extras.parse_links([], ["10.0 5", "0 2 7 7"], ["12.0 5", "0 2 0 0"])


@pytest.mark.parametrize("old", ["card", "driver"])
def test_without_tensor_metrics_the_pcie_rates_remain(machine, old):
    if old == "card":
        machine.gpus({"compute_cap": "8.0"})
        put(machine.folder / "dmon", DMON)
    else:
        put(
            machine.folder / "dmon", f"case $* in *gpm*) echo 'Invalid'; exit 2;; esac; {PCIE_ONLY}"
        )
    assert links(gpus_of(machine)[0]) == (None, 3e9, 1e9)


def test_the_extra_queries_are_asked_seldom():
    probe, asked = Probe("ssh", 8), []
    for now in range(0, 120, 2):
        due = probe.due(now, True)
        probe.asked(due, now)
        asked += due
    assert [asked.count(part) for part in "glh"] == [60, 12, 2]


def test_rates_that_stop_coming_are_dropped():
    probe = Probe("ssh", 8)
    for line in ("@l #dmon", "@l gpu rxpci", "@l 0 5", "@l."):
        probe.take(line, 0)
    assert probe.sample.links
    probe.asked(list(PARTS), 10)
    assert probe.expire(18) and not probe.sample.links


def errors(*nodes, judge=None, time=0):
    nodes = [node._replace(id=f"n{n}", hostname=f"n{n}", age_s=0) for n, node in enumerate(nodes)]
    found = (judge or Judge(3600)).review(Cluster(time, nodes=tuple(nodes)), History())
    return [(each.severity, each.message) for each in found if each.kind == "gpu_error"]


@pytest.mark.parametrize(
    "cells, severity, words",
    [
        ({"remapped_rows.failure": "Yes"}, CRITICAL, "failed to remap"),
        ({"remapped_rows.pending": "Yes"}, WARNING, "at the next reset"),
        ({"gpu_recovery_action": "Reset"}, CRITICAL, "needs a reset"),
        ({"gpu_recovery_action": "Node Reboot"}, CRITICAL, "rebooted"),
        ({"gpu_recovery_action": "Drain and Reset"}, WARNING, "once its work has ended"),
        ({"utilization.gpu": "[GPU requires reset]"}, CRITICAL, "needs a reset"),
        ({"pcie.link.width.current": "8"}, WARNING, "x8; its peers have x16"),
    ],
)
def test_a_sick_card_among_healthy_ones(machine, cells, severity, words):
    machine.gpus({}, cells, {}, {"gpu_recovery_action": "[N/A]", "remapped_rows.pending": "[N/A]"})
    ((found, message),) = errors(Meter().read(ask(machine, "g", "h")))
    assert found == severity and message.startswith("n0:1 ") and words in message


def test_an_older_driver_gives_its_health_in_other_ways(machine):
    machine.gpus({}, without=("remapped_rows.pending", "remapped_rows.failure"))
    table = (machine.folder / "gpus.csv").read_text().strip()
    table = table.replace("gpu_recovery_action", "reset_status.reset_required")
    put(machine.folder / "gpus.csv", table.replace("None", "Yes"))
    remaps = "gpu_uuid, remapped_rows.pending, remapped_rows.failure\nGPU-0, 1, 0"
    put(machine.folder / "remaps.csv", remaps)
    (gpu,) = gpus_of(machine, "gh")
    assert (gpu.row_remap, gpu.recovery_action, gpu.util_percent) == ("pending", "reset", 97)


def test_a_driver_that_knows_none_of_them_loses_nothing_else(machine):
    new = ("remapped_rows.pending", "remapped_rows.failure", "gpu_recovery_action", "compute_cap")
    machine.gpus({}, without=(*new, "pcie.link.width.current"))
    (gpu,) = gpus_of(machine)
    assert (gpu.util_percent, gpu.ecc_uncorrected, gpu.note) == (97, 0, None)
    assert (gpu.row_remap, gpu.recovery_action, gpu.pcie_width) == (None,) * 3


def widths(*lanes, util=90, name="H100"):
    return Node(
        "", "", gpus=tuple(Gpu(n, name, util, 0, pcie_width=x) for n, x in enumerate(lanes))
    )


def test_which_links_are_narrow():
    assert not errors(widths(16, 16, 8, 8), widths(8, 8, 8, 8), widths(16, 8, 8, 8))
    assert not errors(widths(16), widths(16), widths(8, name="T4"))
    assert len(errors(widths(16), widths(16), widths(8))) == 1
    judge = Judge(3600)
    seen = [
        len(errors(widths(16, 16, lanes, util=util), judge=judge, time=time))
        for time, (lanes, util) in enumerate([(4, 0), (4, 90), (4, 0), (16, 0)])
    ]
    assert seen == [0, 1, 1, 0]


def dcgm(**fields):
    lines = (f'DCGM_FI_{name}{{gpu="0",UUID="GPU-0"}} {value}\n' for name, value in fields.items())
    return Meter().read(exporters.read("".join(lines).encode(), 0, None))


def test_dcgm_exporter_gives_the_same_readings_and_adds_them_to_rays():
    node = dcgm(
        PROF_PIPE_TENSOR_ACTIVE=0.421, PROF_PCIE_RX_BYTES=3e10, PROF_PCIE_TX_BYTES=0,
        PROF_NVLINK_RX_BYTES=4e11, PROF_NVLINK_TX_BYTES=9223372036854775794,
        DEV_PCIE_LINK_WIDTH=16, DEV_ROW_REMAP_FAILURE=0, DEV_GET_GPU_RECOVERY_ACTION=0,
    )  # fmt: skip
    (gpu,) = merge(Node("a", "a", age_s=1, gpus=(Gpu(0, util_percent=9, uuid="GPU-0"),)), node).gpus
    assert (gpu.util_percent, *links(gpu)) == (9, 42.1, 3e10, 0)
    assert (gpu.nvlink_rx_bytes_per_s, gpu.nvlink_tx_bytes_per_s) == (4e11, None)
    assert (gpu.pcie_width, gpu.row_remap, gpu.recovery_action) == (16, "none", "none")
    assert not errors(node)


def test_faults_from_dcgm_exporter():
    assert errors(dcgm(DEV_ROW_REMAP_FAILURE=1))[0][0] == CRITICAL
    assert errors(dcgm(DEV_ROW_REMAP_PENDING=1))[0][0] == WARNING
    assert "needs a reset" in errors(dcgm(DEV_GPU_RECOVERY_ACTION=1))[0][1]
    ((severity, message),) = errors(dcgm(DEV_XID_ERRORS=45))
    assert severity == INFO and "trace of an earlier error" in message


def test_flushed_completions_are_no_fault():
    meter, sample, rises = Meter(), None, []
    # In the third sample, 20 more flushes came between the reads of the two counters.
    for now, (total, flushed) in enumerate(
        [(7, 4), (507, 504), (607, 624), (627, 624), (630, 625)]
    ):
        lines = (
            f'node_infiniband_req_cqes_{name}_total{{device="m",port="1"}} {value}\n'
            for name, value in (("errors", total), ("flush_errors", flushed))
        )
        sample = exporters.read("".join(lines).encode(), now + 1, sample)
        (port,) = meter.read(sample).rdma
        rises.append(port.health_rises)
        assert "reset" not in port.note
    assert rises == [{}, {}, {}, {}, {"req_cqe_error": 2}]


def test_the_probe_reads_the_flush_counters(machine):
    counts = {"hw_counters/resp_cqe_error": 90, "hw_counters/resp_cqe_flush_error": 90}
    machine.port(files={"state": "4: ACTIVE", **counts})
    assert Meter().read(ask(machine, "p")).rdma[0].health_events == {}


def value(number, unit):
    return {"value": number, "unit": unit}


@pytest.mark.parametrize("wrapped", [False, True])
def test_amd_smi(machine, wrapped):
    memory = {"total_vram": value(196592, "MB"), "used_vram": value(283, "MB")}
    metric = {
        "usage": {"gfx_activity": value(55, "%"), "jpeg_activity": ["N/A"] * 900},
        "power": {"socket_power": value(140, "W")},
        "temperature": {"edge": "N/A", "hotspot": value(44, "C")},
        "mem_usage": memory,
        "ecc": {"total_uncorrectable_count": 0},
    }
    limit = {"ppt0": {"socket_power_limit": value(750, "W")}}
    info = {"name": "python", "pid": os.getpid(), "memory_usage": {"vram_mem": value(2048, "B")}}
    for name, first, second in (
        ("metric", metric, {"usage": "N/A", "mem_usage": memory}),
        (
            "static",
            {"asic": {"market_name": "AMD Instinct MI300X"}, "limit": limit},
            {"asic": {"market_name": "N/A"}, "limit": {"socket_power": value(300, "W")}},
        ),
        (
            "process",
            {"process_list": [{"process_info": info}]},
            {"process_list": [{"process_info": "No running processes detected"}]},
        ),
    ):
        entries = [{"gpu": 0, **first}, {"gpu": 1, **second}]
        report = json.dumps({"gpu_data": entries} if wrapped else entries, indent=4)
        put(machine.folder / name, f"WARNING: not in the group [render]\n{report}")
    (machine.folder / "bin/nvidia-smi").unlink()
    machine.tool("rocm-smi", "echo 'rocm-smi has been removed'; exit 1")
    machine.tool("amd-smi", 'case $* in *--power*) echo Invalid; exit 2;; esac; cat "$MACHINE/$1"')
    busy, other = gpus_of(machine)
    assert busy[1:8] == ("AMD Instinct MI300X", 55, 283 * MIB, 196592 * MIB, 140, 750, 44)
    assert busy.processes[0][:2] == (os.getpid(), 2048) and "python" in busy.processes[0].command
    assert (busy.ecc_uncorrected, other.ecc_uncorrected) == (0, None)
    assert other[1:8] == (None, None, 283 * MIB, 196592 * MIB, None, 300, None)
    assert other.processes == () and "no utilization" in other.note


def test_a_secret_in_a_process_command_is_masked(machine):
    words = ["--api-key", "sk-0123456789abcdef", "--max-tokens", "4096"]
    with subprocess.Popen([sys.executable, "-c", "input()", *words], stdin=subprocess.PIPE) as held:
        machine.apps(f"GPU-0, {held.pid}, 1, python", "GPU-1, 4000001, 1, x HF_TOKEN=hf_0123456789")
        first, second = gpus_of(machine, "g")
        held.communicate(b"\n")
    assert first.processes[0].command.endswith("--api-key *** --max-tokens 4096")
    assert second.processes == (Process(4000001, MIB, None, "x HF_TOKEN=***"),)
