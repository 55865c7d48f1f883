"""Ray Serve: `serve_apps.py APPLICATION...`, each of one GPU deployment. Stopping deletes them.

healthy     Embedder answers a request a second.
idle        Captioner gets no request.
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
warm = threading.Event()  # the callers have been at it for a while


class Model:
    def __init__(self, util=35, load_s=0, revision=0):
        time.sleep(load_s)
        show(util, 9000)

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


def deploy(name, application, wait=False):
    target = serve.RunTarget(application, name=name, route_prefix=f"/{name}")
    return serve.run_many(
        [target], wait_for_ingress_deployment_creation=wait, wait_for_applications_running=wait
    )[0]


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def call(handle, pause):
    for number in itertools.count():
        handle.remote("hello").result()
        if number == (1 if pause == 0 else 40):
            warm.set()
        time.sleep(pause)


def overloaded():
    handle = deploy("overloaded", Chat.bind(), wait=True)
    for _ in range(20):
        in_background(call, handle, 0)


def rolling():
    translator = model("Translator", num_replicas=2)
    in_background(call, deploy("rolling", translator.bind(), wait=True), 1)
    for revision in itertools.count(1):
        deploy("rolling", translator.bind(load_s=30, revision=revision), wait=True)


def shrinking():
    deploy("shrinking", model("Summarizer", num_replicas=2).bind(), wait=True)
    time.sleep(20)
    deploy("shrinking", model("Summarizer", num_replicas=1).bind())


APPLICATIONS = {
    "healthy": lambda: call(deploy("healthy", model("Embedder").bind(), wait=True), 1),
    "idle": lambda: deploy("idle", model("Captioner").bind(util=0)),
    "rolling": rolling,
    "shrinking": shrinking,
    "crashing": lambda: deploy("crashing", Reranker.bind()),
    "too_big": lambda: deploy(
        "too_big", model("Llama405B", ray_actor_options={"num_gpus": 16}).bind()
    ),
    "overloaded": overloaded,
}

ray.init()
serve.start(proxy_location="Disabled")
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    for name in sys.argv[1:]:
        in_background(APPLICATIONS[name])
    warm.wait()
    print("warmed up", flush=True)
    time.sleep(1e6)
finally:
    for name in sys.argv[1:]:
        serve.delete(name, _blocking=False)
