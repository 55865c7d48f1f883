"""The nodes, jobs and workers that scenarios are built from."""

from typing import Iterable, List, Optional, Sequence, Tuple

from raytop.demo import training
from raytop.demo import world as ray
from raytop.demo.loads import Load, idle, spinning, steady, switching
from raytop.demo.training import Training
from raytop.demo.world import Death, Job, Node, Resources, Run, Worker, World, traceback

Seat = Tuple[Node, int]  # a device
_IN_DATASET = (
    "Shards.__getitem__ (shards.py:35)",
    "_MapDatasetFetcher.fetch (torch/utils/data/_utils/fetch.py:54)",
    "_SingleProcessDataLoaderIter._next_data (torch/utils/data/dataloader.py:785)",
    "_BaseDataLoaderIter.__next__ (torch/utils/data/dataloader.py:725)",
)
_IN_BACKWARD = (
    "_engine_run_backward (torch/autograd/graph.py:979)",
    "backward (torch/autograd/__init__.py:395)",
    "Tensor.backward (torch/_tensor.py:623)",
)


def add_nodes(world: World, count: int) -> List[Node]:
    """Returns those with GPUs. The head has none, unless it is alone."""
    head = world.add_node("head")
    if count == 1:
        return [head]
    head.devices, head.cpus, head.mem_bytes = 0, 32, head.mem_bytes // 4
    head.store_bytes //= 4
    digits = max(2, len(str(count - 1)))
    return [world.add_node(f"gpu-{number:0{digits}}") for number in range(1, count)]


def seats(nodes: Iterable[Node]) -> List[Seat]:
    return [(node, device) for node in nodes for device in range(node.devices)]


def seat_workers(
    world: World,
    job: Job,
    class_name: str,
    places: Sequence[Seat],
    load: Load,
    method: str = "",
    prefix: str = "",
    group_name: Optional[str] = None,
) -> List[Worker]:
    """A worker on each device, named PREFIX-0 and so on, in a placement group if it has a name."""
    group = None if group_name is None else world.add_group(job, group_name, job.start + 2)
    workers = []
    for rank, (node, device) in enumerate(places):
        worker = world.add_worker(job, class_name, node, f"{prefix}-{rank}" if prefix else "")
        worker.wants = {"CPU": 4.0, node.resource: 1.0}
        worker.device, worker.load, worker.method = device, load, method
        if group:
            worker.bundle = (group, rank)
            group.bundles.append((worker.wants, node))
        workers.append(worker)
    return workers


def train_run(world: World, places: Sequence[Seat], slow_rank: Optional[int]) -> None:
    job = world.add_job("sft", "python sft.py --model qwen3-8b --epochs 3", -2460)
    controller = world.add_worker(job, "TrainController", world.nodes[0])
    controller.method = "run"
    world.add_worker(job, "SynchronizationActor", world.nodes[0])
    workers = seat_workers(world, job, "RayTrainWorker", places, steady(86, 43800, 7), "", "", "")
    others = 0.03 if slow_rank is None else 0.58
    ranks = [
        (worker, 0.02 if rank == slow_rank else others + rank % 3 * 0.004)
        for rank, worker in enumerate(workers)
    ]
    world.runs.append(Run("sft", controller, ranks))
    job.speaker, job.training = workers[0], Training(training.transformers, -2400, 4.2, 3000)


def stalled_job(world: World, places: Sequence[Seat], since: float) -> None:
    """Rank 2 waits for a batch, and the others wait for it in the all-reduce."""
    job = world.add_job("distill", "python distill.py --teacher qwen3-32b", since - 1040)
    workers = seat_workers(world, job, "Trainer", places, idle(0), "fit")
    for rank, worker in enumerate(workers):
        worker.name = f"Trainer_0:{rank}"
        waits = idle(61000) if rank == 2 else spinning(61000)
        worker.load = switching(steady(95, 61000), since, waits)
        worker.frames = _IN_DATASET if rank == 2 else _IN_BACKWARD
    job.speaker = workers[0]
    job.training = Training(training.tqdm, since - 975, 1.2, 9000, stalls=since)


def task_job(world: World, place: Seat, fails_every: int, error: str) -> None:
    job = world.add_job(None, "python embed_corpus.py", -1500)
    (worker,) = seat_workers(world, job, "", [place], steady(63, 21500, 22), "embed_shard")
    world.task_streams.append(ray.TaskStream(worker, 19, fails_every, error))


def data_job(world: World, places: Sequence[Seat], starved: bool) -> None:
    job = world.add_job("caption", "python caption.py --images s3://crawl/2026", -1900)
    stats = world.add_worker(job, "_StatsActor", world.nodes[0], "datasets_stats_actor")
    load = steady(14, 18000, 12) if starved else steady(91, 18000)
    pool = seat_workers(world, job, "MapWorker(MapBatches(Captioner))", places, load)
    decode_s, predict_s = (20.0, 0.7) if starved else (4.0, 2.5)
    world.pipelines.append(ray.Pipeline(stats, pool, decode_s, predict_s * len(pool) / 2))


def serve_job(world: World, places: Sequence[Seat], queued_s: float = 0, error: str = "") -> None:
    job = world.add_job("chat", "python serve_chat.py", -8200)
    world.add_worker(job, "ServeController", world.nodes[0], "SERVE_CONTROLLER_ACTOR")
    load = steady(97 if queued_s else 58, 66000, 14)
    replicas = seat_workers(world, job, "ServeReplica:chat:Qwen", places, load)
    for replica in replicas:
        replica.name = f"SERVE_REPLICA::chat#Qwen#{replica.id[:8]}"
        if error:
            replica.end(replica.born + 20, ray.KILLED)
    deployment = ray.Deployment(job, "chat", "Qwen", replicas, error=error)
    if not error:
        rate = (10.0 if queued_s else 3.5) * len(replicas)
        deployment = deployment._replace(
            requests_per_s=rate, latency_s=1.6, queued_s=queued_s or deployment.queued_s
        )
    world.deployments.append(deployment)


def failed_job(world: World) -> None:
    job = world.add_job("dpo", "python dpo.py --batch-size 256", -1130)
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    world.end_job(job, -840, "FAILED", error)


def dead_actor(world: World, job: Job, node: Node, class_name: str, death: Death) -> None:
    worker = world.add_worker(job, class_name, node)
    worker.asked = worker.born = -420
    worker.end(-400, death)


def broken_loader(world: World, job: Job, node: Node) -> None:
    text = traceback("__init__", "FileNotFoundError: shard-0042.parquet is missing")
    dead_actor(world, job, node, "ShardLoader", Death("CREATION", text))


def flaky_actor(world: World, job: Job, node: Node) -> None:
    world.add_worker(job, "ToolSandbox", node, "sandbox").restarts = (-900, -180)


def pending_actor(world: World, job: Job, name: str, wants: Resources, asked: float) -> Worker:
    worker = world.add_worker(job, name, None)
    worker.wants, worker.asked = wants, asked
    return worker


def pending_group(world: World, job: Job, gpus: float, bundles: int, asked: float) -> None:
    group = world.add_group(job, "eval", asked)
    group.bundles = [({"GPU": gpus}, None)] * bundles
    group.obstacle = "NO_RESOURCES" if gpus <= 8 else "INFEASIBLE"
