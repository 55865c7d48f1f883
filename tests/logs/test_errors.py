import json
import re

import pytest

from raytop.logs.errors import cause_in, summary
from tests.support import ROOT

FAILURES = ROOT / "tests" / "data" / "failures"
CASES = json.loads((FAILURES / "cases.json").read_text("utf-8"))


def log_of(name):
    return (FAILURES / f"{name}.log").read_text("utf-8")


@pytest.mark.parametrize("name", CASES)
def test_the_cause_of_each_failure(name):
    case = CASES[name]
    said = summary(cause_in(log_of(name), case["exit_code"]), case["exit_code"])
    assert re.search(case["cause"], said)
    assert not re.search(case["not"], said)
