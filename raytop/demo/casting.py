"""The pieces that scenarios are made of."""

from typing import Iterable, List, Optional, Sequence, Tuple

from raytop.demo.loads import Load, steady
from raytop.demo.world import Death, Job, Node, Resources, Run, Worker, World, traceback

Seat = Tuple[Node, int]  # a device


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
