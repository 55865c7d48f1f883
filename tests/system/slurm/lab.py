"""A real Slurm, with accounting, munge and sshd, in namespaces whose only interface is loopback.

    python tests/system/slurm/lab.py RAY_VENV    a shell on the login node; leaving ends the lab

The nodes n1 and n2 have their own host names and addresses, and two simulated GPUs each. Jobs run
as the ordinary users alice and bob, who exist only in the lab's mount namespace. Ray asks cloud
metadata addresses unless it is kept from it, so all of the Ray lab's precautions hold here: no
network, a HOME with ray_bootstrap_config.yaml, and explicit node addresses.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
ADDRESSES = {"login": "127.0.0.10", "n1": "127.0.0.11", "n2": "127.0.0.12"}
NODES = ("n1", "n2")
USERS = {"alice": 61001, "bob": 61002}
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "sshd", "ssh", "ip", "unshare", "nsenter")
PROGRAMS += ("slurmdbd", "mariadbd")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

SLURM_CONF = """
ClusterName=lab
SlurmctldHost=login(127.0.0.10)
SlurmUser=root
AuthType=auth/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
KillWait=10
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
StateSaveLocation={folder}/spool
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
NodeName=n1 NodeAddr=127.0.0.11 Port=6821 CPUs=4 RealMemory=8000 Gres=gpu:2
NodeName=n2 NodeAddr=127.0.0.12 Port=6822 CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=lab Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP
"""

SLURMDBD_CONF = """
AuthType=auth/munge
DbdHost=login
SlurmUser=root
PidFile=/run/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.10
StorageUser=root
"""

SSHD_CONFIG = """
HostKey {folder}/host_key
PidFile none
UsePAM no
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
"""


def missing_programs():
    return [name for name in PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]


class Lab:
    """The outside of the lab. It ends with this process at the latest, however that ends."""

    def __init__(self, ray_venv):
        self.ray_venv = Path(os.path.abspath(ray_venv))
        self.folder = Path(tempfile.mkdtemp(prefix="slurmlab-", dir="/tmp"))
        self.folder.chmod(0o755)
        spaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._keeper = subprocess.Popen(
            ["unshare", *spaces, sys.executable, __file__, "--inside", self.folder, self.ray_venv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"},
            start_new_session=True,
        )
        if self._keeper.stdout.readline() != b"ready\n":
            logs = "".join(log.read_text()[-2000:] for log in self.folder.glob("*.log"))
            self.close()
            raise RuntimeError("the Slurm lab did not start:\n" + logs)
        pid = self._keeper.pid
        self._init = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()

    def home(self, user="alice"):
        return self.folder / user

    def command(self, *words, user="alice", env=None):
        """The command line that runs `words` on the login node."""
        variables = {
            "PATH": f"{self.ray_venv}/bin:{SYSTEM_PATH}",
            "HOME": self.home(user),
            "USER": user,
            "LANG": "C.UTF-8",
            "PYTHONPATH": REPOSITORY,
            "PYTHONDONTWRITEBYTECODE": "1",
            "RAY_TMPDIR": self.folder / "tmp",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            **(env or {}),
        }
        uid = USERS.get(user, 0)
        return [
            *("nsenter", f"--target={self._init}", "--net", "--mount", "--uts", "--pid"),
            *(f"--setuid={uid}", f"--setgid={uid}", "env", "-i", f"--chdir={self.home(user)}"),
            *(f"{name}={value}" for name, value in variables.items()),
            *map(str, words),
        ]

    def run(self, *words, check=True, timeout=120, **options):
        done = subprocess.run(
            self.command(*words, **options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            timeout=timeout,
        )
        assert not (check and done.returncode), f"{words}:\n{done.stdout}{done.stderr}"
        return done

    def close(self):
        self._keeper.stdin.close()
        self._keeper.stdout.close()
        self._keeper.wait()
        shutil.rmtree(self.folder)


def sh(*words):
    subprocess.run([str(word) for word in words], check=True, stdout=sys.stderr)


def open_to_users(paths, stage):
    """Lets the lab's users reach folders that lie under a closed one, such as /root."""
    closed = {}
    for path in sorted({path.resolve() for path in paths}):
        for folder in reversed(path.parents):
            if not folder.stat().st_mode & 0o001:
                closed.setdefault(folder, []).append(path)
                break
    for number, (folder, inside) in enumerate(closed.items()):
        cover = stage / str(number)
        for path in inside:
            target = cover / path.relative_to(folder)
            target.mkdir(parents=True, exist_ok=True)
            sh("mount", "--bind", path, target)
        sh("mount", "--rbind", cover, folder)


def add_users(folder):
    sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "host_key")
    known = ",".join(ADDRESSES) + " " + (folder / "host_key.pub").read_text()
    (folder / "root").mkdir()
    for user, uid in USERS.items():
        keys = folder / user / ".ssh"
        keys.mkdir(parents=True)
        sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / "id_ed25519")
        shutil.copy(keys / "id_ed25519.pub", keys / "authorized_keys")
        (keys / "known_hosts").write_text(known)
        (folder / user / "ray_bootstrap_config.yaml").write_text("{}\n")
        sh("chown", "-R", f"{uid}:{uid}", folder / user)
        with open("/etc/passwd", "a") as passwd, open("/etc/group", "a") as group:
            passwd.write(f"{user}:*:{uid}:{uid}::{folder / user}:/bin/sh\n")
            group.write(f"{user}:x:{uid}:\n")


def start(folder, name, host, *words):
    with (folder / f"{name}.log").open("w") as log:
        as_host = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host]
        subprocess.Popen([*as_host, *words], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def await_output(wanted, command):
    deadline = time.monotonic() + 60
    while subprocess.getoutput(command).split() != wanted:
        if time.monotonic() > deadline:
            sys.exit(f"`{command}` never printed {wanted}")
        time.sleep(0.2)


def start_accounting(folder):
    """The database lives in memory, and has no users: it checks no password."""
    os.mkdir("/run/database")
    flags = ["--datadir=/run/database", "--socket=/run/database/socket", "--user=root"]
    flags += ["--skip-grant-tables", "--bind-address=127.0.0.10", "--innodb-log-file-size=16M"]
    flags += ["--tmpdir=/run"]  # two labs share /tmp, and their servers' temporary names are alike
    start(folder, "mariadbd", "login", "mariadbd", "--no-defaults", *flags)
    Path("/etc/slurm/slurmdbd.conf").write_text(SLURMDBD_CONF)
    Path("/etc/slurm/slurmdbd.conf").chmod(0o600)
    await_output(["1"], "ss -Hltn sport = 3306 | wc -l")
    start(folder, "slurmdbd", "login", "slurmdbd", "-D")
    await_output(["1"], "ss -Hltn sport = 6819 | wc -l")


def serve(folder, ray_venv):
    """Process 1 of the lab: when it ends, the kernel ends the rest."""
    os.umask(0o022)
    sh("ip", "link", "set", "lo", "up")
    # With 127.0.0.1 alone, getaddrinfo(AI_ADDRCONFIG) tells Slurm that there is no IPv4.
    sh("ip", "address", "add", ADDRESSES["login"], "dev", "lo")
    sh("hostname", "login")
    sh("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    os.mkdir("/run/munge")
    os.mkdir("/run/sshd")
    # All of /etc, since a mount over one file is undone when the real one is replaced.
    sh("cp", "--archive", "/etc", "/run/etc")
    sh("mount", "--bind", "/run/etc", "/etc")
    pythons = (ray_venv / "bin/python", Path(sys.executable))
    prefixes = [python.resolve().parents[1] for python in pythons]
    open_to_users([REPOSITORY, ray_venv, Path(sys.prefix), *prefixes], Path("/run/open"))
    hosts = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    Path("/etc/hosts").write_text("127.0.0.1 localhost\n" + hosts)
    Path("/etc/nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    add_users(folder)
    (folder / "spool").mkdir()
    (folder / "tmp").mkdir()
    (folder / "tmp").chmod(0o1777)
    (folder / "sshd_config").write_text(SSHD_CONFIG.format(folder=folder))
    Path("/etc/slurm/slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    Path("/etc/slurm/gres.conf").write_text("Name=gpu File=/run/gpu[0-1]\n")
    for index in range(2):
        os.mknod(f"/run/gpu{index}", 0o020666, os.stat("/dev/null").st_rdev)

    sh("mungekey", "--keyfile=/run/munge/key")
    files = [f"--{name}-file=/run/munge/{name}" for name in ("key", "log", "pid", "seed")]
    sh("munged", *files, "--origin=127.0.0.10")
    start_accounting(folder)
    start(folder, "slurmctld", "login", "slurmctld", "-D")
    for host, address in ADDRESSES.items():
        config = ["-f", folder / "sshd_config", "-o", f"ListenAddress={address}"]
        start(folder, f"sshd-{host}", host, shutil.which("sshd"), "-D", "-e", *config)
    await_output(["3"], "ss -Hltn sport = 22 | wc -l")
    await_output(["1"], "ss -Hltn sport = 6817 | wc -l")
    for node in NODES:
        start(folder, f"slurmd-{node}", node, "slurmd", "-D", "-N", node)
    await_output(["idle"] * len(NODES), "sinfo -hN -o %T")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # orphans are reaped at once
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        serve(Path(sys.argv[2]), Path(sys.argv[3]))
    elif len(sys.argv) == 2:
        lab = Lab(sys.argv[1])
        try:
            subprocess.call(lab.command("bash", "--norc", env={"TERM": os.getenv("TERM", "")}))
        finally:
            lab.close()
    else:
        sys.exit(__doc__)
