"""`--why --log` on large files, against a bare count of their lines."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.measure import RAYTOP, ROOT, against, at_most, median_costs
from tests.logs.samples import CAUGHT, SEGFAULT, actor_died, steps, worker

COUNT = [sys.executable, "-c", "import sys; print(sum(1 for _ in open(sys.argv[1], 'rb')))"]
GB = 10**9


def write_log(path, size):
    """A worker crashes a tenth of the way in. Steps and caught errors fill the rest."""
    block = (worker(51, steps(1000, 3000)) + worker(53, CAUGHT)).encode()
    count = size // len(block)
    with path.open("wb") as file:
        for number in range(count):
            file.write(block)
            if number == count // 10:
                file.write(worker(52, SEGFAULT).encode())
        file.write(actor_died(52).encode())


def costs(path, size):
    write_log(path, size)
    why = [*RAYTOP, "--why", "--log", str(path), "--timeout", "300"]
    if b"Segmentation fault" not in subprocess.check_output(why, cwd=str(ROOT)):
        raise RuntimeError("the cause was not found")
    return median_costs([why, [*COUNT, str(path)]], 3)


def why_log():
    """--why --log on 1 GB whose cause is 0.9 GB from its end: time, memory and growth."""
    with tempfile.TemporaryDirectory() as folder:
        quarter, _ = costs(Path(folder, "job.log"), GB // 4)
        ours, count = costs(Path(folder, "job.log"), GB)
    evidence = against(ours.wall_s, count.wall_s)
    yield at_most("--why --log / a line count, 1 GB", ours.wall_s / count.wall_s, 5, "x", evidence)
    yield at_most("--why --log, 1 GB: peak memory", ours.peak_mib, 100, "MiB", "")
    evidence = against(ours.wall_s, quarter.wall_s)
    yield at_most("--why --log, 1 GB / 0.25 GB", ours.wall_s / quarter.wall_s, 4.4, "x", evidence)
