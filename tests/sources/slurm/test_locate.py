"""--slurm and --via with stand-ins for squeue, srun and ssh. tests/system has the real ones."""

import contextlib
import hashlib
import http.server
import os
import socket
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from raytop.errors import Problem, UsageError
from raytop.model import Cluster
from raytop.polling.poller import OnDemand, Poller
from raytop.sources.slurm import locate
from raytop.sources.slurm.squeue import Site, SlurmFeed, find_job, seconds
from raytop.sources.slurm.srun import Relay
from raytop.sources.ssh.tunnel import Tunnel
from tests.support import FakeClock, wait_for
from tests.support.standins import StandIns

TIMEOUT_S = 60
RUN_HERE = 'while [[ $1 == --* ]]; do shift; done; SLURMD_NODENAME=n1 exec "$@"'
BODY = b"".join(hashlib.sha256(b"%d" % number).digest() for number in range(100000))


def row(state="RUNNING", left="1:00:00", job_id="7", number="7", name="train", nodes="n[1-2]"):
    return f"@job|{number}|{job_id}|{os.getuid()}|me|{state}|{left}|{nodes}|None|{name}"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    made = StandIns(tmp_path)
    made.add(
        "ssh", '[[ $* == *-V ]] || { echo "me@n1: Permission denied (publickey)." >&2; exit 255; }'
    )
    made.add("python3", f'exec "{sys.executable}" "$@"')
    monkeypatch.setenv("PATH", made.path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return made


def queue(programs, *rows):
    programs.add("squeue", "cat <<'END'\n" + "\n".join(("Welcome!", *rows)) + "\nEND")


def logins(programs):
    return [call for call in programs.calls("ssh") if "-T" in call]


@pytest.fixture
def port():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(OSError):
                self.wfile.write(self.path.encode() + BODY)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def fetch(tunnel, path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT_S)
        connection.connect(tunnel.socket_path)
        with contextlib.suppress(ConnectionError):
            connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            return b"".join(iter(lambda: connection.recv(65536), b""))
    return b""


@pytest.mark.parametrize(
    "given, expected",
    [("0:07", 7), ("59:59", 3599), ("1:00:00", 3600), ("2-03:04:05", 183845)]
    + [(word, None) for word in ("UNLIMITED", "NOT_SET", "INVALID", "")],
)
def test_time_left(given, expected):
    assert seconds(given) == expected


def test_a_machine_without_slurm(programs, monkeypatch):
    monkeypatch.setenv("PATH", str(programs.folder))
    with pytest.raises(Problem, match="this machine has no Slurm"):
        locate.locate("7", TIMEOUT_S, None)


@pytest.mark.parametrize("job_id", ["7; id", "-7", "7,8", "0", "train", "7_[1-2]", "7\n"])
def test_what_is_not_an_id_never_reaches_slurm(programs, job_id):
    queue(programs, row())
    with pytest.raises(UsageError, match="not a Slurm job's id"):
        locate.locate(job_id, TIMEOUT_S, None)
    assert not programs.calls("squeue")


@pytest.mark.parametrize(
    "squeue, timeout_s, message",
    [
        ("echo Unable to contact slurm controller >&2; exit 1", 60, "Unable to contact"),
        ("echo squeue: error: Invalid user: 1000 >&2", 60, "Invalid user"),
        ("exec sleep 1000", 0.2, "controller gave no answer in 0.2 s"),
    ],
)
def test_a_controller_in_trouble(programs, squeue, timeout_s, message):
    programs.add("squeue", squeue)
    with pytest.raises(Problem, match=message):
        locate.locate(None, timeout_s, None)


def test_inside_an_array_task_the_id_means_that_task(programs, monkeypatch):
    queue(programs, row(job_id="7_1", number="8"), row(job_id="7_2", name="\x1b[2Jx|y"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    job = find_job(Site(), None, TIMEOUT_S)
    assert (job.id, job.name) == ("7_2", "x|y")


def test_the_controller_is_asked_once_a_minute_and_never_after_the_end(programs):
    queue(programs, row())
    feed = SlurmFeed(Site(), find_job(Site(), "7", TIMEOUT_S))
    clock = FakeClock(wall=1e9)
    poller = Poller(2, TIMEOUT_S, clock)

    def after(seconds):
        for _ in range(seconds // 2):
            clock.advance(2)
            feed.tick(poller, OnDemand())
            wait_for(lambda: not feed._asking, "squeue")
        cluster = feed.step(Cluster(clock.wall()), poller.state, clock.steady())
        return cluster.slurm, cluster.sources[0], len(programs.calls("squeue"))

    with contextlib.closing(poller):
        allocation, source, calls = after(60)
        assert (allocation.end_time, source.ok, calls) == (1e9 + 2 + 3600, True, 1)
        queue(programs, row(left="2:00:00"))  # the limit was raised
        assert after(2)[0].end_time == 1e9 + 62 + 7200
        programs.add("squeue", "echo busy >&2; exit 1")
        allocation, source, calls = after(120)
        assert (allocation.end_time, source.error, calls) == (1e9 + 7262, "squeue failed: busy", 4)
        queue(programs, row("TIMEOUT"))
        allocation, source, calls = after(600)
        assert (allocation.end_time, source.error, calls) == (None, "job 7 is over (TIMEOUT)", 5)


def test_the_launchers_record(programs, tmp_path, port):
    folder = tmp_path / ".ray/slurm/7"
    folder.mkdir(parents=True)
    (folder / "token").write_text("a-token-of-job-7")
    queue(programs, row(nodes="localhost"))
    with pytest.raises(Problem, match="still starting"):
        locate.locate("7", TIMEOUT_S, None)
    (folder / "dashboard").write_text(f"localhost 127.0.0.11 {port} docker\n")
    located = locate.locate("7", TIMEOUT_S, None)
    assert (located.url, located.token_file) == (f"http://localhost:{port}", str(folder / "token"))
    queue(programs, row("COMPLETED"))
    with pytest.raises(
        Problem, match=f"over.*\n.*Docker: raytop --master localhost:{port} --token"
    ):
        locate.locate("7", TIMEOUT_S, None)


def test_a_record_from_another_cluster_is_ignored_and_a_failed_search_is_told(programs, tmp_path):
    folder = tmp_path / ".ray/slurm/7"
    folder.mkdir(parents=True)
    (folder / "token").write_text("a-token-of-job-7")
    (folder / "dashboard").write_text("elsewhere 127.0.0.1 8265 none\n")
    queue(programs, row())
    programs.add("srun", "echo Step limit reached >&2; exit 1")
    located = locate.locate("7", TIMEOUT_S, None)
    assert (located.hosts, located.url, located.token_file) == (["n1", "n2"], None, None)
    (source,) = located.steps[0](Cluster(0), {}, 0).sources
    assert source.note == "could not look for Ray in the job: Step limit reached"


def test_a_dashboard_that_took_the_next_port_on_the_second_node(programs, port):
    queue(programs, row(nodes="n1,localhost"))
    found = f"@ray|7|localhost|0.0.0.0|127.0.0.1|{port - 1}|0016 {port:04X} |"
    programs.add("srun", f"echo '@ray||n1|$(id)|x|1||'; echo '{found}'; echo @searched")
    assert locate.locate("7", TIMEOUT_S, None).url == f"http://localhost:{port}"


def test_the_relay_carries_large_replies_side_by_side_and_comes_back(programs, port):
    queue(programs, row())
    programs.add("srun", f'echo $$ >"$HOME/pid"; {RUN_HERE}')
    relay = Relay(Site(), find_job(Site(), "7", TIMEOUT_S), "n1", "127.0.0.1", port)
    clock = FakeClock()
    with contextlib.closing(relay), contextlib.closing(Poller(2, TIMEOUT_S, clock)) as poller:
        relay.open(TIMEOUT_S)
        paths = [f"/{number}{'x' * 9000}" for number in range(4)]
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda path: fetch(relay, path), paths))
        assert [reply == path.encode() + BODY for path, reply in zip(paths, replies)] == [True] * 4
        assert (relay.failure(), relay.foreign_listener(), len(programs.calls("srun"))) == (
            None,
            None,
            1,
        )

        os.kill(int((programs.folder.parent / "pid").read_text()), 9)
        assert "srun on n1: the connection was lost" in wait_for(relay.failure, "the drop")
        assert fetch(relay, "/") == b""
        relay.tick(poller, OnDemand())
        assert len(programs.calls("srun")) == 1
        clock.advance(5)
        wait_for(lambda: relay.tick(poller, OnDemand()) or not relay.failure(), "the next step")
        assert fetch(relay, "/") == b"/" + BODY
    assert not os.path.exists(relay.folder)


@pytest.mark.parametrize("via", ["-oProxyCommand=id", "a b", "a;b", "host:22", ""])
def test_via_is_never_an_option_or_shell(programs, via):
    with pytest.raises(UsageError, match="is not HOST"):
        Tunnel(via, "127.0.0.1", 8265)
    assert not programs.calls("ssh")


def test_a_refused_login_is_not_hammered(programs, tmp_path, monkeypatch):
    deep = tmp_path / ("x" * 100)
    deep.mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    clock = FakeClock()
    tunnel = Tunnel("me@login", "::1", 8265)
    with contextlib.closing(tunnel), contextlib.closing(Poller(2, TIMEOUT_S, clock)) as poller:
        assert len(tunnel.socket_path) <= 100
        with pytest.raises(Problem, match=r"ssh to me@login: .*Permission denied"):
            tunnel.open(TIMEOUT_S)
        for _ in range(300):
            clock.advance(2)
            tunnel.tick(poller, OnDemand())
            wait_for(lambda: tunnel.failure() and tunnel._child is None, "ssh to give up")
        assert 4 <= len(logins(programs)) <= 8
        assert "Permission denied" in poller.state["tunnel"].error
    call = logins(programs)[0]
    assert f"{tunnel.socket_path}:[::1]:8265" in call and "BatchMode=yes" in call
    assert call[call.index("--") + 1] == "me@login" and "HostKey" not in " ".join(call)
    assert not os.path.exists(tunnel.folder)
