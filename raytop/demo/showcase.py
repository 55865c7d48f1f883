"""The default scenario: a busy RL cluster with a little of everything wrong."""

from raytop.demo import casting, training
from raytop.demo.casting import seat_workers, seats
from raytop.demo.loads import alternating, steady
from raytop.demo.training import Training
from raytop.demo.world import KILLED, World

LEARN_S, ROLLOUT_S = 30, 25
ACTORS_PER_NODE = 10
# Smaller clusters have no node to spare. Larger ones are what the benchmarks measure.
WITH_EVERY_KIND_OF_JOB = range(6, 16)


def build(world: World, count: int) -> None:
    nodes = casting.add_nodes(world, count)
    lost = nodes.pop(len(nodes) * 2 // 3) if count >= 6 else None
    mixed = nodes.pop()
    del nodes[len(nodes) - len(nodes) // 20 :]  # these stay free
    others = [nodes.pop()] if count in WITH_EVERY_KIND_OF_JOB else []
    tuning = len(nodes) // 7
    rl_seats, sft_seats = seats(nodes[tuning:]), seats(nodes[:tuning]) + seats([mixed])[:4]
    if not rl_seats:
        rl_seats, sft_seats = sft_seats[:2], sft_seats[2:]
    half = len(rl_seats) // 2 if len(rl_seats) <= 16 else len(rl_seats) // 16 * 8

    rl = world.add_job("grpo", "python train_grpo.py --model qwen3-32b --rollouts 16", -9840)
    learn = alternating(steady(96, 71200), LEARN_S, steady(7, 58400, 5), ROLLOUT_S)
    policy = seat_workers(
        world, rl, "PolicyWorker", rl_seats[:half], learn, "update_policy", "policy", "policy"
    )
    rl.speaker, rl.training = policy[0], Training(training.verl, -9790, LEARN_S + ROLLOUT_S, 500)
    if len(policy) > 3:
        policy[3].load = alternating(steady(31, 71200), LEARN_S, steady(7, 58400, 5), ROLLOUT_S)
    generate = alternating(steady(52, 73400, 14), LEARN_S, steady(88, 73400, 8), ROLLOUT_S)
    spare = rl_seats[half:]
    engines = spare[:-1] or spare
    seat_workers(world, rl, "RolloutEngine", engines, generate, "generate", "rollout", "rollout")
    if len(spare) > 1:
        score = steady(24, 14100, 16)
        for scorer in seat_workers(world, rl, "RewardModel", spare[-1:] * 2, score, "score"):
            scorer.wants = {"CPU": 2.0, "GPU": 0.5}
    casting.flaky_actor(world, rl, mixed)
    casting.broken_loader(world, rl, mixed)
    casting.dead_actor(world, rl, mixed, "Evaluator", KILLED)
    casting.pending_group(world, rl, 8.0, len(nodes + others) // 2 + 1, -310)

    casting.train_run(world, sft_seats, slow_rank=1)
    casting.task_job(world, (mixed, 4), 25, "ConnectionError: s3://corpus: 503 Slow Down")
    mixed.strays[6] = (4000001, 52000)
    mixed.blind.add(7)
    casting.failed_job(world)
    world.queue_job("pretrain", "python pretrain.py --gpus 32", -95, {"GPU": 32.0})
    if others:
        casting.stalled_job(world, seats(others)[:4], since=-840)
        casting.data_job(world, seats(others)[4:6], starved=True)
        casting.serve_job(world, seats(others)[6:])

    if lost:
        seat_workers(world, rl, "RolloutEngine", seats([lost]), generate, "generate")
        world.kill(lost, -480)
    alive = sum(actor.state(0) == "ALIVE" for actor in world.actors(0))
    hosts = nodes + others + [mixed]
    for number in range(max(ACTORS_PER_NODE * count - alive, 2)):
        runner = world.add_worker(rl, "EnvRunner", hosts[number % len(hosts)])
        runner.wants, runner.method = {"CPU": 4.0}, "sample" if number % 3 else ""
