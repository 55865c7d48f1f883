"""What must hold for any bytes that reach one of our parsers, and inputs to start from."""

import contextlib
import gzip
import json
import pickle
import pickletools
import re
import tempfile

from raytop import export
from raytop.errors import Problem, UsageError
from raytop.history import History
from raytop.logs.flight_recorder import read as read_dump
from raytop.logs.flight_recorder import stuck_collective
from raytop.model import OWNED, Cluster, Finding, Gpu, Job, Node, Owner
from raytop.recording import Recording
from raytop.report import build_report, report_json, report_text
from raytop.sources.hosts import exporters, nvidia
from raytop.sources.hosts.meter import Meter
from raytop.sources.hosts.probe import Probe
from raytop.sources.hosts.probe_script import PARTS
from raytop.sources.prometheus import Parser
from raytop.sources.ray.metrics import read_scrape
from raytop.sources.slurm import details, sacct, squeue
from raytop.sources.slurm.site import Site
from raytop.sources.ssh import hostlist
from raytop.sources.ssh.children import Answer
from tests.fuzz import log_targets
from tests.logs import dumps
from tests.support.soundness import assert_sound, show_everything


def assert_recordable(node):
    assert_sound(node)
    cluster = Cluster(0.0, nodes=(node,))
    assert export.from_json(export.to_json(cluster)) == cluster


def prometheus(data):
    everything = Parser().parse(data)
    wanted = [sample for sample in everything.samples if sample.name.startswith("ray_")]
    assert repr(Parser(["ray_"]).parse(data).samples) == repr(wanted)
    lines = [line.lstrip(b" \t") for line in data.split(b"\n")]
    meant = [line for line in lines if line not in (b"", b"\r") and not line.startswith(b"#")]
    assert len(everything.samples) + everything.bad_lines == len(meant)
    if b"\r" not in data:  # a space at its end sends a line through the full grammar
        assert repr(Parser().parse(data.replace(b"\n", b" \n") + b" ")) == repr(everything)
    with contextlib.suppress(Problem):
        assert_sound(read_scrape(data, None, None, 0.0))


def flight_recorder(data):
    """In this process, for the coverage, so without the opcodes that only the child survives."""
    try:
        if any(code.name == "LONG_BINPUT" for code, _, _ in pickletools.genops(data)):
            return None
        dump = read_dump(data)
    except Exception:
        return None
    found = stuck_collective({0: dump, 1: read_dump(_dumps()[0]), 3: dump}, [2])
    assert_sound(found)
    return found


def _dumps():
    calls = [dumps.call(6, state="completed"), dumps.call(7), dumps.call(2, "recv 0<-1", group="5")]
    return [pickle.dumps(dumps.dump(4, calls[:n], groups={"5": ("P", [0, 1])}), 2) for n in (1, 3)]


def exporter(data):
    """Scrapes in turn, between lines of `# EOF`."""
    meter, sample = Meter(), None
    for now, body in enumerate(data.split(b"# EOF\n")):
        with contextlib.suppress(Problem):
            sample = exporters.read(body, float(now), sample)
            assert_recordable(meter.read(sample))
    return sample and meter.read(sample)


def probe(data):
    talk, meter = Probe("ssh", 8.0), Meter()
    for now, line in enumerate(data.decode("utf-8", "replace").split("\n")):
        talk.asked(list(PARTS), float(now))
        if talk.take(line, float(now)):
            assert_recordable(meter.read(talk.sample))
    return meter.read(talk.sample)


def _host_names(read):
    try:
        names = read()
    except UsageError as error:
        assert_sound(str(error))
        return
    assert len(names) <= hostlist.MOST_HOSTS
    for name in names:
        assert name and not name.startswith("-")
        assert all(char < "\x80" and (char.isalnum() or char in "_.@+-:") for char in name), name


def hosts(data):
    _host_names(lambda: hostlist.expand(data.decode("utf-8", "surrogateescape")))
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        _host_names(lambda: hostlist.read_hostfile(file.name))


def slurm(data):
    """The same text as the answer of squeue, scontrol and sacct."""

    class Answering(Site):
        def shell(self, *_):
            return Answer(0, data.decode("utf-8", "replace").split("\n"), [])

    found = []
    with contextlib.suppress(Problem):
        jobs = squeue.list_jobs(Answering(), "12", 1.0)
        found += [(job, details.read_details(Answering(), job, 1.0)) for job in jobs]
    with contextlib.suppress(Problem):
        jobs = sacct.list_ended(Answering(), "11", 3600.0, 1.0)
        found += [(job, details.read_details(Answering(), job, 1.0)) for job in jobs]
    assert_sound([job for job, _ in found])
    return found


_LAST = Cluster(1798189472.5, session="the last one")


def _replayed(content):
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        try:
            with contextlib.closing(Recording(file.name)) as opened:
                return list(opened)
        except Problem:
            return []


def recording(data):
    """Whatever comes before it, a whole snapshot on a line of its own is found."""
    assert_sound(_replayed(data))
    text = b"a Slurm log\n" + data + b"\n" + export.to_json(_LAST).encode()
    snapshots = _replayed(text)
    assert snapshots[-1:] == [_LAST]
    assert _replayed(gzip.compress(text, 1)) == snapshots
    report = build_report(snapshots)
    assert_sound(json.loads(report_json(report)))
    assert_sound(report_text(report).split("\n"))
    for cluster in snapshots[:2]:
        show_everything(cluster, History().add(cluster, 10.0))
    return snapshots


def _recordings():
    owner = Owner("02000000", "ab", job="rl")
    gpu = Gpu(0, "H100", 97.0, 5 << 30, 80 << 30, 650.0, allocation=OWNED, owners=(owner,))
    cluster = Cluster(
        1798189400.0,
        ray=True,
        nodes=(Node("aa", "gpu-a", age_s=1.0, gpus=(gpu,)),),
        jobs=(Job("02000000", "rl", "RUNNING", start_time=1798180000.0, gpus_held=1.0),),
        findings=(Finding("gpu_idle", "warning", "rl", "idle", 1798189000.0, ("rl",)),),
    )
    lines = (export.to_json(cluster._replace(time=cluster.time + s)) for s in (0, 10))
    one, two = (re.sub(r',"\w+":null', "", line).encode() for line in lines)
    labelled = b"0: " + one[:300] + b"\n1: other\n0: " + one[300:]
    return [one + two, gzip.compress(one) + gzip.compress(two), labelled, one[:200] + two]


_RAY_SCRAPE = rb"""# HELP ray_node_cpu_count Cores.
ray_node_cpu_count{ip="10.0.0.1",SessionName="s"} 96.0
ray_node_gram_used{GpuDeviceName="H\"100\\",GpuIndex="0"} 1.8e+03
ray_node_gram_available{GpuIndex="0",} +Inf 1798189472
ray_train_report_total_blocked_time_s{ray_train_run_name="a",ray_train_worker_world_rank="1"} NaN
{"ray_a.b", "c.d"="\n"} -1 # {trace="x"} 0.5
"""
_EXPORTED = """node_time_seconds {0}
node_cpu_seconds_total{{cpu="0",mode="user"}} {0}
node_memory_MemTotal_bytes 1e9
node_network_receive_bytes_total{{device="eth0"}} {0}
node_network_transmit_bytes_total{{device="eth0"}} {0}
node_infiniband_state_id{{device="mlx5_0",port="1"}} 4
node_infiniband_port_data_received_bytes_total{{device="mlx5_0",port="1"}} {0}e9
node_amazonefa_tx_bytes{{device="rdmap0",port="1"}} {0}
DCGM_FI_DEV_GPU_UTIL{{gpu="0",modelName="T4",UUID="GPU-1"}} 50
DCGM_FI_DEV_FB_USED{{gpu="1",GPU_I_ID="3"}} 100
# EOF
"""
_COUNTED = """@m time {0}.5
@m cpu {0} 0 0 {0} 0 0 0 0
@m MemTotal: 1000 kB
@m net eth0 {0} {0}
@m.
@p mlx5_0\t1\t{0}\tport_rcv_data {0} link_downed {0} \tstate=4: ACTIVE\trate=400 Gb/sec
@p.
"""
_NVIDIA = f"""@g #fields
@g {nvidia.FIELDS},name
@g #nvidia
@g 0, GPU-1, 97, 100, 81559, 60, 500.5, 700, 700, 0x04, 0, Disabled, 16, H100
@g Unable to determine the device handle for GPU1: 0000:1A:00.0: Unknown Error
@g #apps-status
@g 0
@g #apps
@g GPU-1, 42, 100, python
@g #ps
@g  42 user python train.py
@g.
"""
_AMD = {"card0": {"GPU use (%)": "9", "Card series": "MI300"}, "system": {"PID42": "a, 1, 5, 0, 0"}}
_ROCM = f"""@g #amd
@g  {json.dumps(_AMD)}
@g #amd-pids
@g PID 42 is using 1 DRM device(s):
@g 0
@g.
"""
_EXTRAS = """@l #dmon
@l  gpu  rxpci  txpci  mmaact
@l  Idx   MB/s   MB/s   GPM:%
@l    0   3000   1000      42
@l #nvlink-before
@l 10.0
@l GPU 0: NVIDIA H100 (UUID: GPU-1)
@l \t Link 0: Data Tx: 5 KiB
@l #nvlink-after
@l 11.0
@l GPU 0: NVIDIA H100 (UUID: GPU-1)
@l \t Link 0: Data Tx: 9 KiB
@l.
@h #health
@h uuid,pcie.link.width.current,remapped_rows.pending,remapped_rows.failure
@h GPU-1, 16, Yes, No
@h.
"""
_METRIC = {
    "gpu": 0,
    "usage": {"gfx_activity": {"value": 55, "unit": "%"}},
    "mem_usage": {"used_vram": 283},
}
_PROCESS = {"gpu": 0, "process_list": [{"process_info": {"name": "python", "pid": 42}}]}
_AMD_SMI = f"""@g #amd-metric
@g  {json.dumps([_METRIC])}
@g #amd-process
@g  {json.dumps([_PROCESS])}
@g.
@h #amd-static
@h  {json.dumps([{"gpu": 0, "asic": {"market_name": "MI300X"}}])}
@h.
"""
_SLURM = b"""@me|1000
@job|12|12|1000|me|RUNNING|1-02:03:04|gpu[1-2]|None|1798189000|1798289000|sft
slurm 23.02.7
JobId=12 JobName=sft
   Restarts=1 ExitCode=0:9 BatchHost=gpu1
   Nodes=gpu[1-2] CPU_IDs=0-7 GRES=gpu:h100:8(IDX:0-7)
   Command=/home/me/run.sh
   WorkDir=/home/me
   StdOut=/home/me/%x-%4j.out
me|11|11|TIMEOUT|0:15|1798189000|1798189900|gpu1|/home/me|sft
"""
_USERS = "@u #all\n@u qp mlx5_0/1 42 8 python\n@u open mlx5_0 43\n@u.\n"

# Name -> the check, and a function that gives its seeds.
TARGETS = {
    **log_targets.TARGETS,
    "prometheus": (prometheus, lambda: [_RAY_SCRAPE]),
    "exporter": (exporter, lambda: [(_EXPORTED.format(1) + _EXPORTED.format(2)).encode()]),
    "probe": (
        probe,
        lambda: [
            (_COUNTED.format(1) + _USERS + _COUNTED.format(2)).encode(),
            (_NVIDIA * 2).encode(),
            _ROCM.encode(),
            (_NVIDIA + _EXTRAS).encode(),
            _AMD_SMI.encode(),
        ],
    ),
    "dumps": (flight_recorder, _dumps),
    "slurm": (slurm, lambda: [_SLURM]),
    "recording": (recording, _recordings),
    "hosts": (
        hosts,
        lambda: [
            b"gpu[01-04,07],r[1-2]n[1-3] me@login1",
            b"\xef\xbb\xbfn1 slots=8 # first\r\nn2:8\n10.0.0.1\nfe80::1\nn3 8 all.q@n3 UNDEFINED\n",
        ],
    ),
}
