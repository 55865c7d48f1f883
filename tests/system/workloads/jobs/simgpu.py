"""The lab's simulated hardware, as a job drives it. ../../lab/nvml.c gives a GPU's format."""

import fcntl
import json
import os
import socket
from pathlib import Path

import ray


def show(util, mib, watts=None, pid=None, index=None):
    """Set the GPU's utilization and this process's memory. Default GPU: the one Ray assigned."""
    index = ray.get_gpu_ids()[0] if index is None else index
    pid = pid or os.getpid()
    watts = watts or 70 + 6 * util
    gpu = Path(os.environ["LAB_GPUS"], str(index))
    with open(gpu.parent / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        held = dict(map(int, line.split()) for line in gpu.read_text().splitlines()[1:])
        held = {p: m for p, m in {**held, pid: mib}.items() if m and Path(f"/proc/{p}").exists()}
        lines = [f"{util} {sum(held.values())} 81559 {watts * 1000} {35 + util // 3}"]
        lines += [f"{p} {m}" for p, m in held.items()]
        draft = gpu.with_name(f".{index}")
        draft.write_text("\n".join(lines) + "\n")
        draft.replace(gpu)


def use_memory(share):
    """Set how full the simulated cgroup of the node `small` is. At 0.95 Ray kills a worker."""
    cgroup = Path.home() / "cgroup"
    draft = cgroup / f".{os.getpid()}"
    draft.write_text(f"{int(int((cgroup / 'memory.max').read_text()) * share)}\n")
    draft.replace(cgroup / "memory.current")


def tell_truth(role, **facts):
    """Leave this worker's identity where the suite finds it, under its job's id and this role."""
    context = ray.get_runtime_context()
    facts = {
        "actor_id": context.get_actor_id(),
        "pid": os.getpid(),
        "gpus": [f"{socket.gethostname()}:{index}" for index in ray.get_gpu_ids()],
        **facts,
    }
    folder = Path.home() / "truth" / context.get_job_id()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f".{role}").write_text(json.dumps(facts))
    (folder / f".{role}").replace(folder / f"{role}.json")
