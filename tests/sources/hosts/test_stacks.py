"""Taking stacks: from a stand-in dashboard, and over a real sshd."""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import ThreadingMixIn
from urllib.parse import parse_qs, urlsplit

import pytest

from raytop.model import ALIVE, Actor, Allocation, Cluster, Gpu, Job, Node, Process
from raytop.polling.monitor import Monitor
from raytop.polling.poller import Clock, OnDemand, Poller
from raytop.sources import stacks
from raytop.sources.http.address import parse_address
from raytop.sources.http.client import Access, Client
from raytop.sources.ray.api import Api
from raytop.sources.ray.stacks import dashboard
from raytop.sources.ssh import py_spy
from tests.health.test_stacks import EVENT, GRADING, IDLE, family, task
from tests.logs.test_stacks import BACKWARD, LOADING, dump
from tests.support.hosts import put

GATE = (403, "Profiling is disabled. Set RAY_DASHBOARD_ENABLE_PROFILING=1 on the Ray head node.")
NOT_TRACED = (
    500,
    "Failed.\n\n=== stderr ===\nPermission Denied: Try running as root\n\n=== stdout ===\n",
)


class Server(ThreadingMixIn, HTTPServer):
    daemon_threads = True
    request_queue_size = 32


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, text = 200, json.dumps({"data": {"result": {"result": self.server.tasks}}})
        if "/api/v0/tasks" not in self.path:
            pid = int(parse_qs(urlsplit(self.path).query)["pid"][0])
            self.server.asked.append(pid)
            status, text = self.server.answer(pid)
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def job_on(pids, nodes=1):
    actors = [
        Actor(
            f"a{rank}", "Worker", None, ALIVE, "01", f"n{rank % nodes}", pid, job="sft", rank=rank
        )
        for rank, pid in enumerate(pids)
    ]
    actors.append(Actor("s", "JobSupervisor", None, ALIVE, "01", "n0", 9, job="sft", internal=True))
    actors.append(Actor("o", "Worker", None, ALIVE, "02", "n0", 8, job="other", rank=0))
    return Cluster(
        0,
        nodes=tuple(Node(f"n{n}", f"stacks{n}", "127.0.0.1") for n in range(nodes)),
        jobs=(Job("01", "sft", "RUNNING"), Job("02", "other", "RUNNING")),
        actors=tuple(actors),
    )


@pytest.fixture
def taking(sshd, monkeypatch):
    """Gives a function that takes the stacks of `sft`, and the pids that the dashboard is asked."""
    monkeypatch.setattr(stacks, "PAUSES_S", (0, 0, 0))
    with contextlib.ExitStack() as stack:

        def start(cluster, answer, tasks=()):
            server = Server(("127.0.0.1", 0), Handler)
            server.asked, server.answer, server.tasks = [], answer, tasks
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
            access = Access(parse_address(f"127.0.0.1:{server.server_port}"))
            feed = stacks.StacksFeed(None, dashboard(Api(Client(access, 30), Clock())))
            monitor = Monitor(Poller(2, 60), [feed], [feed.step], cluster, 3600)
            stack.callback(monitor.close)
            assert monitor.snapshot().jobs[0].stacks is None and not server.asked

            def take(request=1):
                return monitor.snapshot(OnDemand(stacks=(("sft", request),))).jobs[0].stacks

            return take, server.asked

        yield start


def hung(pid):
    return 200, dump(MainThread=LOADING if pid == 102 else BACKWARD)


def test_each_request_samples_that_jobs_workers_and_the_odd_one_most(taking):
    take, asked = taking(job_on(range(100, 104)), hung)
    first = take()
    assert [group.ranks for group in first.groups] == [(2,), (0, 1, 3)]
    assert (first.note, first.missing, first.taking) == (None, 0, False)
    assert sorted(asked) == sorted([*range(100, 104)] * 2 + [102])
    assert take() == first and len(asked) == 9
    assert take(2).time > first.time and len(asked) == 18


def test_a_few_at_a_time_the_least_busy_first_and_in_bounded_time(taking, monkeypatch):
    monkeypatch.setattr(stacks, "LONGEST_S", 1.5)
    cluster = job_on(range(100, 140))
    actors = [a._replace(gpu_util_percent=0 if a.pid == 139 else 100) for a in cluster.actors]
    release = threading.Event()

    def never(pid):
        release.wait()
        return hung(pid)

    take, asked = taking(cluster._replace(actors=tuple(actors)), never)
    try:
        taken = take()
        assert len(asked) == stacks.AT_A_TIME and 139 in asked
    finally:
        release.set()
    assert (taken.groups, taken.missing) == ((), 40) and "Time ran out" in taken.note


def test_a_task_on_no_gpu_is_sampled_with_the_children_that_can_be_read(taking):
    tasks = [{"worker_pid": 50, "name": "grade", "node_id": "n0", "type": "NORMAL_TASK"}]
    printed = family(task(*EVENT, "grade (rl.py:3)"), GRADING) + "\n" + "-" * 80 + "\n"
    failed = 500, f"=== stderr ===\nError: no python version\n\n=== stdout ===\n{printed}"
    taken = taking(job_on([100]), lambda pid: failed if pid == 50 else (200, IDLE), tasks)[0]()
    assert [(group.who, group.waits_in) for group in taken.groups] == [
        ("a child of task grade", None),
        ("task grade", "child"),
        ("rank 0", "idle"),
    ]


def test_of_many_workers_only_the_first_are_waited_for(taking, monkeypatch):
    monkeypatch.setattr(stacks, "ENOUGH_S", 0)
    taken = taking(job_on(range(100, 200)), hung)[0]()
    assert taken.groups[0].ranks == (2,) and taken.missing == 100 - stacks.ALWAYS


@pytest.fixture
def worker(tmp_path):
    """This process as a Ray worker, whose environment has a py-spy that is not on the PATH."""
    library = tmp_path / "venv/lib/python3.11/site-packages/ray/_raylet.so"
    put(library, "x")
    put(tmp_path / "dump", dump(MainThread=LOADING))
    script = f'#!/bin/sh\necho "$*" >>{tmp_path}/calls; cat {tmp_path}/dump'
    put(tmp_path / "venv/bin/py-spy", script, 0o755)
    with library.open("rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ):
        yield os.getpid()


def test_behind_a_closed_gate_the_users_py_spy_is_run_over_ssh(taking, worker, sshd, tmp_path):
    logins = sshd.logins
    taken = taking(job_on([worker, os.getppid()]), lambda _: GATE)[0]()
    assert [group.user_frame for group in taken.groups] == ["Shards.__getitem__ (ddp.py:35)"]
    assert (tmp_path / "calls").read_text() == f"dump --nonblocking --pid {worker}\n" * 3
    assert taken.missing == 1 and "1 of 2" in taken.note and "no Ray worker" in taken.note
    assert sshd.logins == logins + 1


def test_when_both_refuse_it_says_how_to_allow_them_and_does_not_insist(taking, sshd):
    sshd.configure("stacks*", "PubkeyAuthentication no")
    before = (sshd.folder / "log").read_text().count("[preauth]")
    try:
        take, asked = taking(job_on(range(100, 200), nodes=20), lambda _: GATE)
        taken = take()
    finally:
        sshd.configure("stacks*")
    assert (taken.groups, taken.missing) == ((), 100) and len(asked) < 2 * stacks.AT_A_TIME
    assert "RAY_DASHBOARD_ENABLE_PROFILING=1" in taken.note and "Permission denied" in taken.note
    assert (sshd.folder / "log").read_text().count("[preauth]") <= before + 1


def test_without_the_right_to_trace_it_says_how_to_give_it(taking, worker, tmp_path):
    put(tmp_path / "dump", "Permission Denied: Try running again with elevated permissions")
    note = taking(job_on([worker]), lambda _: NOT_TRACED)[0]().note
    assert note.startswith("No stacks. The dashboard: Permission Denied. Over ssh: Permission")
    assert "prctl" in note and "elevated" not in note


@pytest.mark.parametrize("demo, status", [(True, 500), (False, 404)])
def test_a_simulated_clusters_hosts_are_never_logged_in_to(taking, sshd, demo, status):
    logins = sshd.logins
    taken = taking(job_on([100])._replace(demo=demo), lambda _: (status, "no"))[0]()
    assert taken.missing == 1 and "ssh" not in taken.note and sshd.logins == logins


def test_without_ray_the_gpus_processes_are_the_workers(sshd, worker, tmp_path):
    library = tmp_path / "venv/lib/python3.11/site-packages/ray/_raylet.so"
    job_id = str(4000000 + os.getpid())
    hold = "import mmap, signal; m = mmap.mmap(0, 1, prot=mmap.PROT_READ); print(); signal.pause()"
    with library.open("rb") as file, subprocess.Popen(
        [sys.executable, "-uc", hold],
        stdin=file,
        stdout=subprocess.PIPE,
        env={"RANK": "5", "SLURM_JOB_ID": job_id},
    ) as trainer:
        try:
            trainer.stdout.readline()
            gpus = tuple(Gpu(n, processes=(Process(trainer.pid),)) for n in range(2))
            # The second node is the same machine, as with several slurmd on one.
            nodes = (Node("gpu1", "gpu1", source="ssh", gpus=gpus), Node("gpu2", "gpu2"))
            feed = stacks.StacksFeed(None)
            blank = Cluster(0, nodes=nodes, jobs=(Job("7", status="RUNNING"),))
            blank = blank._replace(slurm=Allocation(job_id))
            with contextlib.closing(
                Monitor(Poller(2, 60), [feed], [feed.step], blank, 9)
            ) as monitor:
                monitor.snapshot()
                taken = monitor.snapshot(OnDemand(stacks=(("7", 1),))).jobs[0].stacks
        finally:
            trainer.kill()
    assert [(group.who, group.ranks) for group in taken.groups] == [("rank 5", (5,))]
    assert taken.note is None


def test_a_slurm_jobs_processes_are_found_on_no_gpu_and_py_spy_beside_their_python(tmp_path):
    put(tmp_path / "dump", dump(MainThread=LOADING))
    put(tmp_path / "bin/py-spy", f"#!/bin/sh\ncat {tmp_path}/dump", 0o755)
    (tmp_path / "bin/python").symlink_to(sys.executable)
    array = str(4000000 + os.getpid())
    forks = "import os, sys; os.fork() and print(flush=True); sys.stdin.read()"
    with contextlib.ExitStack() as stack:
        pids = []
        for number in "34":
            env = {"RANK": number, "SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": number}
            argv, pipe = ["bin/python", "-Sc", forks], subprocess.PIPE
            process = subprocess.Popen(argv, cwd=str(tmp_path), env=env, stdin=pipe, stdout=pipe)
            stack.enter_context(process).stdout.readline()
            pids.append(process.pid)
        dumps = py_spy.dump(None, None, [], py_spy.finder(f"{array}_3"), [0], 60)
    ((text,),) = dumps.by_pid.values()
    assert list(dumps.by_pid) == pids[:1] and py_spy.rank_in(text) == 3
    assert text.count("Shards.__getitem__") == 2  # its child's too
