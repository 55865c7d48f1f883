"""What raytop knows at one moment.

Field names are the JSON field names, so they never change. None is unknown. Times are Unix
seconds on this machine's clock. Every string has been through `text.clean`.
"""

from typing import Callable, Dict, NamedTuple, Optional, Tuple, Type, TypeVar

R = TypeVar("R", "Gpu", "Actor", "Owner")

MIB = 1 << 20
GIB = 1 << 30

# Ray's readings change every 5 s; past this age they no longer describe the present.
STALE_S = 30.0

ALIVE, DEAD, UNREACHABLE, RESTARTING = "ALIVE", "DEAD", "UNREACHABLE", "RESTARTING"
INFO, WARNING, CRITICAL = "info", "warning", "critical"
SEVERITY_RANK = {INFO: 0, WARNING: 1, CRITICAL: 2}

# Gpu.allocation. RESERVED: Ray counts it as taken but names no worker. UNMANAGED: not Ray's.
OWNED, RESERVED, FREE, UNMANAGED = "owned", "reserved", "free", "unmanaged"

# Actor.death_kind. ENDED covers ray.kill, "owner has died" and the other ends of a healthy job.
ENDED, CRASHED, OUT_OF_MEMORY, NODE_DIED = "ended", "crashed", "out_of_memory", "node_died"

CONNECTING = "connecting"  # Node.state_message of a host that has not answered yet
LOG_NOT_READ = "its log has not been read yet"  # Job.log_note, until its turn comes


class Sources:
    """The names of the sources, as in Source.name, and their roles."""

    NODES, VERSION, NODE_LIST, JOBS = "nodes", "version", "node list", "jobs"
    ACTORS, OTHER_ACTORS, RARE_ACTORS = "actors", "other actors", "restarting actors"
    ACTOR_TIMES, ACTOR_STATS = "actor times", "actor stats"
    GROUPS, DEMANDS, TASKS = "placement groups", "demands", "tasks"
    ACTIVE_JOBS, NODE_CLOCKS, DRIVER_EXITS = "active jobs", "node clocks", "driver exits"
    TRAIN, LOG, METRICS = "train", "log", "metrics"
    STACKS = "stacks"
    CAUSES, LOG_FILE = "causes", "log file"
    TUNNEL, SSH, LOCAL, EXPORTER, SLURM = "tunnel", "ssh", "local", "exporter", "slurm"
    FAILED_TASKS, TASK_COUNTS, DATA, SERVE = "failed tasks", "task counts", "data tasks", "serve"
    PROGRESS, RANKS = "progress", "ranks"
    REQUESTS, REPLICA_DEATHS, WORKER_MEMORY = "serve requests", "serve deaths", "worker memory"
    RAYTOP = "raytop"  # appears only with a bug of ours

    # --check cannot pass without these.
    CORE = (NODES, JOBS, ACTORS, OTHER_ACTORS, GROUPS, RAYTOP)
    # Without these some detail is missing, but no rule is blind. An exporter adds its port.
    MINOR = (
        METRICS, EXPORTER, SLURM, TASKS, ACTOR_TIMES, VERSION, FAILED_TASKS, SERVE, PROGRESS, RANKS,
        CAUSES, WORKER_MEMORY,
    )  # fmt: skip
    # Asked only for a view, so no finding reads them.
    ON_DEMAND = (ACTOR_STATS, TASK_COUNTS, DATA, LOG, TRAIN)
    # They fail together. The tunnel is first: when it fails, it is why the others do.
    DASHBOARD = (
        TUNNEL, NODES, JOBS, ACTORS, NODE_LIST, OTHER_ACTORS, GROUPS, RARE_ACTORS, DEMANDS, TASKS,
        ACTOR_TIMES, VERSION, FAILED_TASKS, SERVE, REQUESTS, REPLICA_DEATHS, WORKER_MEMORY,
    )  # fmt: skip


class Usage(NamedTuple):
    used: Optional[float] = None
    total: Optional[float] = None


class Owner(NamedTuple):
    """An actor, a task (no actor_id, class_name "task") or a bundle (class_name "reserved")."""

    job_id: Optional[str] = None
    actor_id: Optional[str] = None
    name: Optional[str] = None
    class_name: Optional[str] = None
    share: float = 1.0
    job: Optional[str] = None  # Job.label
    pid: Optional[int] = None
    rank: Optional[int] = None
    deployment: Optional[str] = None  # APP/DEPLOYMENT, of a Serve replica


class Process(NamedTuple):
    pid: int
    mem_bytes: Optional[int] = None
    user: Optional[str] = None
    command: Optional[str] = None
    rank: Optional[int] = None  # from its environment, which only its owner can read
    slurm_job: Optional[str] = None  # from there too; 12, or in an array 12_3


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]  # the JSON's name hides tuple.index
    name: Optional[str] = None
    util_percent: Optional[float] = None
    mem_used_bytes: Optional[int] = None
    mem_total_bytes: Optional[int] = None
    power_watts: Optional[float] = None
    power_limit_watts: Optional[float] = None
    temperature_c: Optional[float] = None
    uuid: Optional[str] = None
    processes: Optional[Tuple[Process, ...]] = None
    kind: str = "GPU"  # or TPU, NPU, MIG
    allocation: Optional[str] = None
    owners: Tuple[Owner, ...] = ()
    throttle_reasons: Optional[Tuple[str, ...]] = None
    ecc_uncorrected: Optional[int] = None
    xid: Optional[int] = None
    lost: bool = False
    note: Optional[str] = None  # why readings are missing
    tensor_percent: Optional[float] = None
    pcie_rx_bytes_per_s: Optional[float] = None
    pcie_tx_bytes_per_s: Optional[float] = None
    nvlink_rx_bytes_per_s: Optional[float] = None
    nvlink_tx_bytes_per_s: Optional[float] = None
    pcie_width: Optional[int] = None  # lanes in use
    row_remap: Optional[str] = None  # none, pending or failed
    recovery_action: Optional[str] = None  # the driver's advice: none, reset, reboot, ...

    @property
    def mem_percent(self) -> Optional[float]:
        return percent(self.mem_used_bytes, self.mem_total_bytes)

    @property
    def label(self) -> str:
        """Unique on its node, even beside accelerators of another kind."""
        return str(self.index) if self.kind in ("GPU", "MIG") else f"{self.kind}{self.index}"


class RdmaUser(NamedTuple):
    pid: int
    queue_pairs: Optional[int] = None
    user: Optional[str] = None
    command: Optional[str] = None
    actor: Optional[str] = None  # "job/actor", where the pid is a Ray actor's


class RdmaPort(NamedTuple):
    device: str
    port: int
    state: Optional[str] = None
    link_layer: Optional[str] = None  # InfiniBand, RoCE or EFA
    rate_bytes_per_s: Optional[float] = None
    rx_bytes_per_s: Optional[float] = None
    tx_bytes_per_s: Optional[float] = None
    rx_packets_per_s: Optional[float] = None
    tx_packets_per_s: Optional[float] = None
    drops_per_s: Optional[float] = None
    reads_per_s: Optional[float] = None
    writes_per_s: Optional[float] = None
    retransmits_per_s: Optional[float] = None
    health_events: Dict[str, float] = {}  # fault counter -> its total
    health_rises: Dict[str, float] = {}  # fault counter -> its rise since the sample before
    users: Optional[Tuple[RdmaUser, ...]] = None
    note: Optional[str] = None


class Disk(NamedTuple):
    mount: str
    used_bytes: Optional[int] = None
    free_bytes: Optional[int] = None
    total_bytes: Optional[int] = None


class Node(NamedTuple):
    id: str
    hostname: str
    ip: Optional[str] = None
    state: str = ALIVE
    head: bool = False
    age_s: Optional[float] = None  # of its readings
    source: Optional[str] = None  # of its GPU readings: metrics, dashboard, ssh or exporter
    node_type: Optional[str] = None
    start_time: Optional[float] = None
    end_time: Optional[float] = None
    state_message: Optional[str] = None  # why it is dead or unreachable
    expected_death: bool = False  # a scale-down or a drain
    cpu_percent: Optional[float] = None
    cpu_count: Optional[float] = None
    mem_used_bytes: Optional[int] = None
    mem_total_bytes: Optional[int] = None
    mem_available_bytes: Optional[int] = None
    mem_shared_bytes: Optional[int] = None
    object_store_used_bytes: Optional[int] = None
    object_store_total_bytes: Optional[int] = None
    net_rx_bytes_per_s: Optional[float] = None
    net_tx_bytes_per_s: Optional[float] = None
    net_rx_bytes: Optional[int] = None
    net_tx_bytes: Optional[int] = None
    disk_read_bytes_per_s: Optional[float] = None
    disk_write_bytes_per_s: Optional[float] = None
    disk_reads_per_s: Optional[float] = None
    disk_writes_per_s: Optional[float] = None
    disks: Tuple[Disk, ...] = ()
    resources: Dict[str, Usage] = {}  # Ray's, by true name; a dead node keeps the totals
    actor_count: Optional[int] = None
    gpus: Tuple[Gpu, ...] = ()
    rdma: Tuple[RdmaPort, ...] = ()
    note: Optional[str] = None  # why readings are missing on a live node
    labels: Optional[Dict[str, str]] = None  # for label selectors; without ray.io/node-id
    spilled_bytes: Optional[int] = None  # of the object store's objects, now on disk
    spilling: Optional[bool] = None  # whether it has spilled in the last minute
    workers: Tuple[Process, ...] = ()  # Ray's largest, read only where memory is filling up
    agent_unbound: bool = False  # its Ray agent could not bind its HTTP port

    @property
    def fresh(self) -> bool:
        return self.state == ALIVE and self.age_s is not None and self.age_s <= STALE_S


class Cause(NamedTuple):
    """Why a job or an actor failed, and where."""

    line: Optional[str] = None  # None when no error was recognised
    kind: Optional[str] = None  # as Job.error_kind
    actor_id: Optional[str] = None
    actor: Optional[str] = None  # its name or class
    rank: Optional[int] = None
    node: Optional[str] = None  # a host name, or else an address
    gpu: Optional[str] = None  # HOST:INDEX
    pid: Optional[int] = None
    frame: Optional[str] = None  # the user's innermost: `Class.method (file.py:35)`
    followers: Optional[int] = None  # ranks that failed only because this one did
    note: Optional[str] = None  # what could not be read
    advice: Optional[str] = None  # what to do about this error, where it is a well-known one
    same_error: Optional[int] = None  # other ranks that raised it too


class Progress(NamedTuple):
    step: Optional[int] = None
    total_steps: Optional[int] = None
    step_s: Optional[float] = None
    eta_s: Optional[float] = None
    age_s: Optional[float] = None  # since the last step
    metrics: Dict[str, float] = {}  # loss, reward and throughput
    phases_s: Dict[str, float] = {}
    unit: str = "step"  # or epoch, iteration, round, sample, percent of an epoch, a dataset's row
    epoch: Optional[int] = None  # set when step and total_steps count within an epoch
    quiet_s: Optional[float] = None  # proved to have passed with no step: at most age_s
    interval_s: Optional[float] = None  # usual between two progress lines; with no step_s, at most
    longest_interval_s: Optional[float] = None
    usual_step_s: Optional[float] = None  # of its earlier steps
    usual_phases_s: Dict[str, float] = {}
    slow_steps: int = 0  # the latest steps in a row that took far longer than usual_step_s
    diverged_step: Optional[int] = None  # since which the loss has been NaN or infinite
    activity: Optional[str] = None  # begun since the last step: checkpoint, evaluation, ...
    log_age_s: Optional[float] = None  # the log is proved to have been silent for this long
    data_age_s: Optional[float] = None  # since the log was read
    past: Dict[str, Tuple[float, ...]] = {}  # loss, reward and step_s, thinned; oldest first
    past_steps: int = 0  # that `past` covers
    most_age_s: Optional[float] = None  # age_s, or else the most that it can be
    activity_done: Optional[int] = None  # what the bar of `activity` counts, if it has one
    activity_total: Optional[int] = None
    total_epochs: Optional[int] = None  # with `epoch`: when it is known, eta_s covers them all
    stride: Optional[int] = None  # steps between two progress lines, usually
    usual_pause_s: Optional[float] = None  # the longest that `activity` has taken before
    may_not_be_training: bool = False  # it is read from a bar with no telling title and no loss
    diverged_epoch: Optional[int] = None  # that `diverged_step` counts within
    mean_step_s: Optional[float] = None  # with its share of the pauses, where those are phases_s

    @property
    def stays_diverged(self) -> bool:
        """Whether more than its last step is NaN: mixed precision skips a single such step."""
        is_earlier_epoch = self.diverged_epoch not in (None, self.epoch)
        return is_earlier_epoch or self.diverged_step not in (None, self.step)


class RepeatedLine(NamedTuple):
    line: str
    times: int
    advice: Optional[str] = None  # what to do about it, where it is a well-known line


class Restarts(NamedTuple):
    """The latest restarts in a row of a job's workers, such as Ray Train makes after an error."""

    times: int
    cause: Optional[Cause] = None  # of the latest
    same_cause: int = 0  # how many of the latest had that cause
    furthest_step: Optional[int] = None
    without_gain: int = 0  # how many of the latest followed an attempt that got no further
    lost_s: Optional[float] = None  # spent on attempts whose work was done again
    age_s: Optional[float] = None  # since the latest
    limit: Optional[int] = None  # of restarts; -1 is none


class Bar(NamedTuple):
    """A progress bar that is not known to count the job's steps."""

    done: int
    total: int
    title: Optional[str] = None


class LogFacts(NamedTuple):
    """What a job's log says of its last run, besides its steps and its cause of death."""

    # finished, failed, interrupted, cancelled, shut_down, time_limit or preempted, if it states one
    ending: Optional[str] = None
    earlier_runs: Tuple[str, ...] = ()  # how each of them ended, or unknown; oldest first
    restarts: Optional[Restarts] = None
    repeated_error: Optional[RepeatedLine] = None  # that the job keeps surviving
    repeated_line: Optional[RepeatedLine] = None  # that the log now ends in, with no step between
    activity: Optional[str] = None  # begun last, as Progress.activity; also before the first step
    last_line: Optional[str] = None
    silent_s: Optional[float] = None  # the log is proved to have had no new line for this long
    tcp_collectives: bool = False  # NCCL says that it uses plain sockets
    ends_in_a_bar: bool = False  # whose last state, which is `last_line`, had counted on
    only_failed_trials: int = 0  # how many of Tune's have failed, while none has ended well
    trials: Dict[str, int] = {}  # by Tune's word for their status, at its last report
    last_error: Optional[Cause] = None  # of a live or stopped job, with hardly a step after it
    earlier_error: Optional[str] = None  # of the run before the last, if that failed
    last_bar: Optional[Bar] = None  # it tells how far a run with no steps came, as an evaluation
    looks_finished: bool = False  # it states no ending, but closes with results or a full bar
    numbered_line: Optional[str] = None  # the last that counts up, in a run with no known steps
    last_checkpoint: Optional[str] = None  # that such a run saved, as `global_step_630`
    has_epilogue: bool = False  # its scheduler's or its batch script's lines say that it is over
    rays_warning: Optional[str] = None  # that it sent to every job, since this one showed life
    trial_error: Optional[str] = None  # the last that a task raised, if a trial of Tune's failed
    silent_at_limit_s: Optional[float] = None  # the least from its last line to its time limit
    failed_rounds: int = 0  # of Flower's last in a row, in which every client failed


class StuckCollective(NamedTuple):
    """What torch's flight-recorder dumps show of a collective that timed out."""

    ranks: Tuple[int, ...] = ()  # that held it up
    evidence: Tuple[str, ...] = ()  # empty when no rank was in a collective
    note: Optional[str] = None  # which dumps are missing or damaged


class Suspect(NamedTuple):
    actor_id: Optional[str] = None
    rank: Optional[int] = None
    gpu: Optional[str] = None
    frame: Optional[str] = None
    pid: Optional[int] = None
    name: Optional[str] = None  # as StackGroup.who, where its stack is known
    node: Optional[str] = None  # a host name


class StackGroup(NamedTuple):
    """Workers whose stacks are alike."""

    frames: Tuple[str, ...] = ()  # innermost first
    user_frame: Optional[str] = None  # the innermost that is the user's own
    actor_ids: Tuple[str, ...] = ()
    ranks: Tuple[int, ...] = ()
    size: int = 0  # how many workers; a task or a driver has no actor id
    summary: str = ""  # `all_reduce < backward < loop (ddp.py:48)`
    # collective, ray (such as ray.get), child, lock (a file's), socket, message (a queue, a pipe,
    # an await or a polling loop), event (or a thread or a program), or idle (no task runs)
    waits_in: Optional[str] = None
    moving: bool = False  # their samples differed, so they are not stuck there
    who: str = ""  # `rank 2`, `3 ranks`, an actor's name or `the driver`
    role: str = ""  # the same for peers: an actor's class, a task's name or `the driver`
    helper: bool = False  # they have no GPU or rank, in a job whose other workers do
    on_cpu: bool = False  # one of them was running, not asleep
    task_s: Optional[float] = None  # since the newest of their tasks began
    workers: Tuple[Suspect, ...] = ()  # the first few


class Stacks(NamedTuple):
    time: float
    groups: Tuple[StackGroup, ...] = ()  # the smallest first; helpers and the idle last
    note: Optional[str] = None  # why some or all are missing, and how to allow them
    taking: bool = False  # they are being taken now
    missing: int = 0  # workers that gave no stack


class Diagnosis(NamedTuple):
    # waiting, starting, progressing, slow, starved, stalled, failed, ended or unknown
    state: str
    summary: str
    evidence: Tuple[str, ...] = ()
    advice: Optional[str] = None
    suspects: Tuple[Suspect, ...] = ()
    also: Tuple[str, ...] = ()  # warnings and facts that the state does not rest on
    kinds: Tuple[str, ...] = ()  # of the findings that the summary and the evidence cover


class Job(NamedTuple):
    id: Optional[str] = None  # None until a driver starts
    submission_id: Optional[str] = None  # None for a plain driver
    status: Optional[str] = None
    entrypoint: Optional[str] = None
    start_time: Optional[float] = None
    end_time: Optional[float] = None
    driver_pid: Optional[int] = None
    driver_node_id: Optional[str] = None
    exit_code: Optional[int] = None
    error: Optional[str] = None  # the root cause's line
    message: Tuple[str, ...] = ()  # the last lines of Ray's message
    gpus_held: Optional[float] = None
    gpu_util_percent: Optional[float] = None
    actor_counts: Optional[Dict[str, Optional[int]]] = None
    name: Optional[str] = None  # of a job that was not submitted: its script's, made unique
    # gpu_memory, host_memory, hardware, collective, signal, disk, node, environment, time_limit
    # or exception
    error_kind: Optional[str] = None
    cause: Optional[Cause] = None
    progress: Optional[Progress] = None
    stacks: Optional[Stacks] = None
    diagnosis: Optional[Diagnosis] = None
    log_note: Optional[str] = None  # why its log has not been read for its progress
    log_facts: Optional[LogFacts] = None
    stuck_collective: Optional[StuckCollective] = None
    log_pending: bool = False  # its log's turn has not come; `log_note` then says so

    @property
    def title(self) -> str:
        """The name to show. Fields that scripts read keep `label`."""
        return self.submission_id or self.name or self.label

    @property
    def label(self) -> str:
        """The name that other records refer to it by."""
        return self.submission_id or self.id or "?"

    @property
    def active(self) -> bool:
        return self.status in ("RUNNING", "PENDING")


class Actor(NamedTuple):
    id: str
    class_name: Optional[str] = None
    name: Optional[str] = None
    state: Optional[str] = None
    job_id: Optional[str] = None
    node_id: Optional[str] = None
    pid: Optional[int] = None
    restarts: Optional[int] = None
    job: Optional[str] = None  # Job.label; a supervisor belongs to the job that it runs
    gpus: Tuple[str, ...] = ()  # HOST:INDEX
    gpu_util_percent: Optional[float] = None
    gpu_mem_bytes: Optional[int] = None
    death_kind: Optional[str] = None
    death_cause: Optional[str] = None  # the root cause's line
    death_detail: Tuple[str, ...] = ()
    start_time: Optional[float] = None
    restart_time: Optional[float] = None
    end_time: Optional[float] = None
    method: Optional[str] = None  # "" while it runs none
    cpu_percent: Optional[float] = None
    mem_bytes: Optional[int] = None
    note: Optional[str] = None  # why process statistics are missing
    rank: Optional[int] = None
    cause: Optional[Cause] = None
    resources: Optional[Dict[str, float]] = None  # that it holds or wants, unless it is dead
    placement_group_id: Optional[str] = None
    internal: bool = False  # Ray or one of its libraries runs it for itself

    @property
    def label(self) -> str:
        return self.name or self.class_name or self.id[:8]

    @property
    def short_label(self) -> str:
        """Without the function that its class was defined in."""
        return self.label.rpartition("<locals>.")[2]


class Bundle(NamedTuple):
    resources: Dict[str, float]
    node_id: Optional[str] = None
    label_selector: Dict[str, str] = {}


class PlacementGroup(NamedTuple):
    id: str
    name: Optional[str] = None
    job_id: Optional[str] = None
    job: Optional[str] = None
    state: Optional[str] = None
    scheduling_state: Optional[str] = None
    start_time: Optional[float] = None
    bundles: Tuple[Bundle, ...] = ()


class Demand(NamedTuple):
    """Equal requests that Ray has not placed. Resources have their true names."""

    kind: str  # job, actor, placement_group or task
    name: str  # the job's label, the actors' class, the group's name
    bundles: Tuple[Dict[str, float], ...]  # each needs one node; only a group has several
    amount: int = 1  # how many such requests
    job: Optional[str] = None
    strategy: Optional[str] = None
    in_group: bool = False  # it draws on a placement group's bundles, not on a node
    start_time: Optional[float] = None
    label_selectors: Tuple[Dict[str, str], ...] = ()  # one for each bundle, or none at all


class Rank(NamedTuple):
    rank: Optional[int] = None
    actor_id: Optional[str] = None
    node_id: Optional[str] = None
    gpus: Tuple[str, ...] = ()
    blocked_s: Optional[float] = None
    sync_s: Optional[float] = None
    transfer_s: Optional[float] = None
    blocked_percent: Optional[float] = None
    sync_percent: Optional[float] = None
    transfer_percent: Optional[float] = None
    window_s: Optional[float] = None  # the time that the percentages cover
    lifetime: bool = False  # they are means since the worker started, from a single sample
    age_s: Optional[float] = None


class TrainRun(NamedTuple):
    name: Optional[str] = None
    id: Optional[str] = None
    job_id: Optional[str] = None
    job: Optional[str] = None
    state: Optional[str] = None
    state_age_s: Optional[float] = None
    active: bool = True  # its controller or a worker is alive
    worker_group_start_s: Optional[float] = None
    worker_group_shutdown_s: Optional[float] = None
    ranks: Tuple[Rank, ...] = ()
    note: Optional[str] = None
    on_demand: bool = False  # its times are read only for the Train view, so no finding uses them


class TaskFailure(NamedTuple):
    """The failed attempts of one name that share an error. The ids are those of one of them."""

    error: str  # the root cause's line
    kind: Optional[str] = None  # as Job.error_kind
    attempts: int = 1
    tasks: int = 1
    in_a_row: int = 1  # failed attempts of that one task
    outcome: Optional[str] = None  # of that task: retrying, recovered, cancelled or gave_up
    gave_up: Optional[int] = None  # tasks that will not be tried again
    trial: bool = False  # they are Ray Tune's trials
    first_time: Optional[float] = None
    last_time: Optional[float] = None
    task_id: Optional[str] = None
    attempt: int = 0
    actor_id: Optional[str] = None
    node_id: Optional[str] = None
    pid: Optional[int] = None
    detail: Tuple[str, ...] = ()  # the last lines of Ray's message


class TaskGroup(NamedTuple):
    """One job's tasks of one name. Each attempt counts."""

    name: str
    job_id: Optional[str] = None
    job: Optional[str] = None
    waiting: Optional[int] = None
    running: Optional[int] = None
    finished: Optional[int] = None
    failed: Optional[int] = None
    cancelled: Optional[int] = None  # also those that ended with their actor, node or job
    longest_s: Optional[float] = None  # of those that run
    gpus_each: Optional[float] = None
    lower_bounds: bool = False  # Ray gave only some of the tasks
    failures: Tuple[TaskFailure, ...] = ()  # the commonest first; those of a lost peer last
    longest: Optional[Suspect] = None  # the worker of the task that has run for `longest_s`
    usual_s: Optional[float] = None  # the longest that a finished one took; read only if one is old
    operator: Optional[str] = None  # of Ray Data, if they are its tasks


class Operator(NamedTuple):
    """One stage of a dataset."""

    name: str
    state: Optional[str] = None
    rows: Optional[int] = None
    total_rows: Optional[int] = None
    rows_per_s: Optional[float] = None
    queued_blocks: Optional[int] = None
    running_tasks: Optional[int] = None
    actors: Optional[int] = None
    cpus: Optional[float] = None
    gpus: Optional[float] = None
    busy_percent: Optional[float] = None  # of its actors' time
    gpu_util_percent: Optional[float] = None
    bottleneck: bool = False
    uses_gpus: bool = False  # also between its tasks, when it holds none


class Dataset(NamedTuple):
    """A running dataset of Ray Data."""

    name: Optional[str] = None
    job_id: Optional[str] = None
    job: Optional[str] = None
    start_time: Optional[float] = None
    operators: Tuple[Operator, ...] = ()  # in order
    blocked_percent: Optional[float] = None  # of its consumers' time, spent waiting for a batch
    lifetime: bool = False  # rates and shares are means since it started, from a single sample
    age_s: Optional[float] = None
    note: Optional[str] = None  # what is missing, and why


class Replica(NamedTuple):
    id: str
    state: Optional[str] = None
    actor_id: Optional[str] = None
    node_id: Optional[str] = None
    pid: Optional[int] = None
    start_time: Optional[float] = None
    gpus: Tuple[str, ...] = ()  # HOST:INDEX
    gpu_util_percent: Optional[float] = None
    ongoing_requests: Optional[int] = None
    error: Optional[str] = None  # why a dead one died
    recent_requests: Optional[int] = None  # its latest that ended, within five minutes
    recent_failures: Optional[int] = None  # of those
    request_error: Optional[str] = None  # the last that a request raised
    relays_error: bool = False  # that error came from a deployment that it called
    silent_s: Optional[float] = None  # since its last request ended, by its log
    longest_request_s: Optional[float] = None  # of its latest


class Deployment(NamedTuple):
    """A deployment of Ray Serve. An application that has none yet stands as one with no name."""

    app: str
    name: Optional[str] = None
    status: Optional[str] = None
    app_status: Optional[str] = None
    job_id: Optional[str] = None
    job: Optional[str] = None
    error: Optional[str] = None  # the root cause's line
    message: Tuple[str, ...] = ()  # the last lines of Serve's message
    replicas_wanted: Optional[int] = None
    replicas_running: Optional[int] = None
    replicas: Tuple[Replica, ...] = ()
    gpus_held: Optional[float] = None
    gpu_util_percent: Optional[float] = None
    requests_per_s: Optional[float] = None  # that succeeded
    errors_per_s: Optional[float] = None
    latency_s: Optional[float] = None  # the mean time in a replica
    queued_s: Optional[float] = None  # the mean wait for a replica
    ongoing_requests: Optional[int] = None
    max_ongoing_requests: Optional[int] = None  # of each replica
    tokens_per_s: Optional[float] = None  # this and the next two are vLLM's
    waiting_requests: Optional[int] = None
    kv_cache_percent: Optional[float] = None
    lifetime: bool = False  # rates and times are means since it started, from a single sample
    note: Optional[str] = None  # what is missing, and why
    deploy_time: Optional[float] = None  # of its application

    @property
    def label(self) -> str:
        return f"{self.app}/{self.name}" if self.name else self.app


class Finding(NamedTuple):
    kind: str
    severity: str
    subject: str
    message: str  # stands alone: it names its subject and gives the evidence
    since: Optional[float] = None
    jobs: Tuple[str, ...] = ()  # labels of the jobs that it is about
    node_id: Optional[str] = None  # set when it is about a machine, or a GPU in one
    gpus: Tuple[str, ...] = ()  # HOST:INDEX
    actor_id: Optional[str] = None
    gist: Optional[str] = None  # the message, for a sentence that has already named the job


class Source(NamedTuple):
    name: str
    ok: bool
    age_s: Optional[float] = None  # of its last good reading
    error: Optional[str] = None
    note: Optional[str] = None  # a limit of a good reading, such as a list that Ray cut
    failing_s: Optional[float] = None


class LogStream(NamedTuple):
    name: str
    lines: Tuple[str, ...]
    dropped: int = 0  # lines that have scrolled out, so that each line keeps its number


class Log(NamedTuple):
    subject: Tuple[str, str]  # ("job", label) or ("actor", id)
    streams: Tuple[LogStream, ...] = ()
    note: Optional[str] = None  # why there is nothing, or nothing new, to show


class Allocation(NamedTuple):
    """The Slurm job that holds the nodes."""

    job_id: str
    name: Optional[str] = None
    end_time: Optional[float] = None  # its time limit; once it has ended, when it did
    state: Optional[str] = None
    reason: Optional[str] = None  # Slurm's word for why it waits, or why it ended
    start_time: Optional[float] = None  # while it waits, when Slurm expects to start it
    ended: bool = False
    exit_code: Optional[int] = None
    signal: Optional[int] = None  # that killed its script
    restarts: Optional[int] = None  # how often it was requeued
    note: Optional[str] = None  # what Slurm could not tell


class Cluster(NamedTuple):
    time: float
    address: Optional[str] = None
    ray: bool = False  # False when only hosts are watched
    demo: bool = False
    ray_version: Optional[str] = None
    session: Optional[str] = None
    start_time: Optional[float] = None
    slurm: Optional[Allocation] = None
    resources: Dict[str, Usage] = {}  # over the live nodes
    nodes: Tuple[Node, ...] = ()
    jobs: Tuple[Job, ...] = ()
    actor_counts: Optional[Dict[str, Optional[int]]] = None
    actors: Tuple[Actor, ...] = ()
    actors_omitted: int = 0  # left out of the JSON that this was read from
    placement_groups: Tuple[PlacementGroup, ...] = ()
    demands: Tuple[Demand, ...] = ()
    train_runs: Tuple[TrainRun, ...] = ()
    findings: Tuple[Finding, ...] = ()
    sources: Tuple[Source, ...] = ()
    jobs_omitted: int = 0  # that ended before --since, and are left out
    nodes_omitted: int = 0
    launching_nodes: Dict[str, int] = {}  # how many of each type the autoscaler is starting
    tasks: Tuple[TaskGroup, ...] = ()
    datasets: Tuple[Dataset, ...] = ()
    serve_deployments: Tuple[Deployment, ...] = ()

    @property
    def has_data(self) -> bool:
        answered = any(node.state != UNREACHABLE for node in self.nodes)
        return answered or bool(self.jobs or self.actors)


def percent(part: Optional[float], whole: Optional[float]) -> Optional[float]:
    return None if part is None or not whole else 100.0 * part / whole


def gpu_id(node: Node, gpu: Gpu) -> str:
    return f"{node.hostname}:{gpu.label}"


def setter(record: Type[R], *names: str) -> Callable[..., R]:
    """`_replace` for fields that stand side by side, at a third of the cost: for the hot loops."""
    fields: Tuple[str, ...] = record._fields
    start, stop = fields.index(names[0]), fields.index(names[-1]) + 1
    if fields[start:stop] != names:
        raise ValueError(f"{names} do not stand side by side in {record.__name__}")
    new = tuple.__new__
    return lambda old, *values: new(record, old[:start] + values + old[stop:])
