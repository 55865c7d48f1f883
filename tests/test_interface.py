"""What was released keeps working. data/interface.json only ever gains entries."""

import json

from tests.support import ROOT
from tests.support.interface import described


def test_every_released_name_flag_and_column_is_still_in_its_place():
    released = json.loads((ROOT / "tests" / "data" / "interface.json").read_text("utf-8"))
    today = described()
    assert len(released) > 200
    kept = {name: today[name][: len(parts)] for name, parts in released.items() if name in today}
    assert kept == released
