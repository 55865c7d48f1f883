"""Inputs that once broke a parser, and proof that the fuzzer's seeds reach the code."""

import pytest

from tests.fuzz import targets

_SCRAPE = b'node_time_seconds %de-320\nnode_amazonefa_tx_bytes{device="a",port="1"} %d\n# EOF\n'
FOUND = {
    "a garbled list of fields": (
        targets.probe,
        b"@g #fields\n@g in}ex,name\n@g #nvidia\n@g 0, H100\n@g.\n",
    ),
    "a network rate over next to no time": (
        targets.probe,
        b"@m time 0\n@m net eth0 0 0\n@m.\n@m time 1e-320\n@m net eth0 9 9\n@m.\n",
    ),
    "an exporter's rate over next to no time": (
        targets.exporter,
        _SCRAPE % (1, 0) + _SCRAPE % (2, 9),
    ),
}


@pytest.mark.parametrize("name", sorted(FOUND))
def test_what_was_found(name):
    check, data = FOUND[name]
    check(data)


def run_seeds(name):
    check, seeds = targets.TARGETS[name]
    return [check(seed) for seed in seeds()]


def test_the_probes_seeds_give_readings():
    counted, nvidia, rocm, extras, amd_smi = run_seeds("probe")
    assert (counted.cpu_percent, counted.rdma[0].rx_bytes_per_s) == (50, 4)
    assert counted.rdma[0].users[0].pid == 42
    assert nvidia.gpus[0].processes[0].user == "user" and nvidia.gpus[1].lost
    assert rocm.gpus[0].processes[0].pid == 42
    assert (extras.gpus[0].tensor_percent, extras.gpus[0].row_remap) == (42, "pending")
    assert amd_smi.gpus[0].util_percent == 55


def test_the_seeds_of_dumps_give_a_guilty_rank():
    assert [found.ranks for found in run_seeds("dumps")] == [(), (1,)]


def test_slurms_seed_gives_jobs():
    (running, details), (ended, _) = run_seeds("slurm")[0]
    assert (running.hosts, details.restarts, ended.state) == (["gpu1", "gpu2"], 1, "TIMEOUT")


def test_the_exporters_seed_gives_readings():
    (node,) = run_seeds("exporter")
    assert (len(node.gpus), len(node.rdma), node.net_rx_bytes_per_s) == (2, 2, 1)


def test_the_recordings_seeds_hold_snapshots():
    # Each is followed by one more. The gzip one is found only at the start of a file.
    assert [len(snapshots) for snapshots in run_seeds("recording")] == [3, 1, 2, 2]


def test_the_seeds_of_logs_give_causes_steps_and_groups():
    assert sum(cause.line is not None for cause in run_seeds("errors")) > 50
    assert sum(found is not None for found in run_seeds("progress")) > 6
    assert [group.size for group in run_seeds("stacks")[0]] == [1, 2]


@pytest.mark.parametrize("name", ["prometheus", "hosts", "lines", "secrets"])
def test_the_other_seeds_pass_their_checks(name):
    assert run_seeds(name)
