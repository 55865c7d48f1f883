"""--via through a real sshd, to a stand-in dashboard that notes the token it is sent."""

import contextlib
import stat
import sys

import pytest

from tests.support import wait_for

PORT = 18265
MASTER = ("--master", f"127.0.0.1:{PORT}", "--via", "n1")
DASHBOARD = f"""
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with open("requests", "a") as notes:
            print(self.headers.get("Authorization"), file=notes)
        self.send_response(401)
        self.end_headers()
    def log_message(self, *_):
        pass
server = HTTPServer(("127.0.0.1", {PORT}), Handler)
print("listening", flush=True)
server.serve_forever()
"""


@contextlib.contextmanager
def dashboard(lab, user="alice"):
    """Gives a function that returns the Authorization headers seen since it was last called."""
    notes = lab.home(user) / "requests"
    lab.run("truncate", "--size=0", notes, user=user)
    read = notes.open()
    with read, lab.spawn(
        "sh", "-c", 'echo $$; exec "$0" -c "$1"', sys.executable, DASHBOARD, user=user
    ) as server:
        pid = server.stdout.readline().strip()
        try:
            assert server.stdout.readline() == "listening\n"
            yield lambda: set(read.read().splitlines())
        finally:
            lab.run("kill", pid, user=user)


@contextlib.contextmanager
def watching(lab):
    words = (sys.executable, "-m", "raytop", *MASTER, "--batch", "--json", "-i", "0.5")
    with lab.spawn(*words, "--timeout=60", env={"TMPDIR": lab.folder / "tmp"}) as raytop:
        try:
            yield raytop
        finally:
            lab.run("kill", *lab.processes("-m raytop"), check=False)


def sockets(lab):
    return list((lab.folder / "tmp").glob("raytop-*/socket"))


def open_master(lab):
    config = "ControlMaster auto\nControlPath ~/.ssh/master-%h\nControlPersist 600\n"
    (lab.home() / ".ssh/config").write_text(config)


def test_it_is_private_comes_back_after_a_drop_and_leaves_nothing_after_kill_9(lab):
    with dashboard(lab) as seen, watching(lab):
        wait_for(seen, "a request")
        (socket,) = sockets(lab)
        assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        assert '"ssh"' not in lab.run("ss", "-ltnp", user="root").stdout
        first = lab.processes("^ssh ")
        lab.run("kill", "-KILL", *first)
        wait_for(lambda: lab.processes("^ssh ").keys() - first.keys(), "another ssh")
        seen()
        wait_for(seen, "a request through the new tunnel")
        lab.run("kill", "-KILL", *lab.processes("-m raytop"))
        wait_for(lambda: not lab.processes("raytop|^ssh|^awk"), "its processes to end")
        assert not socket.parent.exists()


def test_it_makes_no_master_and_overrides_a_remote_command(lab):
    open_master(lab)
    with (lab.home() / ".ssh/config").open("a") as config:
        config.write("RemoteCommand tmux\nRequestTTY force\nLogLevel QUIET\n")
    with dashboard(lab) as seen:
        assert "wants a token" in lab.complaint(*MASTER, env={"TMPDIR": lab.folder / "tmp"})
        assert seen()
    wait_for(lambda: not lab.processes("raytop|^ssh"), "its processes to end")
    assert not sockets(lab) and not list(lab.home().glob(".ssh/master-*"))


def test_it_uses_an_open_master_and_takes_its_forward_back(lab):
    open_master(lab)
    lab.run("sh", "-c", "ssh n1 true >/dev/null 2>&1")
    lab.restrict_key(None)  # as with a second factor, only the master gets in
    with dashboard(lab) as seen:
        assert "wants a token" in lab.complaint(*MASTER)
        assert seen()
    wait_for(lambda: "raytop-" not in lab.run("ss", "-lx").stdout, "the forward to go")
    lab.run("ssh", "-O", "exit", "n1")  # which fails unless the master has lived on


def test_an_account_that_may_only_forward(lab):
    lab.restrict_key('command="/usr/sbin/nologin"')
    with dashboard(lab) as seen:
        assert "wants a token" in lab.complaint(*MASTER)
        assert seen()


@pytest.mark.parametrize("owner, header", [("alice", "Bearer found-token"), ("bob", "None")])
def test_a_found_token_goes_only_to_the_users_own_listener(lab, owner, header):
    with dashboard(lab, owner) as seen:
        lab.complaint(*MASTER, env={"RAY_AUTH_TOKEN": "found-token"})
        assert seen() == {header}


def test_failures_give_sshs_reason(lab):
    assert f"nothing listens on port {PORT} of n1" in lab.complaint(*MASTER)
    assert "Could not resolve hostname" in lab.complaint("--via", "nowhere")
    assert "host key is not known" in lab.complaint("--via", "127.0.0.11")
    lab.restrict_key(None)
    assert "Permission denied" in lab.complaint(*MASTER)
