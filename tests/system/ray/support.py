"""The running lab, as its tests see it. `make test-ray` starts it and runs them inside."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run_raytop

STATE = Path(os.environ.get("RAYLAB_STATE", "/nonexistent"))
RAYLAB = Path(__file__).resolve().parents[1] / "lab" / "raylab"
MIB = 1 << 20


def _installed(pattern):
    venv = STATE / "venv"
    return venv.exists() and list(Path(venv.read_text()).glob(f"lib/*/site-packages/{pattern}"))


# From the environment that the lab runs, not from raytop's own reading.
VERSION = (_installed("ray-2.*.dist-info") or [Path("ray-0.0.0.x")])[0].stem[len("ray-") :]
RELEASE = tuple(map(int, VERSION.split(".")[:2]))
HAS_TRAIN = bool(_installed("ray/train/v2") and _installed("pandas"))
SCRAPES_DRAIN = (2, 50) <= RELEASE <= (2, 56)

needs_train = pytest.mark.skipif(not HAS_TRAIN, reason="this lab has no Ray Train v2")
needs_token = pytest.mark.skipif("RAY_AUTH_TOKEN" not in os.environ, reason="this lab has no token")


def printed(*arguments):
    """With no --master: the lab is at raytop's default address."""
    done = run_raytop("--once", *arguments)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def snapshot(*arguments):
    return json.loads(printed("--json", *arguments))


def one(records, **fields):
    found = [each for each in records if all(each[name] == fields[name] for name in fields)]
    assert len(found) == 1, f"{len(found)} records have {fields}"
    return found[0]


def gpu(cluster, hostname, index):
    return one(one(cluster["nodes"], hostname=hostname)["gpus"], index=index)


def line_with(text, *words):
    found = [line for line in text.splitlines() if all(word in line for word in words)]
    assert found, f"no line has {words} in:\n{text}"
    return found[0]


def nft(rules):
    return subprocess.check_output(["nft", rules]).decode()


def firewall(position):
    subprocess.run([sys.executable, str(RAYLAB), "firewall", position], check=True)
