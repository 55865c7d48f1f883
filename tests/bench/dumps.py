"""Flight-recorder dumps, against only loading them."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.measure import RAYTOP, ROOT, against, at_most, median_costs
from tests.logs.dumps import call, dump, write_dumps

RANKS, GUILTY, ENTRIES = 1024, 700, 500
LOAD = """import glob, pickle, sys
for path in glob.glob(sys.argv[1] + "/*"):
    pickle.load(open(path, "rb"))"""


def dumps():
    """--why --log on the dumps of 1,024 ranks."""
    finished = [call(number, state="completed") for number in range(ENTRIES)]
    waiting = dump(RANKS, [*finished, *map(call, range(ENTRIES, ENTRIES + 20))], ENTRIES - 1)
    ranks = [waiting] * RANKS
    ranks[GUILTY] = dump(RANKS, finished, ENTRIES - 1)
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), ranks)
        why = [*RAYTOP, "--why", "--log", folder]
        (job,) = json.loads(subprocess.check_output([*why, "--json"], cwd=str(ROOT)))["jobs"]
        if [each["rank"] for each in job["diagnosis"]["suspects"]] != [GUILTY]:
            raise RuntimeError("the guilty rank was not named")
        ours, load = median_costs([why, [sys.executable, "-c", LOAD, folder]], 5)
    evidence = against(ours.wall_s, load.wall_s)
    yield at_most("1,024 dumps / loading them", ours.wall_s / load.wall_s, 3, "x", evidence)
