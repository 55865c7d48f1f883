"""Pretrains DeepSeek-V2-Lite on mock data with Megatron Bridge, one Ray actor a GPU."""

import argparse
import functools
import math
import os

import ranks


def train(model_path, iterations):
    # Here, because only a rank has a GPU and its torch.distributed environment.
    import torch.distributed
    from megatron.bridge import AutoBridge
    from megatron.bridge.recipes.common import _pretrain_common
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain

    world_size = torch.distributed.get_world_size()
    # The model's own recipe always asks the Hugging Face hub, so start from what recipes share.
    config = _pretrain_common()
    bridge = AutoBridge.from_hf_pretrained(model_path)
    config.model = bridge.to_megatron_provider(load_weights=False)
    config.model.expert_model_parallel_size = math.gcd(world_size, config.model.num_moe_experts)
    config.model.seq_length = config.dataset.seq_length
    config.model.rotary_base = float(config.model.rotary_base)
    config.model.recompute_granularity = "full"
    config.model.recompute_method = "uniform"
    config.model.recompute_num_layers = 1
    config.tokenizer.tokenizer_type = "NullTokenizer"
    config.tokenizer.vocab_size = config.model.vocab_size
    config.ddp.data_parallel_sharding_strategy = "no_shard"
    config.train.train_iters = iterations
    config.train.micro_batch_size = 1
    config.train.global_batch_size = 4 * world_size
    config.scheduler.lr_warmup_iters = iterations // 10
    config.validation.eval_iters = 0
    config.logger.log_interval = 1
    config.logger.tensorboard_dir = None
    config.checkpoint.save = None
    config.checkpoint.load = None
    pretrain(config=config, forward_step_func=forward_step)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--model-path",
        default="deepseek-ai/DeepSeek-V2-Lite",
        help="a hub name, or a folder with config.json on every node (default: %(default)s)",
    )
    add("--nodes", type=positive, help="default: every node that has enough GPUs")
    add("--gpus-per-node", type=positive, help="default: the fewest that a GPU node has")
    add("--master-port", type=positive, default=29500, help="default: %(default)s")
    add("--iterations", type=positive, default=100, help="default: %(default)s")
    options = parser.parse_args()
    if options.master_port > 65535:
        parser.error(f"--master-port {options.master_port} is not a port")
    if options.model_path.startswith(("/", ".", "~")) and not os.path.isdir(options.model_path):
        parser.error(f"--model-path {options.model_path}: no such folder on this node")
    return options


def main(work=train, backend="nccl"):
    options = parse_options()
    task = functools.partial(work, options.model_path, options.iterations)
    return ranks.run(task, options.nodes, options.gpus_per_node, options.master_port, backend)


if __name__ == "__main__":
    main()
