"""A clean copy of the project, and a check that a command is a working raytop."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from raytop import __version__
from tests.support.replay import RECORDINGS, Replay

ROOT = Path(__file__).resolve().parents[3]


def call(*command, cwd=None, **env):
    """Its standard output and standard error. It must succeed."""
    inherited = {
        name: value for name, value in os.environ.items() if name[:4] not in ("PYTH", "RAY_")
    }
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd and str(cwd),
        env={**inherited, **{name: str(value) for name, value in env.items()}},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, done.stderr


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree, less what git ignores, as a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in call(*listing, cwd=ROOT)[0].split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(str(ROOT / name), str(folder / name))
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    call("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Copy", cwd=folder)
    return folder


@pytest.fixture
def clone(repository, tmp_path):
    call("git", "clone", repository, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture
def assert_works(tmp_path):
    def check(*raytop, cwd=tmp_path, **env):
        def output(*arguments):
            out, complaints = call(*raytop, *arguments, cwd=cwd, HOME=tmp_path, **env)
            assert complaints == ""
            return out

        assert __version__ in output("--version")
        snapshot = json.loads(output("--master", replay.url, "--once", "--json"))
        utilization = {
            node["hostname"]: [gpu["util_percent"] for gpu in node["gpus"][:4]]
            for node in snapshot["nodes"]
        }
        assert utilization["gpu-a"] == [97, 96, 98, 31]
        assert "DEMO" in output("--demo", "--once")

    with Replay(RECORDINGS / "ray-2.61.0") as replay:
        yield check
