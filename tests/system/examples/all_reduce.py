"""examples/megatron/pretrain.py with a CPU all-reduce in place of the training call."""

import json
import os
import socket

import pretrain


def all_reduce(model_path, iterations):
    import ray
    import torch

    rank = torch.distributed.get_rank()
    if model_path == f"fail-in-rank-{rank}":
        raise RuntimeError("this rank has failed")
    total = torch.tensor([10.0**rank])
    torch.distributed.all_reduce(total)
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return {
        "rank": rank,
        "total": total.item(),
        "host": socket.gethostname(),
        "device": visible[int(os.environ["LOCAL_RANK"])],
        "rays_device": str(ray.get_gpu_ids()[0]),
        "port": os.environ["MASTER_PORT"],
    }


print("RESULT", json.dumps(pretrain.main(all_reduce, "gloo")))
