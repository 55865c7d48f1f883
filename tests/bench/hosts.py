"""CPU on the login node for each refresh of 64 hosts: `python -m tests.bench.hosts`.

The peer only asks for GPUs and prints nothing; raytop also reads /proc and 8 RDMA ports a host,
and prints. Most of the peer's cost is the key exchange, so it runs with ssh's default one, and
again with the cheapest.
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.measure import RAYTOP, ROOT, Skipped, against, at_least, cpu_seconds, reported
from tests.support.hosts import SSH, Machine, Sshd, put

HOSTS, GPUS, REFRESHES, INTERVAL_S = 64, 8, 4, 5
PEER_POLLS, CHEAPEST = 2, "curve25519-sha256"
QUERY = (
    "nvidia-smi --format=csv,noheader,nounits"
    " --query-gpu=utilization.gpu,power.draw,power.limit,memory.used,memory.total"
    " && nvidia-smi --format=csv,noheader,nounits --query-compute-apps=pid"
)


def new_ssh_each_poll(sshd, names, key_exchange):
    def spent():
        whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        return sum(sum(resource.getrusage(each)[:2]) for each in whose)

    before = spent()
    command = [SSH, "-nqF", str(sshd.folder / "ssh_config"), f"-oKexAlgorithms={key_exchange}"]
    for _ in range(PEER_POLLS):
        children = [subprocess.Popen([*command, n, QUERY], stdout=subprocess.PIPE) for n in names]
        lines = sum(child.communicate()[0].count(b"\n") for child in children)
        if lines != 2 * GPUS * len(names):
            raise RuntimeError(f"the peer read {lines} lines")
    return (spent() - before) / PEER_POLLS


def family_cpu_seconds(pid):
    """Of raytop and its children, which are the ssh clients."""
    pids = [pid]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                pids.append(int(stat.parent.name))
    return sum(map(cpu_seconds, pids))


def long_lived(sshd, machine, names):
    command = [*RAYTOP, "--hosts", ",".join(names), "--format", "top-cluster", "--timeout", "120"]
    command += ["-i", str(INTERVAL_S)]
    env = dict(os.environ, PATH=sshd.path)
    marks, logins = [], sshd.logins
    with subprocess.Popen(command, cwd=str(ROOT), env=env, stdout=subprocess.PIPE) as raytop:
        try:
            for line in raytop.stdout:
                if b"?" in line:
                    raise RuntimeError(f"raytop has no readings: {line}")
                if line == b"===\n":
                    marks.append(family_cpu_seconds(raytop.pid))
                    machine.gpus(*[{"utilization.gpu": len(marks)}] * GPUS)  # as under load
                    if len(marks) == 2 + REFRESHES:
                        break
        finally:
            raytop.terminate()
    if len(marks) < 2 + REFRESHES or sshd.logins != logins + len(names):
        raise RuntimeError("raytop ended early, or logged in more than once a host")
    return (marks[-1] - marks[1]) / REFRESHES


def hosts():
    """CPU on the login node for each refresh of 64 hosts, against a new ssh at each poll."""
    if Sshd.missing():
        raise Skipped(Sshd.missing())
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Sshd(Path(folder))) as sshd:
        machine = Machine(Path(folder) / "machine", GPUS)
        machine.apps(*[f"GPU-{index}, {os.getpid()}, 60000, python" for index in range(GPUS)])
        for index in range(GPUS):
            machine.port(f"mlx5_{index}")
        rows = (
            f"link mlx5_{index}/1 lqpn 2 pid {os.getpid()} comm python " for index in range(GPUS)
        )
        machine.tool("rdma", "\n".join(f"echo '{row}'" for row in rows))
        # The 64 "nodes" share this machine, and should not take the login node's turn.
        put(machine.folder / "profile", "renice -n 10 -p $$ >/dev/null")
        sshd.configure("gpu*", f"SetEnv MACHINE={machine.folder}")
        names = [f"gpu{number:02}" for number in range(HOSTS)]
        theirs = new_ssh_each_poll(sshd, names, f"+{CHEAPEST}")  # + adds to the default list
        thrifty = new_ssh_each_poll(sshd, names, CHEAPEST)
        ours = long_lived(sshd, machine, names)
    work = f"CPU a refresh, {HOSTS} hosts: a new ssh at each poll against raytop"
    yield at_least(work, theirs / ours, 10, "x", against(ours, theirs))
    yield reported(f"  with {CHEAPEST}", f"{thrifty / ours:.1f} x", against(ours, thrifty))


if __name__ == "__main__":
    try:
        rows = list(hosts())
    except Skipped as reason:
        sys.exit(f"skipped: {reason}")
    for row in rows:
        print(f"{row.work}: {row.figure} ({row.evidence}) {row.target}".rstrip())
    sys.exit(not rows[0].met)
