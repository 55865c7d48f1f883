"""What torchrun does, with Ray actors: one rank a GPU, numbered node by node."""

import os

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote(num_cpus=1, num_gpus=1)
class MegatronRank:
    def whereabouts(self):
        return ray.util.get_node_ip_address(), os.environ["CUDA_VISIBLE_DEVICES"]

    def join(self, environment, backend):
        os.environ.update(environment)  # before CUDA starts, which reads it once
        import torch
        import torch.distributed

        if backend == "nccl":
            torch.cuda.set_device(int(environment["LOCAL_RANK"]))
        torch.distributed.init_process_group(backend)

    def train(self, work):
        import torch.distributed

        result = work()
        torch.distributed.destroy_process_group()
        return result


def check_size(count, gpus_per_node):
    """Ray would wait for ever for a group that fits nowhere, so look first."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    if not nodes:
        raise SystemExit("this cluster has no GPUs")
    gpus = gpus_per_node or int(min(node["Resources"]["GPU"] for node in nodes))
    fitting = [
        node
        for node in nodes
        if min(node["Resources"]["GPU"], node["Resources"].get("CPU", 0)) >= gpus
    ]
    if len(fitting) < (count or 1):
        raise SystemExit(
            f"{count or 1} nodes with {gpus} GPUs and as many CPUs are needed, "
            f"and this cluster has {len(fitting)}"
        )
    return count or len(fitting), gpus


def reserve(count, gpus, groups):
    """One at a time: left to itself, Ray may pack two groups onto a node with room for both."""
    taken = []
    for _ in range(count):
        elsewhere = [{"ray.io/node-id": f"!in({','.join(taken)})"}] * gpus if taken else None
        bundles = [{"CPU": 1, "GPU": 1}] * gpus
        groups.append(placement_group(bundles, "STRICT_PACK", bundle_label_selector=elsewhere))
        ray.get(groups[-1].ready())
        taken.append(placement_group_table(groups[-1])["bundles_to_node_id"][0])


def start_actors(group, first_rank):
    return [
        MegatronRank.options(
            name=f"rank-{first_rank + bundle}",
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
        ).remote()
        for bundle in range(group.bundle_count)
    ]


def run(work, nodes, gpus_per_node, master_port, backend):
    """Calls `work()` in every rank, and returns the results in the ranks' order."""
    ray.init(address="auto")
    nodes, gpus = check_size(nodes, gpus_per_node)
    groups = []
    try:
        print(f"waiting for {nodes} nodes with {gpus} GPUs each", flush=True)
        reserve(nodes, gpus, groups)
        actors = [each for n, group in enumerate(groups) for each in start_actors(group, n * gpus)]
        addresses, devices = zip(*ray.get([actor.whereabouts.remote() for actor in actors]))
        joining = []
        for rank, actor in enumerate(actors):
            node, local_rank = divmod(rank, gpus)
            environment = {
                "MASTER_ADDR": addresses[0],
                "MASTER_PORT": str(master_port),
                "WORLD_SIZE": str(len(actors)),
                "RANK": str(rank),
                "GROUP_RANK": str(node),
                "LOCAL_WORLD_SIZE": str(gpus),
                "LOCAL_RANK": str(local_rank),
                # Ray shows an actor its own GPU alone; Megatron indexes the node's by LOCAL_RANK.
                "CUDA_VISIBLE_DEVICES": ",".join(devices[node * gpus : (node + 1) * gpus]),
            }
            joining.append(actor.join.remote(environment, backend))
        await_all(joining)
        return await_all([actor.train.remote(work) for actor in actors])
    finally:
        for group in groups:
            remove_placement_group(group)


def await_all(calls):
    """Raises at the first failure, while the other ranks still hang in a collective."""
    waiting = calls
    while waiting:
        done, waiting = ray.wait(waiting)
        ray.get(done)
    return ray.get(calls)
