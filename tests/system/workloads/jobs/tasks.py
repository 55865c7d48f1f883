"""Plain Ray tasks: `tasks.py MODE`. The driver stays RUNNING in each.

failing  GPU task `embed` always raises and is retried for ever; `parse` fails 3 times in 4.
healthy  GPU task `encode` succeeds, `fetch` succeeds when retried, and `speculate` is cancelled.
env      a GPU actor and a task whose runtime_env cannot be built (its working_dir is missing).
oom      `tokenize` fills the memory of the node `small`, and Ray kills it.
"""

import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path

import ray
from simgpu import show, use_memory


@ray.remote(num_gpus=1, max_retries=-1, retry_exceptions=True, max_calls=0)
def embed():
    show(70, 30000)
    time.sleep(4)
    show(0, 0)
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


@ray.remote(max_retries=1, retry_exceptions=True)
def parse(number):
    time.sleep(1)
    if number % 4:
        raise ConnectionError(f"s3://corpus/{number}: 503 Slow Down")


@ray.remote(num_gpus=1, max_calls=0)
def encode():
    show(85, 30000)
    time.sleep(4)
    show(0, 0)


@ray.remote(max_retries=2, retry_exceptions=True)
def fetch(tried):
    if not tried.exists():
        tried.touch()
        raise ConnectionError("s3://corpus: 503 Slow Down")


@ray.remote
def speculate():
    for _ in range(6000):
        time.sleep(0.1)


@ray.remote(num_gpus=1, num_cpus=1)
class Scorer:
    pass


@ray.remote(num_cpus=0, resources={"small": 1}, max_retries=0)
def tokenize():
    use_memory(0.98)
    time.sleep(600)


def failing():
    retried = embed.remote()  # noqa: F841
    for number in itertools.count():
        ray.wait([parse.remote(number)])
        print("parsed", number, flush=True)


def healthy():
    folder = Path(tempfile.mkdtemp(dir=Path.home()))
    for number in itertools.count():
        guess = speculate.remote()
        ray.get([encode.remote(), fetch.remote(folder / str(number))])
        ray.cancel(guess)
        ray.wait([guess])
        print("round", number, flush=True)


def env():
    broken = {"runtime_env": {"working_dir": "file:///shared/code-v2.zip"}}
    print("asked for", broken, flush=True)
    return [Scorer.options(**broken).remote(), parse.options(**broken).remote(0)]


def oom():
    with contextlib.suppress(ray.exceptions.OutOfMemoryError):
        ray.get(tokenize.remote())
    use_memory(0.1)
    print("tokenize gave no result", flush=True)


ray.init()
held = {"failing": failing, "healthy": healthy, "env": env, "oom": oom}[sys.argv[1]]()
time.sleep(1e6)
