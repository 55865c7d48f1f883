"""An actor whose memory grows, on the node `small`, cut down to 1 GiB: `memory.py MODE`.

leak   It gains 0.2% of the node each second, from 45%, so Ray kills it after 250 s.
cache  It loads a model, to 76% in 30 s, then fills a cache ever more slowly, to 82%.
"""

import math
import sys
import time
from pathlib import Path

import ray
from simgpu import tell_truth, use_memory

TOTAL, FIRST = 1 << 30, 0.45
SHARES = {
    "leak": lambda s: FIRST + 0.002 * s,
    "cache": lambda s: FIRST + 0.31 * min(s / 30, 1) + 0.06 * (1 - math.exp(-s / 60)),
}


@ray.remote(num_cpus=0, resources={"small": 1})
class ReplayBuffer:
    def fill(self, mode):
        tell_truth("buffer")
        use_memory(0.01)
        (Path.home() / "cgroup" / "memory.max").write_text(f"{TOTAL}\n")
        kept, began = [], time.monotonic()
        print("filling", flush=True)
        while True:
            share = SHARES[mode](time.monotonic() - began)
            kept.append(b"x" * int((share - FIRST) * TOTAL - sum(map(len, kept))))
            use_memory(share)
            time.sleep(1)


ray.init()
buffer = ReplayBuffer.remote()
ray.get(buffer.fill.remote(sys.argv[1]))
