"""The whole command, from a host file to what it prints."""

import json
import re

from tests.support import run_raytop
from tests.support.hosts import free_port, put


def test_a_host_file_to_json_and_findings(remote, tmp_path):
    machine = remote("gpu1")
    machine.gpus({"ecc.errors.uncorrected.volatile.total": 2}, {})
    machine.port()
    remote("gpu2", f"Port {free_port()}")
    put(tmp_path / "hosts", "gpu[1-2] slots=8  # rack 1")
    done = run_raytop(tmp_path / "hosts", "--json", "--timeout", 60)
    assert done.returncode == 0, done.stderr
    snapshot = json.loads(done.stdout)
    up, down = snapshot["nodes"]
    assert (up["hostname"], up["state"], down["state"]) == ("gpu1", "ALIVE", "UNREACHABLE")
    assert up["rdma"][0]["tx_bytes_per_s"] == 0
    assert {each["kind"] for each in snapshot["findings"]} == {"gpu_error", "host_unreachable"}


def test_in_place_of_top_cluster(remote, tmp_path):
    remote("gpu1").apps("GPU-0, 4000001, 1, python")
    put(tmp_path / "hosts", "gpu1")
    flags = ("--poll-freq", 100, "--format", "top-cluster", "-n", 3, "--timeout", 60)
    table = (
        "===TIME\n"
        "      name\t      util\t     power\t    memory\t    nprocs\n"
        "   cluster\t     97.0%\t     50.0%\t     75.0%\t         1\n"
        "      gpu1\t     97.0%\t     50.0%\t     75.0%\t         1\n"
        "===\n"
    )
    printed = run_raytop(tmp_path / "hosts", *flags).stdout
    assert re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}", "TIME", printed) == 3 * table


def test_no_host_answers(remote):
    remote("gpu1", f"Port {free_port()}")
    done = run_raytop("--hosts", "gpu1", "--once")
    assert done.returncode == 1 and "Connection refused" in done.stdout + done.stderr
