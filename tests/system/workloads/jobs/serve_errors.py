"""Ray Serve's requests, through Gateway, then Ranker, then Embedder: `serve_errors.py MODE`.

failing  Embedder raises on every request, and its callers pass the error on. All are HEALTHY.
flaky    Embedder raises on its first 10 requests, and then on one in 25.
"""

import contextlib
import itertools
import sys
import time

import ray
from ray import serve
from simgpu import show, tell_truth


@serve.deployment(ray_actor_options={"num_gpus": 1})
class Embedder:
    def __init__(self, mode):
        self.mode, self.requests = mode, itertools.count()
        show(35, 9000)
        tell_truth("embedder")

    def __call__(self, text):
        number = next(self.requests)
        if self.mode == "failing" or number < 10 or number % 25 == 0:
            raise ValueError("expected 768 features, got 1024")
        return text


@serve.deployment
class Caller:
    def __init__(self, callee):
        self.callee = callee

    async def __call__(self, text):
        return await self.callee.remote(text)


ray.init()
serve.shutdown()  # replicas belong to the job that started Serve, so this job starts its own
serve.start(proxy_location="Disabled")
ranker = Caller.options(name="Ranker").bind(Embedder.bind(sys.argv[1]))
handle = serve.run(Caller.options(name="Gateway").bind(ranker), name="search")
for sent in itertools.count(1):
    with contextlib.suppress(ValueError):
        handle.remote("hello").result()
    if sent % 10 == 0:
        print("sent", sent, "requests", flush=True)
    time.sleep(0.5)
