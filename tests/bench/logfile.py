"""`--why --log` on large files, against a bare count of their lines."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.measure import RAYTOP, ROOT, against, at_most, median_costs
from tests.logs.samples import CAUGHT, SEGFAULT, actor_died, avalanche, steps, worker

COUNT = [sys.executable, "-c", "import sys; print(sum(1 for _ in open(sys.argv[1], 'rb')))"]
GB = 10**9
TIMEOUT_S = 5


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


def only_errors():
    """--why --log on a log of nothing but errors: growth, and keeping to --timeout."""
    block = avalanche(4096).encode()
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.log"), Path(folder, "large.log")
        for path, size in ((small, GB // 16), (large, GB // 4)):
            with path.open("wb") as file:
                file.writelines(block for _ in range(size // len(block)))
        runs = ((small, "300"), (large, "300"), (large, str(TIMEOUT_S)))
        whys = [[*RAYTOP, "--why", "--log", str(path), "--timeout", s] for path, s in runs]
        if b"CUDA out of memory" not in subprocess.check_output(whys[2], cwd=str(ROOT)):
            raise RuntimeError("the cause was not found in time")
        quarter, whole, hurried = median_costs(whys, 3)
    evidence = against(whole.wall_s, quarter.wall_s)
    yield at_most("only errors, 4 x the size", whole.wall_s / quarter.wall_s, 4.4, "x", evidence)
    yield at_most("only errors: peak memory", whole.peak_mib, 100, "MiB", "")
    yield at_most("only errors: time / --timeout", hurried.wall_s / TIMEOUT_S, 1.2, "x", "")
