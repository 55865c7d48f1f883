"""Ray Serve: `serve_apps.py APPLICATION...`, each of one GPU deployment. Stopping deletes them.

healthy     Embedder answers a request a second.
idle        Captioner gets no request.
decoding    Decoder, of the same class as Captioner, answers at 100 % and a low power, as LLMs do.
rolling     Translator's two replicas are replaced again and again, and it answers throughout.
shrinking   Summarizer goes from two replicas to one after 20 s.
crashing    Reranker raises in __init__; after Serve's retries the application is DEPLOY_FAILED.
too_big     Llama405B wants 16 GPUs on nodes of 8: DEPLOYING for ever.
overloaded  Chat takes 2 s a request, 2 at a time, and has 20 callers: 20 s of latency.
"""

import asyncio
import itertools
import signal
import sys
import threading
import time

import ray
from ray import serve
from simgpu import show

GPU = {"num_gpus": 1, "num_cpus": 1}


class Model:
    def __init__(self, util=35, load_s=0, revision=0, watts=None):
        time.sleep(load_s)
        show(util, 9000, watts)

    def __call__(self, request):
        return "ok"


@serve.deployment(ray_actor_options=GPU)
class Reranker:
    def __init__(self):
        raise FileNotFoundError("/models/reranker/model.safetensors")


@serve.deployment(ray_actor_options=GPU, max_ongoing_requests=2)
class Chat:
    def __init__(self):
        show(99, 73000)

    async def __call__(self, request):
        await asyncio.sleep(2)
        return "ok"


def model(name, **options):
    return serve.deployment(Model).options(name=name, **{"ray_actor_options": GPU, **options})


APPLICATIONS = {
    "healthy": model("Embedder").bind(),
    "idle": model("Captioner").bind(util=0),
    "decoding": model("Decoder", num_replicas=2).bind(util=100, watts=180),
    "rolling": model("Translator", num_replicas=2).bind(),
    "shrinking": model("Summarizer", num_replicas=2).bind(),
    "crashing": Reranker.bind(),
    "too_big": model("Llama405B", ray_actor_options={"num_gpus": 16}).bind(),
    "overloaded": Chat.bind(),
}
# Of each caller.
PAUSES = {"healthy": [1], "decoding": [1], "rolling": [1], "overloaded": [0] * 20}
SETTLED = {"crashing": "DEPLOY_FAILED", "too_big": "DEPLOYING"}


def deploy(name, application):
    """Serve is not safe to call from two threads, but a handle is."""
    target = serve.RunTarget(application, name=name, route_prefix=f"/{name}")
    return serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )[0]


def settle(name):
    while serve.status().applications[name].status != SETTLED.get(name, "RUNNING"):
        time.sleep(1)


def call(handle, pause):
    while True:
        handle.remote("hello").result()
        time.sleep(pause)


def main(names):
    handles = {name: deploy(name, APPLICATIONS[name]) for name in names}
    for name, handle in handles.items():
        settle(name)
        for pause in PAUSES.get(name, ()):
            threading.Thread(target=call, args=(handle, pause), daemon=True).start()
    time.sleep(20)
    print("warmed up", flush=True)
    if "shrinking" in names:
        deploy("shrinking", model("Summarizer", num_replicas=1).bind())
    for revision in itertools.count(1):
        if "rolling" in names:
            deploy("rolling", model("Translator", num_replicas=2).bind(35, 30, revision))
            settle("rolling")
        time.sleep(5)


ray.init()
serve.start(proxy_location="Disabled")
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    main(sys.argv[1:])
finally:
    for name in sys.argv[1:]:
        serve.delete(name, _blocking=False)
