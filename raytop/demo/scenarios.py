"""Clusters with exactly one thing in them: a fault, or something healthy that looks like one.

Each starts from the same cluster: the job `main` works on every GPU of every node but the last,
which is free. So they have at least three nodes.
"""

from typing import Callable, Dict, NamedTuple, Optional

from raytop.demo import casting, showcase, training
from raytop.demo import world as ray
from raytop.demo.casting import seat_workers, seats
from raytop.demo.loads import Load, alternating, idle, leaking, spinning, steady, switching
from raytop.demo.training import NEVER, Training
from raytop.demo.world import Resources, World
from raytop.model import GIB

BUSY = steady(95, 61000)


class Scenario(NamedTuple):
    description: str
    build: Callable[[World, int], None]
    finding: Optional[str] = None  # the kind of the one warning that it deserves
    watch_s: float = 0.0  # how long it takes to play out
    metrics: bool = True


class Stage:
    def __init__(self, world: World, count: int, start: float) -> None:
        self.world = world
        *self.busy, self.free = casting.add_nodes(world, max(count, 3))
        self.job = world.add_job("main", "python main.py", start)
        self.workers = seat_workers(
            world, self.job, "PolicyWorker", seats(self.busy), BUSY, "step", "policy", "policy"
        )

    def load_all(self, load: Load) -> None:
        for worker in self.workers:
            worker.load = load

    def train(self, slows: float = NEVER, diverges: float = NEVER) -> None:
        self.job.speaker = self.workers[0]
        self.job.training = Training(training.verl, -7100, 12, 2000, NEVER, slows, diverges)

    def engines(self, load: Load) -> None:
        seat_workers(self.world, self.job, "RolloutEngine", seats([self.free]), load, "generate")

    def fail_requests(self, one_in: int) -> None:
        casting.serve_job(self.world, seats([self.free])[:2])
        for replica in self.world.deployments[0].replicas:
            replica.request_error = "RuntimeError: CUDA error: device-side assert triggered"
            replica.fails_one_in = one_in

    def hoard(self, most_gib: float) -> None:
        self.busy[0].mem_share, self.busy[0].hoarders = 0.62, [self.workers[2]]
        self.workers[2].hoard = lambda t: min(t, most_gib) * GIB

    def wait_briefly(self, wants: Resources) -> None:
        """Fills the free node, and has one more actor wait for a place in it for 40 s."""
        other = self.world.add_job("other", "python other.py", -3000)
        holders = seat_workers(self.world, other, "Evaluator", seats([self.free]), BUSY)
        holders[0].end(40, ray.KILLED)
        waiter = seat_workers(self.world, self.job, "Critic", [(self.free, 0)], BUSY)[0]
        waiter.wants, waiter.asked, waiter.born = wants, 0, 40


SCENARIOS: Dict[str, Scenario] = {
    "default": Scenario("a busy RL cluster with a little of everything wrong", showcase.build)
}
Setup = Callable[[Stage], None]


def _scenario(
    description: str, finding: Optional[str] = None, watch_s: float = 0, start: float = -7200
) -> Callable[[Setup], Setup]:
    def register(setup: Setup) -> Setup:
        def build(world: World, count: int) -> None:
            setup(Stage(world, count, start))

        SCENARIOS[setup.__name__] = Scenario(description, build, finding, watch_s)
        return setup

    return register


@_scenario("a node missed its heartbeats two minutes ago, and took 8 actors along", "node_dead")
def node_dead(stage: Stage) -> None:
    stage.engines(BUSY)
    stage.world.kill(stage.free, -120)


@_scenario("the job dpo ran out of CUDA memory 14 minutes ago", "job_failed")
def job_failed(stage: Stage) -> None:
    casting.failed_job(stage.world)


@_scenario("a ShardLoader died of FileNotFoundError", "actor_died")
def actor_died(stage: Stage) -> None:
    casting.broken_loader(stage.world, stage.job, stage.free)


@_scenario("Ray killed a ReplayBuffer because its node ran low on memory", "actor_died")
def actor_oom(stage: Stage) -> None:
    casting.dead_actor(stage.world, stage.job, stage.free, "ReplayBuffer", ray.OUT_OF_MEMORY)


@_scenario("the actor sandbox restarted twice, last 3 minutes ago", "actor_restarted")
def actor_restarted(stage: Stage) -> None:
    casting.flaky_actor(stage.world, stage.job, stage.free)


@_scenario("120 actors want 16 GPUs each", "cannot_fit")
def cannot_fit(stage: Stage) -> None:
    for _ in range(120):
        casting.pending_actor(stage.world, stage.job, "TooBig", {"CPU": 1.0, "GPU": 16.0}, -300)


@_scenario("the job pretrain wants 32 GPUs on one node; Ray fails it at 780 s", "cannot_fit")
def cannot_fit_job(stage: Stage) -> None:
    stage.world.queue_job("pretrain", "python pretrain.py", -120, {"GPU": 32.0})


@_scenario("the placement group eval has a bundle of 16 GPUs", "cannot_fit")
def cannot_fit_group(stage: Stage) -> None:
    casting.pending_group(stage.world, stage.job, 16.0, 1, -300)


@_scenario("the job eval has waited 5 minutes for two nodes; main holds one", "waiting", 90)
def waiting(stage: Stage) -> None:
    job = stage.world.add_job("eval", "python eval.py", -310)
    casting.pending_group(stage.world, job, 8.0, 2, -300)


@_scenario("a process outside Ray holds 51 GiB on the last node's GPU 6", "gpu_unaccounted", 60)
def gpu_unaccounted(stage: Stage) -> None:
    stage.free.strays[6] = (4000001, 52000)


@_scenario("all of main's GPUs go idle at 60 s", "gpu_idle", 720)
def gpu_idle(stage: Stage) -> None:
    stage.load_all(switching(BUSY, 60, idle(61000)))


@_scenario("policy-3 runs at 31 % while its peers run at 95 %", "gpu_outlier", 120)
def gpu_outlier(stage: Stage) -> None:
    stage.workers[3].load = steady(31, 61000)


@_scenario("three ranks of the run sft wait for rank 1", "slow_rank", 120)
def slow_rank(stage: Stage) -> None:
    casting.train_run(stage.world, seats([stage.free])[:4], slow_rank=1)


@_scenario("at 300 s main's GPUs stick at 100 % and a flat 128 W", "hang_suspected", 720)
def hang_suspected(stage: Stage) -> None:
    stage.load_all(switching(BUSY, 300, spinning(61000)))


@_scenario("rank 2 of the job distill has waited 14 minutes for a batch", "job_stalled")
def job_stalled(stage: Stage) -> None:
    casting.stalled_job(stage.world, seats([stage.free])[:4], since=-840)


@_scenario("main dies after step 80 of each attempt, and is restarted", "job_restarting")
def job_restarting(stage: Stage) -> None:
    job = stage.job
    job.speaker, job.retries, job.error = stage.workers[0], 3, "OSError: image file is truncated"
    job.training = Training(training.verl, -970, 12, 2000, stalls=-5)


@_scenario("for 5 minutes main has taken four times as long over a step", "job_slowed")
def job_slowed(stage: Stage) -> None:
    stage.train(slows=-300)


@_scenario("main's loss has been NaN for 2 minutes", "job_diverged")
def job_diverged(stage: Stage) -> None:
    stage.train(diverges=-120)


@_scenario("the GPU task embed_shard fails each time that it is retried", "task_failing")
def task_failing(stage: Stage) -> None:
    error = "RuntimeError: CUDA error: an illegal memory access was encountered"
    casting.task_job(stage.world, (stage.free, 0), 1, error)


@_scenario("a slow decode stage starves the GPUs of the job caption", "input_starved", 90)
def input_starved(stage: Stage) -> None:
    casting.data_job(stage.world, seats([stage.free])[:2], starved=True)


@_scenario("the replicas of chat/Qwen cannot find their model", "serve_unhealthy")
def serve_unhealthy(stage: Stage) -> None:
    error = "FileNotFoundError: /models/qwen/model.safetensors"
    casting.serve_job(stage.world, seats([stage.free])[:2], error=error)


@_scenario("every request to chat/Qwen raises, and Serve calls it healthy", "serve_failing")
def serve_failing(stage: Stage) -> None:
    stage.fail_requests(1)


@_scenario("one request in 25 to chat/Qwen raises", watch_s=60)
def healthy_serve_errors(stage: Stage) -> None:
    stage.fail_requests(25)


@_scenario("policy-2 leaks 1 GiB of its node's memory a second", "memory_rising", 200)
def memory_rising(stage: Stage) -> None:
    stage.hoard(335)


@_scenario("policy-2 fills a cache, which levels off with its node 74 % full", watch_s=360)
def healthy_cache(stage: Stage) -> None:
    stage.hoard(125)


@_scenario("requests wait half a minute for chat/Qwen", "serve_overloaded", 90)
def serve_overloaded(stage: Stage) -> None:
    casting.serve_job(stage.world, seats([stage.free])[:2], queued_s=31)


@_scenario("main's GPUs are 97 % full, and rise for 15 minutes", "gpu_memory_high", 360)
def gpu_memory_high(stage: Stage) -> None:
    stage.load_all(leaking(79200, 2))


@_scenario("policy-0's GPU is 98 % full, and its peers' 49 %", "gpu_memory_high", 120)
def gpu_memory_above_peers(stage: Stage) -> None:
    stage.load_all(steady(95, 40000))
    stage.workers[0].load = steady(95, 79900)


@_scenario("the first GPU node's memory is 94 % used", "memory_high")
def memory_high(stage: Stage) -> None:
    stage.busy[0].mem_share = 0.94


@_scenario("the first GPU node's disk is 97 % full", "disk_full")
def disk_full(stage: Stage) -> None:
    stage.busy[0].disk_share = 0.97


@_scenario("the first GPU node's object store is 96 % full", "object_store_full")
def object_store_full(stage: Stage) -> None:
    stage.busy[0].store_share = 0.96


@_scenario("from 30 s on, the list of jobs answers 500", "source_stale", 180)
def source_stale(stage: Stage) -> None:
    stage.world.broken["/api/jobs/"] = 30


@_scenario("another Ray on the head's machine holds its agent's port", "agent_port_taken")
def agent_port_taken(stage: Stage) -> None:
    stage.world.nodes[0].agent_unbound = True


@_scenario("at 30 s the first GPU node's agent stops; Ray calls it alive", "source_stale", 180)
def source_stale_node(stage: Stage) -> None:
    stage.busy[0].frozen = 30


@_scenario("one job at work, and one free node", watch_s=900)
def healthy(stage: Stage) -> None:
    pass


@_scenario("main steps, and tasks, Ray Data and Serve share the last node", watch_s=120)
def healthy_libraries(stage: Stage) -> None:
    stage.train()
    places = seats([stage.free])
    casting.task_job(stage.world, places[0], 25, "ConnectionError: s3://corpus: 503 Slow Down")
    casting.data_job(stage.world, places[1:3], starved=False)
    casting.serve_job(stage.world, places[3:5])


@_scenario("the autoscaler removed an idle node two minutes ago")
def healthy_scale_down(stage: Stage) -> None:
    stage.world.kill(stage.free, -120, ray.SCALED_DOWN)


@_scenario("a node died two and a half hours ago")
def healthy_old_death(stage: Stage) -> None:
    stage.world.kill(stage.free, -9000)


@_scenario("actors ended by ray.kill, by exit_actor, by scope, and with a job that succeeded")
def healthy_ended_actors(stage: Stage) -> None:
    for death in (ray.KILLED, ray.EXITED, ray.OUT_OF_SCOPE):
        casting.dead_actor(stage.world, stage.job, stage.free, "Evaluator", death)
    job = stage.world.add_job("prepare", "python prepare.py", -900)
    seat_workers(stage.world, job, "Tokenizer", seats([stage.free]), BUSY)
    stage.world.end_job(job, -200, "SUCCEEDED")


@_scenario("its user stopped a job, whose actors died with their owner")
def healthy_stopped_job(stage: Stage) -> None:
    job = stage.world.add_job("sweep", "python sweep.py", -900)
    seat_workers(stage.world, job, "Trial", seats([stage.free]), BUSY, group_name="trials")
    stage.world.end_job(job, -200, "STOPPED")


@_scenario("an actor waits 40 s for a GPU, and gets it", watch_s=120)
def healthy_short_wait(stage: Stage) -> None:
    stage.wait_briefly({"GPU": 1.0})


@_scenario("an actor waits 40 s for resources whose names /nodes mangles", watch_s=120)
def healthy_mangled_names(stage: Stage) -> None:
    stage.free.custom["fast_disk"] = 2.0
    stage.wait_briefly({"GPU": 1.0, "accelerator_type:H100": 0.001, "fast_disk": 1.0})


@_scenario("each owned GPU shows the pid of its actor's child", watch_s=60)
def healthy_child_pid(stage: Stage) -> None:
    for worker in stage.workers:
        worker.gpu_pid += 500000


@_scenario("each owned GPU shows a pid from outside the container", watch_s=60)
def healthy_container_pid(stage: Stage) -> None:
    for worker in stage.workers:
        worker.gpu_pid += 3000000


@_scenario("main has just started, and loads for 8 minutes on idle GPUs", watch_s=900, start=-10)
def healthy_startup(stage: Stage) -> None:
    stage.load_all(switching(idle(600), 480, BUSY))


@_scenario("learners and engines take turns, each idle for 12 minutes", watch_s=1500)
def healthy_rl_phases(stage: Stage) -> None:
    stage.load_all(alternating(BUSY, 720, idle(61000), 720))
    stage.engines(alternating(idle(73400), 720, steady(88, 73400), 720))


@_scenario("main's rollout engines sleep while its learners work", watch_s=900)
def healthy_sleeping_engines(stage: Stage) -> None:
    stage.engines(idle(2400))


@_scenario("policy-3 dips to 20 % for one sample, at 0 s and every 2 minutes", watch_s=300)
def healthy_one_sample(stage: Stage) -> None:
    stage.workers[3].load = alternating(steady(20, 61000), 5, BUSY, 115)


@_scenario("the ranks of the run sft all wait equally little", watch_s=120)
def healthy_even_ranks(stage: Stage) -> None:
    casting.train_run(stage.world, seats([stage.free])[:4], slow_rank=None)


@_scenario("at 300 s main's GPUs stay at 100 %, on cards that give no power", watch_s=900)
def healthy_no_power(stage: Stage) -> None:
    hang_suspected(stage)
    for node in stage.world.nodes:
        node.reads_power = False


@_scenario("rollout engines hold a steady 90 % of their GPUs' memory", watch_s=300)
def healthy_vllm_memory(stage: Stage) -> None:
    stage.engines(steady(80, 73400, 10))


SCENARIOS["healthy_closed_metrics"] = SCENARIOS["healthy"]._replace(
    description="the nodes' metrics ports are closed", watch_s=180, metrics=False
)


@_scenario("three more nodes, with TPUs, NPUs and MIG slices")
def accelerators(stage: Stage) -> None:
    for kind, devices, mib in (("TPU", 4, 24000), ("NPU", 8, 48000), ("MIG", 6, 15000)):
        node = stage.world.add_node(f"{kind.lower()}-01")
        node.kind, node.devices = kind, devices
        places, name = seats([node])[:-1], f"{kind.title()}Worker"
        seat_workers(stage.world, stage.job, name, places, steady(78, mib, 9), "step", kind.lower())


@_scenario("Ray on Windows, where actors have no process statistics")
def windows(stage: Stage) -> None:
    stage.world.windows = True
    stage.workers[0].restarts = (-7000,)
