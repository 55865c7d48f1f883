"""What many tests share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from raytop.polling.poller import Clock

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
RECORDINGS = ROOT / "tests" / "data" / "recordings"
# A test run that was started in the background or under nohup passes on its ignored signals.
_WITH_USUAL_SIGNALS = (
    "import runpy, signal; [signal.signal(n, signal.SIG_DFL) for n in (1, 2)];"
    "runpy.run_module('raytop', run_name='__main__')"
)
RAYTOP = [sys.executable, "-c", _WITH_USUAL_SIGNALS]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public samples are not here")


def wait_for(condition, what, timeout_s=40):
    """Returns the condition's first true value. The limit only ends a test that has failed."""
    give_up = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.02)


def raytop_env(env=None):
    return {**os.environ, "PYTHONPATH": str(ROOT), "LC_ALL": "C.UTF-8", **(env or {})}


def run_raytop(*args, env=None, timeout=120, **options):
    return subprocess.run(
        [sys.executable, "-m", "raytop", *map(str, args)],
        env=raytop_env(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        timeout=timeout,
        check=False,
        **options,
    )


class FakeClock(Clock):
    """Stands still until it is advanced."""

    def __init__(self, wall=None):
        self.start = time.time() if wall is None else wall
        self.elapsed = 0.0

    def advance(self, seconds):
        self.elapsed += seconds

    def wall(self):
        return self.start + self.elapsed

    def steady(self):
        return 1000.0 + self.elapsed
