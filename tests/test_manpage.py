import re
import shutil
import subprocess
from pathlib import Path

import pytest

from docs import thresholds
from docs.manpage import page
from raytop.options import build_parser

PAGE = Path(__file__).resolve().parent.parent / "docs" / "raytop.1"


def test_the_committed_page_is_current():
    assert PAGE.read_text("ascii") == page(), "run `make man`"


def test_the_committed_thresholds_are_the_codes():
    assert (PAGE.parent / "thresholds.rst").read_text("ascii") == thresholds.page(), (
        "run `make man`"
    )


@pytest.mark.skipif(not shutil.which("groff"), reason="needs groff")
def test_groff_sets_every_flag_without_a_warning():
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou"]
    done = subprocess.run(
        command, input=page().encode(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert (done.returncode, done.stderr) == (0, b"")
    flags = set(re.findall(r"--[a-z-]+", build_parser().format_help()))
    assert len(flags) > 20
    assert flags <= set(re.findall(r"--[a-z-]+", done.stdout.decode()))
