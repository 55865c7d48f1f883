"""The sh loop itself, run here against stand-ins and public captures."""

import json
import os
import pwd
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytop.export import from_json, to_json
from raytop.model import ALIVE, MIB, Cluster, Process, RdmaUser
from raytop.sources.hosts import nvidia
from raytop.sources.hosts.meter import Meter
from raytop.sources.hosts.probe import Probe
from raytop.sources.hosts.probe_script import HELLO, PARTS, script
from tests.support import SHARED, needs_shared
from tests.support.hosts import GPU, PORT, put, until

SAMPLES = SHARED / "samples"
ME = pwd.getpwuid(os.geteuid()).pw_name
LOST = "Unable to determine the device handle for GPU 0000:0B:00.0: Unknown Error"


def ask(machine, *requests, shell=("/bin/sh",)):
    probe, pipe = Probe("ssh", 60), subprocess.PIPE
    with subprocess.Popen(
        [*shell, "-s"], stdin=pipe, stdout=pipe, env=machine.env, start_new_session=True
    ) as process:
        os.write(process.stdin.fileno(), script())
        lines = (line.decode("utf-8", "replace").rstrip("\n") for line in process.stdout)
        next(line for line in lines if line.startswith(HELLO))
        os.write(process.stdin.fileno(), " ".join(requests).encode() + b"\n")
        for _ in requests:
            next(line for line in lines if probe.take(line, 0.0))
    return probe.sample


@pytest.mark.parametrize(
    "shell, awk", [("dash", "mawk"), ("bash --posix", "gawk"), ("busybox sh", "busybox")]
)
def test_every_part_under_each_sh_and_awk(machine, shell, awk):
    if not (shutil.which(shell.split()[0]) and shutil.which(awk)):
        pytest.skip(f"needs {shell} and {awk}")
    (machine.folder / "bin/awk").symlink_to(shutil.which(awk))
    for number in range(32):
        machine.port(f"mlx5_{number}")
    machine.apps(*[f"GPU-0, {4000000 + n}, 1, {'x' * 90}" for n in range(100)])
    machine.tool("rdma", "echo 'link mlx5_3/1 lqpn 9 type RC pid 4000000 comm a b '")
    sample = ask(machine, *PARTS, shell=shell.split())
    assert [port.device for port in sample.ports] == [f"mlx5_{n}" for n in range(32)]
    assert {port.counters["port_xmit_data"] for port in sample.ports} == {1000}
    assert [len(gpu.processes) for gpu in sample.gpus] == [100, 0]
    assert sample.users == {("mlx5_3", 1): (RdmaUser(4000000, 1, None, "a b"),)}
    assert sample.machine.cpu_count == os.cpu_count() and "lo" in sample.machine.interfaces


def test_a_gpu_in_full(machine):
    machine.gpus(
        {
            "name": "\x1b[31mname",
            "enforced.power.limit": "500.00",
            "clocks_throttle_reasons.active": "0x00000000000000C4",
            "ecc.errors.uncorrected.volatile.total": "3",
        }
    )
    machine.apps("GPU-0, 4000001, [N/A], /opt/train")
    (gpu,) = ask(machine, "g").gpus
    assert gpu[:9] == (0, "name", 97, 60000 * MIB, 80000 * MIB, 350, 500, 71, "GPU-0")
    assert gpu.throttle_reasons == ("power_cap", "hw_thermal", "power_brake")
    assert gpu.ecc_uncorrected == 3
    assert gpu.processes == (Process(4000001, None, None, "/opt/train"),)


def test_names_may_hold_commas():
    (gpu,), _ = nvidia.parse("index,uuid,name", ["0, GPU-0, a, b"], ["GPU-0, 7, 1, c, d"], {})
    assert (gpu.name, gpu.processes[0].command) == ("a, b", "c, d")


def test_placeholders_are_unknown_not_zero(machine):
    blanks = ["[N/A]", "N/A", "[Not Supported]", "[Insufficient Permissions]", "ERR!", "nan"]
    kept = ("index", "uuid", "name")
    machine.gpus(*[{field: blank for field in GPU if field not in kept} for blank in blanks])
    gpus = ask(machine, "g").gpus
    assert len(gpus) == len(blanks)
    for gpu, blank in zip(gpus, blanks):
        assert gpu[2:8] == (None,) * 6
        assert (gpu.throttle_reasons, gpu.ecc_uncorrected, gpu.lost) == (None, None, False)
        assert blank in gpu.note


def test_an_old_driver_loses_only_the_fields_it_lacks(machine):
    machine.gpus({}, without=("mig.mode.current", "enforced.power.limit"))
    (gpu,) = ask(machine, "g").gpus
    assert (gpu.power_limit_watts, gpu.ecc_uncorrected, gpu.throttle_reasons) == (700, 0, ())


@pytest.mark.parametrize("whole_query_fails", [False, True])
def test_a_lost_gpu_spares_the_rest(machine, whole_query_fails):
    machine.gpus({}, LOST, {}, {"utilization.gpu": "[GPU is lost]"})
    if whole_query_fails:
        put(machine.folder / "all-or-nothing", "")
    gpus = ask(machine, "g").gpus
    assert [(gpu.index, gpu.lost, gpu.util_percent) for gpu in gpus] == [
        (0, False, 97),
        (1, True, None),
        (2, False, 97),
        (3, True, None),
    ]
    assert gpus[1].note == LOST


def test_processes_are_unknown_when_their_query_fails(machine):
    put(machine.folder / "apps.csv", "pid")
    assert [gpu.processes for gpu in ask(machine, "g").gpus] == [None, None]


def test_nvidia_smi_without_a_driver_or_at_all(machine):
    if shutil.which("nvidia-smi", path="/usr/bin:/bin") or os.path.exists("/opt/rocm"):
        pytest.skip("this machine has a GPU tool of its own")
    put(machine.folder / "says", "9\nNVIDIA-SMI has failed because it couldn't communicate")
    assert ask(machine, "g").gpus_note.startswith("nvidia-smi: NVIDIA-SMI has failed")
    (machine.folder / "bin/nvidia-smi").unlink()
    assert ask(machine, "g").gpus_note == "no nvidia-smi, rocm-smi or amd-smi on the PATH"


@pytest.fixture
def local(machine, monkeypatch, watch):
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    return lambda **more: watch(local=True, ssh=False, **more)


def test_a_hung_nvidia_smi_holds_up_nothing_and_does_not_pile_up(machine, local):
    machine.port()
    watching = local(timeout_s=1.0, interval_s=0.1)
    watching.node(lambda node: node.gpus and node.gpus[0].util_percent == 97)
    put(machine.folder / "hang", "")
    node = watching.node(lambda node: node.gpus and node.gpus[0].util_percent is None, "the hang")
    assert node.state == ALIVE and "does not answer" in node.gpus[0].note
    machine.port(files={"state": "1: DOWN"})
    watching.node(lambda node: node.rdma and node.rdma[0].state == "DOWN", "the port to go down")

    def running():
        return sum("bin/nvidia-smi" in words for words in machine.processes().values())

    until(lambda: running() == 1, "just one nvidia-smi", 5)  # 2 for an instant, as it forks
    (machine.folder / "hang").unlink()
    watching.node(lambda node: node.gpus and node.gpus[0].util_percent == 97, "its recovery")


def test_a_gpu_that_leaves_the_list_is_lost(machine, local):
    watching = local()
    assert watching.node().hostname == os.uname().nodename
    machine.gpus({"uuid": "GPU-1"})
    node = watching.node(lambda node: node.gpus[0].uuid == "GPU-1")
    assert [(gpu.uuid, gpu.lost) for gpu in node.gpus] == [("GPU-1", False), ("GPU-0", True)]


def test_a_changing_tree_gives_rates_timed_on_the_node(machine, local):
    machine.port()
    watching = local()
    watching.node()
    name = f"ssh:{os.uname().nodename}"
    machine.port(files={"counters/port_xmit_data": 1000 + 10**9})
    node = watching.node(lambda node: node.rdma[0].tx_bytes_per_s, "traffic")
    sample = watching.poller.value(name)
    span_s = sample.ports[0].time_s - sample.ports_before[0].time_s
    assert node.rdma[0].tx_bytes_per_s == pytest.approx(4e9 / span_s)
    assert node.rdma[0].rx_bytes_per_s == 0


def test_ports_of_each_kind(machine):
    machine.port("ib", files={**PORT, "rate": "2.5 Gb/sec (1X SDR)"})
    machine.port("roce", 2, {**PORT, "link_layer": "Ethernet"})
    efa = {"link_layer": "Unknown", "hw_counters/tx_bytes": 5, "hw_counters/rx_drops": 0}
    machine.port("rdmap16s27", files={"state": "4: ACTIVE", **efa})
    (machine.infiniband / "rdmap16s27/ports/1/rate").mkdir()  # a file that cannot be read
    assert [port[:2] + port[3:6] for port in ask(machine, "p").ports] == [
        ("ib", 1, "ACTIVE", "InfiniBand", 2.5e9 / 8),
        ("roce", 2, "ACTIVE", "RoCE", 50e9),
        ("rdmap16s27", 1, "ACTIVE", "EFA", None),
    ]


def test_queue_pairs_lead_to_users_and_commands(machine):
    machine.port()
    mine = f"type RC state RTS pdn 1 pid {os.getpid()} comm python "
    rows = ["link mlx5_0/1 lqpn 1 type GSI comm [ib_core] "]
    rows += [f"link mlx5_0/{port} lqpn 7 {mine}" for port in "11-"]
    machine.tool("rdma", "cat <<END\n" + "\n".join(rows) + "\nEND")
    (user,) = Meter().read(ask(machine, "p", "u")).rdma[0].users
    assert user[:3] == (os.getpid(), 2, ME) and "python" in user.command


def test_without_the_rdma_tool_our_own_open_devices_show(machine):
    machine.port()
    machine.tool("rdma", "exit 127")
    assert Meter().read(ask(machine, "p", "u")).rdma[0].users is None
    put(machine.folder / "sys/class/infiniband_verbs/uverbs3/ibdev", "mlx5_0")
    put(machine.folder / "dev/infiniband/uverbs3", "")
    with (machine.folder / "dev/infiniband/uverbs3").open():
        (port,) = Meter().read(ask(machine, "p", "u")).rdma
    assert [user[:3] for user in port.users] == [(os.getpid(), None, ME)]
    assert "only your own" in port.note


def rocm(machine, report, pids=""):
    put(machine.folder / "says", "9\nNVIDIA-SMI has failed")
    put(machine.folder / "report", "WARNING: low-power state\n\n" + json.dumps(report))
    put(machine.folder / "pids", pids)
    machine.tool(
        "rocm-smi", 'case $* in *json) cat "$MACHINE/report";; *) cat "$MACHINE/pids";; esac'
    )
    return ask(machine, "g").gpus


def test_amd(machine):
    card = {
        "GPU use (%)": "55",
        "Temperature (Sensor edge) (C)": "N/A",
        "Temperature (Sensor junction) (C)": "44.0",
        "Current Socket Graphics Package Power (W)": "150.0",
    }
    system = {"PID4000001": "python, 1, 2048, 0, 0"}
    pids = "== GPUs Indexed by PID ==\nPID 7 is using 0 DRM device(s)\n"
    pids += "PID 4000001 is using 1 DRM device(s):\n1 \n=="
    idle, busy = rocm(machine, {"card0": card, "card1": card, "system": system}, pids)
    assert (busy.util_percent, busy.temperature_c, busy.power_watts) == (55, 44, 150)
    assert (idle.processes, busy.processes) == ((), (Process(4000001, 2048, None, "python"),))


@needs_shared
def test_real_rocm_smi_output(machine):
    gpus = rocm(machine, json.loads((SAMPLES / "rocm-smi/mi100_rocm602.json").read_text()))
    assert len(gpus) == 4 and gpus[0].processes is None
    assert gpus[0][1:8] == ("Arcturus GL-XL [Instinct MI100]", 0, 6750208, 34342961152, 36, 290, 53)
    (gpu,) = rocm(machine, json.loads((SAMPLES / "rocm-smi/rx6700xt_rocm612.json").read_text()))
    assert (gpu.uuid, gpu.mem_used_bytes, gpu.power_limit_watts) == (None, 1572745216, 211)


@needs_shared
@pytest.mark.parametrize(
    "card, limit, memories",
    [
        ("h100-80gb", 700, [2566, 1542, 15690]),
        ("h100-mig", 700, [2296, 1272, 7484]),
        ("h200", 700, [2566, 1542, 28234]),
        ("l40s", 350, [538, 681]),
        ("2080", 250, [370, 230]),
    ],
)
def test_real_nvidia_smi_captures(machine, card, limit, memories):
    (capture,) = (SAMPLES / "nvidia-smi/captures").glob(f"*{card}*")
    text = capture.read_text(encoding="utf-8")
    for table, query in (("gpus", "gpu"), ("apps", "compute-apps")):
        pattern = rf"# load :: query-{query} .*\n.*--query-{query}=(\S+).*\n#+\n.*\n((?:.+\n)+)"
        fields, rows = re.search(pattern, text).groups()
        fields = fields.replace(",", ", ").replace("clocks_event_", "clocks_throttle_")
        put(
            machine.folder / f"{table}.csv",
            fields + "\n" + re.sub(r" (MiB|W|%)(?=,|\n)", "", rows)[:-1],
        )
    (gpu,) = Meter().read(ask(machine, "g", "h")).gpus
    assert (gpu.pcie_width, gpu.recovery_action) == (16, "none")
    assert gpu.row_remap == (None if card in ("h100-mig", "2080") else "none")
    assert gpu.name.startswith("NVIDIA") and gpu.power_limit_watts == limit
    assert [process.mem_bytes // MIB for process in gpu.processes] == memories
    assert sum(memories) * MIB <= gpu.mem_used_bytes < gpu.mem_total_bytes
    assert gpu.throttle_reasons is not None
    assert (gpu.util_percent is None) == (gpu.note == nvidia.MIG_NOTE) == ("mig" in card)


@needs_shared
def test_the_old_drivers_help_lists_every_field_we_ask_for():
    listed = (SAMPLES / "nvidia-smi/help-query-gpu-old-driver.txt").read_text(encoding="utf-8")
    assert [field for field in nvidia.FIELDS.split(",") if f'"{field}"' not in listed] == []


def real_ports(machine, sample):
    for line in (SAMPLES / f"sysfs/{sample}-infiniband.tsv").read_text().splitlines():
        path, _, content = line.partition("\t")
        put(machine.infiniband / path, content)
    return {(port.device, port.port): port for port in Meter().read(ask(machine, "p")).rdma}


@needs_shared
def test_a_real_h100_tree(machine):
    ports = real_ports(machine, "gpud-h100")
    port = ports["mlx5_0", 1]
    assert (port.state, port.link_layer, port.rate_bytes_per_s) == ("ACTIVE", "InfiniBand", 50e9)
    assert port.health_events == {"excessive_buffer_overrun_errors": 15, "port_rcv_errors": 14}
    assert port.note == "stuck at the maximum: excessive_buffer_overrun_errors"
    assert sorted(port.link_layer for port in ports.values()) == ["InfiniBand"] * 8 + ["RoCE"]


@needs_shared
def test_a_real_tree_without_counters(machine):
    ports = real_ports(machine, "node_exporter")
    assert (ports["i40iw0", 1].note, ports["mlx4_0", 2].note) == ("no byte counters", None)


@needs_shared
def test_real_queue_pairs(machine):
    machine.port("rxe0")
    listing = SAMPLES / "rdma/res-show-qp-rxe-user.txt"
    machine.tool("rdma", f"cat {listing}")
    counts = {user.pid: user.queue_pairs for user in ask(machine, "u").users["rxe0", 1]}
    assert counts == {889: 1, 932: listing.read_text().count("pid 932 ")}


WORDS = st.sampled_from(
    [
        *("#nvidia #fields #apps #apps-status #ps #amd #amd-pids #all #own".split()),
        *("time cpu cpus net MemTotal: qp open 0 1 -1 1e999 nan 0x index [] |{} |{".split()),
        *(
            nvidia.FIELDS,
            LOST,
            ", ",
            " ",
            "\t",
            "=",
            "state",
            "rate",
            "\x1b[2J",
            "\u00b2",
            "9" * 400,
        ),
        *("#dmon #nvlink-before #nvlink-after #health #remaps #amd-metric #amd-static".split()),
        *("gpu rxpci", "0 1 2 3", "GPU-0, Yes", "uuid,remapped_rows.pending"),
        '|[{"gpu":0,"usage":"N/A","limit":{"ppt0":[]},"mem_usage":{"used_vram":{"unit":[]}}}]',
        "d\t1\t2.5\ttx_bytes 7 \t",
        '|{"card0":{"GPU use (%)":[1]},"system":7}',
    ]
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.lists(WORDS, max_size=8).map("".join), max_size=12))
def test_no_answer_breaks_the_reader_or_the_json(lines):
    probe, meter = Probe("ssh", 60), Meter()
    for part in PARTS * 2:
        probe.asked([part], 0.0)
        for line in lines:
            assert not probe.take(f"@{part} {line}", 0.0)
        assert probe.take(f"@{part}.", 0.0)
    cluster = Cluster(0.0, nodes=(meter.read(probe.sample),))
    assert from_json(to_json(cluster)) == cluster
