"""What other programs' errors and notices mean: two tables, in which the first match holds.

A row matches an exception's class and its message apart, or a program's whole phrase, never a
bare word. Each row's example is its test.
"""

import functools
import re
from typing import NamedTuple, Optional

from raytop.logs.lines import abridged

# An error's role, from the most telling to the least.
ROOT = 0  # it says what went wrong
KILLED = 1  # a process or a node was ended, and this says how but not why
LOST = 2  # Ray noticed that a worker is gone
TIMEOUT = 3  # a collective waited in vain for some rank
SYMPTOM = 4  # something that it needed failed or did not answer, and it does not know why
FOLLOWER = 5  # a rank lost its peer, or was told to stop
WRAPPER = 6  # it only points to another error
EXIT = 7  # a launcher says that a process failed, and no more

# How much a report of an error proves.
HANDLED = 0  # the program says that it went on
LOGGED = 1  # it may have been caught and printed
RAISED = 2  # it ended a task, though the caller may have caught it
OUTERMOST = 3  # it reached a script's top level, where few programs catch errors
DIED = 4  # a process has ended

# What a notice means. The first three are errors: its writer's own, another process's, and one
# that Ray tells to every job.
OWN_ERROR, OTHERS_ERROR, ANY_JOBS_ERROR = ERROR_NOTICES = "own", "other's", "any job's"
# Good endings. A shell script may have the last two also after its program has crashed.
FINISHED, EXITED, SAYS_DONE = ENDINGS = "finished", "exited with 0", "says done"
START = "start"  # printed once a run
RESUME = "resume"  # printed early in a run, and perhaps again
SETTINGS = "settings"  # a program lists them on one line, as it starts
RESTART, WAITING, TCP, FACT, NOTHING = "restart", "waiting", "tcp", "fact", "nothing"
ACTIVITIES = ("checkpoint", "evaluation", "compilation", "loading")
START_UP = ("loading", "compilation")  # the activities that come before the work
ACCOUNTING = "accounting"  # a scheduler adds it to every job's log
ACTIVITY_OVER = "activity over"
LOST_THE_JOB = "`ray job` failed as it followed the job's log"
STARTING_A_PROGRAM = "as it started a program"  # added to an error that subprocess raised
NODE_STARTED = "Ray runtime started."
CUT_OFF = "its log ends in a traceback whose error is cut off or garbled"


class Signature(NamedTuple):
    """A kind of error. Either its class or its message must match."""

    name: str
    role: int
    kind: Optional[str]
    message: str
    example: str
    advice: Optional[str] = None
    classes: str = ""
    ending: str = "failed"  # of a run that it caused to end
    is_routine: bool = False  # libraries log it and go on
    may_follow: bool = False  # a script's next command has it when the one before has failed
    runs_on: bool = False  # its first sentences say all


class Notice(NamedTuple):
    """A line that is no part of a traceback. In an error's, group 1 states the error."""

    name: str
    means: str
    pattern: str
    example: str
    advice: Optional[str] = None
    proof: int = DIED
    hints: str = ""  # for a slow pattern: the line, in lower case, has one of these words
    settles: Optional[int] = None  # the proof that it gives to the error just before it
    announces: int = LOGGED  # the proof that it gives to a traceback just after it
    at_start: bool = False  # it is printed in place of a program's first line


_CANCELLED = r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT \S+"
_BY_SIGNAL = r"(?:[Ss]ignal:?|code(?::| =)? ?-|died with <Signals\.\w+:) ?"
_SHELL = (
    r"(?:\S{1,200}(?:: line|/slurm_script:) \d+"
    r"|(?:\S{0,40}[./]|-)?(?:ba|da|z|k|t?c)?sh(?:: \d+)?): "
)
_BAD_SYNTAX = r"[Ss]yntax error(?::| near) (?:\S+ )?unexpected|附近有语法错误"
_BAD_ARGUMENTS = (
    r"(?:No such (?:option|command)|Missing (?:option|argument) '|Invalid value for '-"
    r"|Unrecognized options:|unrecognized arguments:|Flags parsing error:|Could not consume arg:"
    r"|The function received no value)"
)
_SIGNAL = (
    r"(?:Killed|Segmentation fault|Bus error|Illegal instruction|Aborted|Floating point \w+"
    r"|Trace/breakpoint trap|段错误)"
)
_ALONE = r"(?:^|[]|:>=*#-] *|INFO +)\W{0,12}"  # a phrase starts here, after any logger's heading
_EARLY = rf"{_ALONE}(?:\w+,? ){{0,3}}"  # and not deep in a sentence, such as a model's answer
UNDER_WAY = (  # a line that announces work
    rf"(?i){_ALONE}(?:start(?:ing|ed)|(?:runn|comput|evaluat|test|load|process|generat|extract"
    r"|prepar|collect|launch)ing)\b(?! (?:time|acc|loss|result|compl|done|finish|end))(?!:)"
)
_READ_RAYS_LOGS = "read raylet.out and the agents' logs in that node's ray/session_latest/logs"
_ASKS_TOO_MUCH = (
    "it asks for more than is free: compare its request with the cluster's GPUs and CPUs"
)
_SETTING = r"(?:batch_size|_workers|seed|optimizer|weight_decay|_dir|_path|model_name|dataset|gpu)"
_READING = (  # a step's line may name its settings too
    r"\b(?:(?:train|training|avg|mean|total|val|test)_)?(?:loss|reward|acc\w{0,5})['\"]?[:=] ?-?\d"
)
_WORK = (
    r"(?:(?:pre-?)?training|fine-?tuning|job|run|experiments?|tuning|optimi[sz]ation|script"
    r"|pipeline|program)"
)
_EXIT_CODE = rf"(?:(?:{_WORK}|python) )?exit (?:code|status)[:= ]+"  # and not some other command's

# fmt: off
SIGNATURES = (
    Signature("re-raised", WRAPPER, None, r"^\S+: Caught \w+ in (?:DataLoader|replica|pin memory)",
        "KeyError: Caught KeyError in DataLoader worker process 0."),
    Signature("not-rebuilt", SYMPTOM, None,
        r"^TypeError: \w*(?:Error|Exception)\.__init__\(\) (?:takes|missing)",
        "TypeError: APIError.__init__() missing 1 required positional argument: 'request'",
        "most often a worker raised an error of that class, which could not be unpickled: "
        "read the worker's own log"),
    Signature("lost-follower", FOLLOWER, None, f"^{LOST_THE_JOB}", LOST_THE_JOB,
        "the job itself may have gone on: ask `ray job status`", is_routine=True),
    # Their messages quote the program's own names and data, which may hold any word.
    Signature("no-program", ROOT, "environment", rf"^FileNotFoundError: .*, {STARTING_A_PROGRAM}$",
        f"FileNotFoundError: [Errno 2] No such file or directory: 'conda', {STARTING_A_PROGRAM}",
        "if that is the program, install it or put it on the PATH where every worker runs"),
    Signature("no-absolute-path", ROOT, None, r"^FileNotFoundError: [^'\"]*['\"]/",
        "FileNotFoundError: '/data/a'", "check that path on every node, and what should make it",
        may_follow=True),
    Signature("no-file", ROOT, None, "", "FileNotFoundError: 'nccl.conf'",
        "check that path, on every node: a relative one starts at the worker's own folder",
        "FileNotFoundError", may_follow=True),
    Signature("bug", ROOT, None, "", "KeyError: 'NCCL_DEBUG'", None,
        "(?:Key|Attribute|Name|Index|Type|ZeroDivision|UnboundLocal|Syntax|Permission)Error"),
    # Stopped from outside
    Signature("time-limit", ROOT, "time_limit",
        r"DUE TO TIME LIMIT|job killed: walltime|^TERM_RUNLIMIT|State *: TIMEOUT"
        r"|exceeded its time limit and|^this job is timed-out|not requeued because: timed-out"
        r"|Exit [Ss]tatus: +-29\b",  # PBS's
        "*** JOB 7 ON a CANCELLED AT 2026-01-02T10:00:00 DUE TO TIME LIMIT ***",
        ending="time_limit"),
    Signature("cpu-limit", ROOT, "signal", r"^CPU time limit exceeded",
        "CPU time limit exceeded (core dumped) python a.py",
        "raise its limit on CPU time (ulimit -t), or run it where there is none"),
    Signature("warning-signal", ROOT, "signal", r"^User defined signal",
        "User defined signal 1   python a.py",
        "a scheduler may send that before a time limit: handle it, or drop sbatch's --signal"),
    Signature("requeued", ROOT, "node", r"DUE TO JOB REQUEUE",
        "*** JOB 7 ON a CANCELLED AT 2026-01-02T10:00:00 DUE TO JOB REQUEUE ***",
        "it is back in the queue: see that it resumes from its last checkpoint",
        ending="preempted"),
    Signature("preempted", ROOT, "node",
        r"DUE TO PREEMPTION|^TERM_PREE|: PREEMPTED|^this job is preempted",
        "*** JOB 7 ON a CANCELLED AT 2026-01-02T10:00:00 DUE TO PREEMPTION ***",
        "resume from the last checkpoint, or ask for a partition that is not preempted",
        ending="preempted"),
    Signature("node-failure", ROOT, "node", r"DUE TO NODE FAILURE|^Node failure on|: NODE_FAIL",
        "Node failure on a"),
    Signature("not-launched", ROOT, "node", r"^Task launch for \S+ failed on node",
        "Task launch for StepId=7.0 failed on node a: Communication connection failure",
        "Slurm could not start it on that node: submit it again, and tell the site if that recurs"),
    Signature("task-failure", EXIT, None, r"DUE TO TASK FAILURE",
        "*** STEP 7.0 ON a CANCELLED AT 2026-01-02T10:00:00 DUE TO TASK FAILURE ***"),
    Signature("scancel", KILLED, "signal",
        r"^\*\*\* JOB .* CANCELLED AT|^Job '.*' was stopped|^TERM_OWNER|[Ss]tat\w+ *: CANCELLED",
        "*** JOB 7 ON a CANCELLED AT 2026-01-02T10:00:00 ***", "see who cancelled it",
        ending="cancelled"),
    Signature("vllm-stopped", FOLLOWER, "signal", r"^KeyboardInterrupt: (?:\w+ )?terminated",
        "KeyboardInterrupt: terminated", "see who sent it SIGTERM", ending="cancelled"),
    Signature("ctrl-c", KILLED, "signal",
        rf"\bSIG(?:INT|HUP)\b|got signal: [12]$|{_BY_SIGNAL}2\b|^\^C|^Hangup|Keyboard ?[Ii]nterrupt"
        r"|\(Control-C\)|^Aborted!|^Interrupt signal|[Ii]nterrupted by (?:the )?user"
        r"|^Training (?:was )?interrupted$|^Ctrl \+ C detected|^[12] death signal",
        "KeyboardInterrupt", "run it again; under nohup or tmux it outlives its terminal",
        "KeyboardInterrupt", "interrupted"),
    # Shortages and broken machines, also where a wrapper quotes them
    Signature("static-tls", ROOT, "environment", r"allocate memory in static TLS block",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        "import that library first, or name it in LD_PRELOAD: more memory will not help"),
    Signature("broken-gpu", ROOT, "hardware",
        r"(?i)uncorrectable (?:ECC|NVLink)|\bECC error|fallen off the bus|\bXid\b\W+(?:\d|PCI)"
        r"|GPU is lost|nvlink error|hardware (?:error|exception)|cudaErrorContained"
        r"|GPU requires reset|GPU Hang", "RuntimeError: CUDA error: uncorrectable ECC error"),
    Signature("kv-cache", ROOT, "gpu_memory",
        r"Free memory on device|memory for the cache blocks|KV cache memory|stored in KV cache"
        r"|mem.fraction.static", "ValueError: No available memory for the cache blocks.",
        "change the engine's share of the GPU's memory, shorten its longest sequence, or see "
        "what else holds that GPU"),
    Signature("gpu-memory", ROOT, "gpu_memory",
        r"(?i)(?:CUDA|HIP|MPS|\b[GNXT]PU|CUresult).{0,60}out of memory|_ALLOC_FAILED"
        r"|^Error out of memory at line"
        r"|Failed to CUDA (?:calloc|malloc)|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEM"
        r"|RESOURCE_EXHAUSTED: .{0,80}(?:memory|allocat)|OOM when allocating|space hbm"
        r"|acl error code: 207001",
        "RuntimeError: CUDA error: out of memory", None, r"(?:torch|cupy)\S*OutOfMemoryError"),
    Signature("threads", ROOT, None,
        r"can't start new thread|pthread_create.{0,40}fail|Thread creation failed"
        r"|(?:^|what\(\): )(?:(?:thread|fork): (?:retry: )?)?Resource temporarily unavailable",
        "RuntimeError: can't start new thread",
        "start fewer threads and workers, or raise the limit on processes (ulimit -u)"),
    Signature("shared-memory", ROOT, "host_memory",
        r"(?i)(?:out of|insufficient) shared memory|unable to (?:write to|mmap).{0,40}</torch_"
        r"|(?:creating|allocate) shared memory", "RuntimeError: workers are out of shared memory",
        "give /dev/shm more room, or use fewer data loader workers"),
    Signature("huge-array", ROOT, "host_memory", r"Unable to allocate [\d.]+ [TPE]iB for an array",
        "MemoryError: Unable to allocate 116. TiB for an array with shape (4000000, 4000000)",
        "few nodes have that much memory: see whether that array's shape is meant"),
    Signature("memory-monitor", ROOT, "host_memory",  # Ray's
        r"(?i)low on memory|memory pressure|% of the memory on node",
        "Task was killed due to the node running low on memory.", runs_on=True),
    Signature("host-memory", ROOT, "host_memory",
        r"(?i)oom[-_]kill event|OOMKilled|bad_alloc|^TERM_MEMLIMIT"
        r"|can(?:no|')t allocate memory|exceeded (?:\w+ )?memory (?:limit|quota)|job killed: v?mem"
        r"|^memory allocation of \d+ bytes failed"
        r"|(?-i:\bout.of.memory|^Out of memory)", "Detected 1 oom_kill event in StepId=7.0",
        None, r"\w*MemoryError|ObjectStoreFullError"),
    Signature("task-memory", KILLED, "host_memory", r": Out Of Memory$|State *: OUT_OF_MEMORY",
        "srun: error: a: task 1: Out Of Memory"),
    Signature("disk", ROOT, "disk",
        r"(?i)No space left|disk quota exceeded|file write failed|Input/output error"
        r"|Stale file handle|Read-only file system|unexpected pos \d|File too large"
        r"|^File size limit exceeded"
        r"|not enough (?:free )?disk space|transport endpoint (?:is not connected|shutdown)"
        r"|basic_ios::clear: iostream error",
        "OSError: [Errno 28] No space left on device", None, "OutOfDiskError"),
    # Errors that only point to another
    Signature("runtime-env", WRAPPER, "environment", r"Failed to set up runtime env",
        "ray.exceptions.RuntimeEnvSetupError: Failed", None, "RuntimeEnvSetupError"),
    Signature("trials", WRAPPER, None, r"Trials did not complete|^Number of errored trials",
        "Trials did not complete: [a_0]", "read error.txt in the folder of a trial that failed"),
    Signature("see-above", WRAPPER, None,
        r"(?i)see (?:the )?(?:root cause|stack ?trace|error|traceback|logs?) \(?above"
        r"|see above for|(?:inspect|check) the (?:previous|above) error|due to a previous error"
        r"|failed due to (?:worker|controller) error|^Training errored"
        r"|error raised in its creation task|failed to import on the worker\. This may"
        r"|^Error in call to target|returned non-zero exit status|The Ray Train run failed"
        r"|WorkerProc (?:initialization )?failed|health check failed\.$|Engine process failed"
        r"|Exception in ServerApp thread|Failed to unpickle serialized exception"
        r"|Background loop (?:has errored|is stopped)|Deploying application \S+ failed"
        r"|error occurred while generating the dataset|No best trial found|pickle .*RayTaskError"
        r"|Trial raised an exception|Traceback:$|Executor failed\.$|method failed: cancelled$"
        r"|^RuntimeError: cancelled$|The last \d+ lines of|failed in the TorchScript interpreter"
        r"|in user code:$|^terminate called after throwing an instance of 'c10::Dist",
        "RuntimeError: Engine core initialization failed. See root cause above.", None,
        r"RayTaskError\S*|_?RemoteTraceback|\w*ExceptionGroup|(?:Checkpoint|UserCode|System"
        r"|ProcessRaised)Exception|(?:TrainingFailed|\w*EngineDead|\w*CalledProcess)Error"
        r"|(?:Cell|Papermill)ExecutionError"),
    Signature("exit", EXIT, None, r"^srun: error: .* Terminated$|terminated with exit code \d\d?$",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:", None,
        "ChildFailedError|SystemExit"),
    Signature("ide-exit", EXIT, None, r"finished with exit code -1$",  # which is no signal
        "Process finished with exit code -1"),
    Signature("flower-client", EXIT, None, "", "flwr.client.client_app.ClientAppException: a",
        None, "Client(?:App)?Exception", is_routine=True),
    # Victims
    Signature("rendezvous", TIMEOUT, "collective",
        r"[Ww]ait timeout after|Socket Timeout|waiting for clients|store based barrier"
        r"|client socket has timed out", "DistStoreError: Timed out waiting for clients.",
        "see that every rank started, and that all can reach the master's address and port",
        "RendezvousTimeoutError"),
    Signature("barrier-timeout", TIMEOUT, "collective", r"operation timeout.*ALLREDUCE, NumelIn=1,",
        "Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE, NumelIn=1, ...)",
        "they waited at a barrier, or to sum one number: see what kept the rank that was silent "
        "or behind, such as preparing data, saving, or a batch more than the others"),
    Signature("collective-timeout", TIMEOUT, "collective",
        r"collective operation timeout|Timed out waiting \d+ ?ms for|monitoredBarrier"
        r"|watchdog got stuck|(?<!keepalive )[Ww]atchdog timeout",
        "Watchdog caught collective operation timeout"),
    Signature("peer-gone", FOLLOWER, "collective",
        r"closed by (?:remote )?peer|(?:gloo|NCCL).{0,300}(?:reset by peer|Broken pipe)"
        r"|ncclRemoteError|remote process exited|NCCL communicator was aborted|dump signal"
        r"|[Ff]ailed to recv, got 0 bytes|Connection was likely closed|^Dist\w+: .*(?:peer|pipe)"
        r"|^XGBoostError: .*/collective/result|JAX distributed service detected fatal errors",
        "RuntimeError: Connection closed by peer [192.0.2.1]:9",
        "find the process or node that ended first: read the other logs, and ask the scheduler",
        r"Rendezvous(?:Closed|Connection)Error"),
    Signature("step-cancelled", FOLLOWER, "signal", r"^\*\*\* STEP .* CANCELLED AT",
        "*** STEP 7.0 ON a CANCELLED AT 2026-01-02T10:00:00 ***", "see who cancelled it",
        ending="cancelled"),
    Signature("sigterm", FOLLOWER, "signal",
        rf"SIGTERM|{_BY_SIGNAL}(?:15\b|Terminated)|^Terminated|^已终止|^15 death signal"
        r"|Exit [Ss]tatus: +271\b",
        "SignalException: Process 9 got signal: 15", "see who sent the signal", ending="cancelled"),
    Signature("owner-gone", FOLLOWER, None, r"owner has died|killed by `ray\.kill`",
        "ray.exceptions.OwnerDiedError: Failed", None, r"OwnerDiedError|\w*CancelledError",
        is_routine=True),
    Signature("raylet-exited", KILLED, "node", r"^The raylet exited immediately|^Raylet is termin",
        "The raylet exited immediately because one Ray agent failed", _READ_RAYS_LOGS,
        runs_on=True),
    Signature("ray-process", KILLED, "node", r"^(?:gcs_server|raylet) \[exit code",
        "gcs_server [exit code=-9]",
        "that process of Ray's has died: read its log, and see whether its node ran out of memory"),
    Signature("no-raylet", LOST, "node", r"^Failed to register worker",
        "Failed to register worker to Raylet: IOError", _READ_RAYS_LOGS),
    Signature("node-died", KILLED, "node",
        r"node has died|marked dead|[Rr]aylet (?:died|is terminated)|node was terminated",
        "The node a has been marked dead", None, r"NodeDiedError|\w*RayletDiedError"),
    Signature("sigkill", KILLED, "signal",
        rf"SIGKILL|\bKilled(?:\.?$|  )|^已杀死|{_BY_SIGNAL}(?:9\b|Killed)|exit code 137",
        "Killed",
        "SIGKILL is most often the kernel's, for memory: check (sacct, dmesg), then ask for more"),
    Signature("abort", KILLED, "signal",
        rf"SIGABRT|Aborted(?: +\(core dumped\)|\.?$|  )|{_BY_SIGNAL}6\b",
        "Aborted (core dumped)"),
    Signature("thread-left", SYMPTOM, "signal", r"without an active exception",
        "terminate called without an active exception"),
    Signature("worker-lost", LOST, None,
        r"(?:actor|worker) died (?:unexpectedly|or was killed)|worker process has died"
        r"|Worker exit type: |actor \w+ is unavailable|(?:exited|died) unexpectedly"
        r"|terminated with exit code|has abruptly died",
        "ray.exceptions.ActorDiedError: The actor died",
        "see whether its node ran out of memory (sacct, dmesg), and read that process's own log",
        r"(?:ActorDied|RayActor|WorkerCrashed|ActorUnavailable|ObjectLost)Error|BrokenProcessPool"
        r"|ObjectReconstructionFailed\w*"),
    # Causes
    Signature("not-a-package", ROOT, "environment", r"No module named .* is not a package",
        "ModuleNotFoundError: No module named 'a.b'; 'a' is not a package",
        "that name is wrong, or a file hides the package that has the same name"),
    Signature("package", ROOT, "environment",
        r"No module named|matching distribution|satisfies the requirement|ResolutionImpossible"
        r"|No solution found|Failed to \w+ runtime_env", "ModuleNotFoundError: No module named 'a'",
        "install that package where every worker runs, or put your own on their PYTHONPATH",
        "ModuleNotFoundError"),
    Signature("binary", ROOT, "environment",
        r"undefined symbol|cannot open shared object|GLIBC\w*_\d|no kernel image|binary incompat"
        r"|not compiled with CUDA|driver version is insufficient|driver on your system is too old"
        r"|compiled with an unsupported toolchain",
        "ImportError: a.so: undefined symbol: f",
        "install a build of that library that suits the others, the driver and the system"),
    Signature("no-gpu", ROOT, "environment",
        r"no NVIDIA driver|No (?:CUDA|HIP) GPUs are available|invalid device ordinal"
        r"|no GPUs found!|but torch\.cuda\.is_available\(\) is False|start raylet with \d+ GPU",
        "RuntimeError: No CUDA GPUs are available",
        "see that this process was given its GPUs, and what CUDA_VISIBLE_DEVICES holds"),
    Signature("gpu-not-ready", ROOT, "environment",
        r"is/are busy or unavailable|CUDA driver initialization failed|system not yet initialized",
        "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "see what nvidia-smi says on that node, and whether another process holds the GPU"),
    Signature("old-gpu", ROOT, "environment",
        r"only supports Ampere|compute capability of at least|setup doesn't support bf16",
        "RuntimeError: FlashAttention only supports Ampere GPUs or newer.",
        "it needs a newer GPU than it was given, if it was given one"),
    Signature("no-compiler", ROOT, "environment",
        r"CUDA_HOME (?:environment variable is not set|does not exist)|Failed to find C compiler",
        "OSError: CUDA_HOME environment variable is not set.",
        "it builds kernels as it starts: load a compiler and CUDA's toolkit where the workers run"),
    Signature("no-display", ROOT, "environment", r"no Qt platform plugin|no \$DISPLAY",
        "_tkinter.TclError: no display name and no $DISPLAY environment variable",
        "a batch job has no display: draw into files, as with MPLBACKEND=Agg"),
    Signature("container", ROOT, "environment", r"^(?:FATAL:   |pyxis:  |docker: Error resp)",
        "FATAL:   container creation failed: mount source /data doesn't exist",
        "its container did not start: check the image, its mounts and the command"),
    Signature("environment", ROOT, "environment",
        r": (?:command )?not found$|can't open file|bad interpreter|EnvironmentNameNotFound"
        r"|^(?:\S+: (?:line )?\d+|-?bash): .*No such file"
        r"|^\S+: error: (?:unrecognized|argument|the follow)"
        r"|^Lmod has detected|Version mismatch: The cluster|^Unable to (?:create step|allocate res)"
        r"|^srun: \w+ option |^execve\(\): |^Failed to spawn: |^OMP: Error #15"
        r"|MKL FATAL ERROR: Cannot load"
        rf"|not compiled with GPU|not enough slots|{_BAD_SYNTAX}|^{_BAD_ARGUMENTS}",
        "run.sh: line 2: a: command not found", None,
        "ImportError|PackageNotFoundError"),
    Signature("device-assert", ROOT, None, r"device-side assert|illegal memory access",
        "RuntimeError: CUDA error: device-side assert triggered",
        "run it with CUDA_LAUNCH_BLOCKING=1 to find the line, and look at the values it is given"),
    Signature("not-finite", ROOT, None,
        r"(?i)\bloss (?:is|became) (?:nan|inf|not finite)|already at minimum - cannot decrease"
        r"|\b(?:nan|invalid) loss\b.*(?:stop|terminat|abort|exit)ing",
        "FloatingPointError: Loss became infinite or NaN at iteration=1!",
        "it has diverged: lower the learning rate, and look for bad values in its data"),
    Signature("cuda", ROOT, None, r"(?:CUDA|HIP) error: ", "RuntimeError: CUDA error: unknown"),
    Signature("port-taken", ROOT, "collective", r"server socket has failed to listen",
        "DistNetworkError: The server socket has failed to listen. EADDRINUSE",
        "choose another master port, or end the earlier run that holds this one"),
    Signature("shared-gpu", ROOT, "collective", r"Duplicate GPU detected",
        "Duplicate GPU detected : rank 0 and rank 1", "give each rank a GPU of its own"),
    Signature("nccl-vague", SYMPTOM, "collective", r"NCCL [Ee]rror.*unhandled (?:system|cuda) err",
        "RuntimeError: NCCL error: unhandled system error", "run it with NCCL_DEBUG=INFO"),
    Signature("nccl-in-one-process", ROOT, "collective", r"NCCL Error \d",  # as in DataParallel
        "RuntimeError: NCCL Error 3: internal error", "run it with NCCL_DEBUG=INFO"),
    Signature("collective", ROOT, "collective",
        r"NCCL (?:[Ee]rror|WARN|failure)|\bnccl[A-Z]\w+(?:Error|Usage|Argument)|gloo/|Gloo connect"
        r"|NET/IB|\bibv_", "NET/IB : Got completion with error 12", None,
        r"Dist(?:Backend|Network|Store)Error|Rendezvous\w+"),
    Signature("crash", ROOT, "signal",
        rf"\bSIG(?:SEGV|BUS|ILL|FPE|XCPU|USR\d|QUIT)\b|{_SIGNAL[:-1]}|Floating-point exception)"
        r"(?: *\(| {2}|\W*$|: )|(?:by|on|got) signal|code(?::| =)? -\d|Memory access fault",
        "Fatal Python error: Segmentation fault"),
    Signature("no-keyboard", ROOT, None, r"EOF when reading a line",
        "EOFError: EOF when reading a line",
        "a batch job has no keyboard: remove that prompt or breakpoint", "BdbQuit"),
    Signature("head-gone", SYMPTOM, "node",
        r"Failed to connect to (?:GCS|Ray at)|waiting for GCS to become",
        "Failed to connect to GCS within 60 seconds",
        "Ray's head has ended, or is not at that address: read gcs_server.out on its node"),
    Signature("name-taken", SYMPTOM, None,
        r"placement group \S+ because name \S+ already exists|The name \S+ \(namespace=.* taken",
        "RaySystemError: Failed to create placement group 'a' because name 'b' already exists.",
        "an earlier attempt or another job still holds that name: if Ray retried a task, see why"),
    Signature("cut-off", SYMPTOM, None, CUT_OFF, CUT_OFF),
    Signature("no-answer", SYMPTOM, None,
        r"Broken ?[Pp]ipe|reset by peer|Connection (?:refused|aborted)|Server disconnected"
        r"|pickle data was truncated"
        r"|terminated unexpectedly|(?i:(?:not|n't) (?:\w+ ){1,4}within \d|failed to get register_c"
        r"|timed? ?out (?:while )?waiting|(?:server|engine) (?:failed to|did not) start)",
        "AssertionError: rank 0 did not register within 120 s", None,
        r"EOFError|Connection(?:Refused|Reset)Error|RemoteDisconnected|(?:Get)?TimeoutError|Empty"),
    # What a shared cluster lacks. No line of the program is at fault, so they need advice.
    Signature("address-taken", ROOT, None,
        r"Address already in use|Failed to bind to address|but is already running at"
        r"|port number \d+ that is used by other",
        "OSError: [Errno 98] Address already in use",
        "give each process a port of its own, or end the earlier run that holds this one"),
    Signature("open-files", ROOT, None, r"Too many open files|received 0 items of ancdata",
        "OSError: [Errno 24] Too many open files",
        "raise the limit on open files (ulimit -n), or use fewer workers"),
    Signature("gated-model", ROOT, None, r"access (?:a )?gated repo",
        "OSError: You are trying to access a gated repo.",
        "get access to that model, and give the job your HF_TOKEN or a downloaded copy"),
    Signature("no-model-folder", ROOT, None, r"Repo id must be in the form .*: '[./]",
        "HFValidationError: Repo id must be in the form 'name' or 'space/name': '/models/a/7b'",
        "no folder has that path, so it was taken for a model's name: check it on every node"),
    Signature("file-lock", ROOT, None, r"No locks available|unable to lock file",
        "OSError: [Errno 37] No locks available",
        "another process has that file open, or its file system has no locks: try a local disk"),
    Signature("cut-checkpoint", ROOT, None,
        r"failed finding central directory|MetadataIncompleteBuffer|file not fully covered",
        "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central "
        "directory", "that file is incomplete, as after a kill during a save: use an earlier one"),
    Signature("offline", ROOT, None,
        r"Network is unreachable|failure in name resolution|couldn't connect to 'https:"
        r"|Connection to huggingface\.co timed out|urlopen error .{0,12}Name or service not known",
        "OSError: [Errno 101] Network is unreachable",
        "that node may have no internet: download what it needs beforehand, and run offline"),
    Signature("wandb", ROOT, None, r"api_key not configured|Run initialization has timed out",
        "wandb.errors.UsageError: api_key not configured (no-tty).",
        "wandb has no key or no internet on that node: see to those, or set WANDB_MODE=offline"),
    Signature("wandb-died", ROOT, None, r"wandb backend process has shutdown",
        "Exception: The wandb backend process has shutdown",
        "wandb's own process has failed: read its error above, or its debug-internal.log"),
    Signature("socket-path", ROOT, None, r"AF_UNIX path (?:length cannot exceed|too long)",
        "OSError: AF_UNIX path length cannot exceed 107 bytes",
        "use a temporary folder with a shorter path: RAY_TMPDIR, TMPDIR or Ray's --temp-dir"),
    Signature("no-ray", ROOT, None, r"find any running Ray instance|find a `node_ip_address\.json",
        "ConnectionError: Could not find any running Ray instance.",
        "see that Ray was started on this node first, with the same temporary folder"),
    Signature("ray-not-up", ROOT, None,
        r"current node (?:timed out during startup|has not been updated)|No available agent to sub",
        "Exception: The current node timed out during startup.", _READ_RAYS_LOGS),
    Signature("no-room", ROOT, None,
        r"Cannot provide a placement group|less than total desired GPUs|required GPUs exceeds the"
        r"|Placement group creation timed out|ActorPool is empty",
        "ValueError: Total available GPUs 4 is less than total desired GPUs 8", _ASKS_TOO_MUCH),
    Signature("no-node", ROOT, None, "", "ray.exceptions.ActorUnschedulableError: The actor is not",
        "no node fits its request, or the one that it was bound to has gone",
        r"(?:Actor|Task)UnschedulableError"),
)
_UNKNOWN = Signature("unknown", ROOT, None, "", "")

NOTICES = (
    # Schedulers
    Notice("slurm-cancel", OTHERS_ERROR, rf"({_CANCELLED}.*)",
        "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2026-01-02T10:00:00 ***"),
    Notice("step-failed", OTHERS_ERROR, r"(\*\*\* STEP \S+ ON \S+ FAILED \(.*)",
        "slurmstepd: error: *** STEP 7.0 ON a FAILED (non-zero exit code or other failure) ***"),
    Notice("srun-aborts", ACCOUNTING, r"^srun: (?:Job step aborted|forcing job term|got SIGCONT)",
        "srun: Job step aborted: Waiting up to 32 seconds for job step to finish."),
    Notice("slurm-memory", OTHERS_ERROR,
        r"(Detected \d+ oom[-_]kill event.*|(?<=error: ).{0,40}xceeded (?:\w+ )?memory limit.*"
        r"|(?:This )?[Jj]ob has exceeded its memory.*)",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0"),
    Notice("srun-node", OTHERS_ERROR, r"^srun: error: ((?:Node failure on|Task launch for) .*)",
        "srun: error: Node failure on a"),
    Notice("time-is-up", OTHERS_ERROR,  # salloc's word, and submitit's
        r"((?<=^salloc: )Job \d+ has exceeded its time limit.*"
        r"|(?<=: )this job is (?:timed-out|preempted)(?=\.$))",
        "salloc: Job 7 has exceeded its time limit and its allocation has been revoked."),
    Notice("slurm-exec", OWN_ERROR, r"error: (execve\(\): .*)",
        "slurmstepd: error: execve(): torchrun: No such file or directory", proof=OUTERMOST),
    Notice("srun-task", OTHERS_ERROR, r"^(srun: error: \S+ tasks? .*)",
        "srun: error: a: task 0: Exited with exit code 1"),
    Notice("srun-refused", OWN_ERROR, r"^s(?:run|batch): (?:error|fatal): (Unable to .*)",
        "srun: error: Unable to allocate resources", proof=LOGGED),
    Notice("srun-option", OWN_ERROR, r"^(srun: (?:unrecognized|invalid) option .*)",
        "srun: unrecognized option '--cpu-per-task=1'", proof=OUTERMOST),
    Notice("job-summary", OTHERS_ERROR,
        r"(PBS: job killed: .*|^TERM_[A-Z]+: .*|^Exited with exit .*"
        r"|^ +Exit [Ss]tatus: +-?[1-9]\d*(?: \(.*)?$|^# Ended \(code [1-9]\d*\)"
        r"|^(?:Job )?State *: (?:FAILED|TIMEOUT|CANCELLED|OUT_OF_MEMORY|NODE_FAIL|PREEMPTED).*)",
        "=>> PBS: job killed: walltime 61 exceeded limit 60"),
    Notice("epilogue", ACCOUNTING,
        r"(?i)^\W*(?:begin |start(?:ing)? )?(?:slurm|pbs|torque|gpu|job) epilog(?:ue)?\b"
        r"|^\W*JOB[ _]STATISTICS\W*$", "Begin Slurm Epilog: Jan-02-2026 10:00:00"),
    Notice("cgroups", ACCOUNTING, r"^slurmstepd\S*: error: .*\bcgroup\b",
        "slurmstepd: error: Unable to move pid 9 to init root cgroup /sys/fs/cgroup"),
    Notice("seff", ACCOUNTING,
        r"^(?:(?:Array )?Job ID|Cluster|User/Group|Nodes|Cores(?: per node)?|Job Wall-clock time"
        r"|(?:CPU|Memory) (?:Utilized|Efficiency)): |^State: RUNNING$|^WARNING: Efficiency stat",
        "CPU Efficiency: 9.00% of 01:00:00 core-walltime"),
    # Native crashes
    Notice("signal-handler", OWN_ERROR,
        r"((?<=\*\*\* )SIG[A-Z]+ (?:\(@\w+\) )?received|Fatal Python error: .*"
        r"|Caught signal \d+ \(.*|^SIGTERM received|(?<=\d\] )Received SIGTERM: \d+"
        r"|(?<=Main process )received SIG\w+|^forrtl: error \(\d+\): process \w+ \(SIG\w+\))",
        "*** SIGSEGV received at time=1 on cpu 3 ***"),
    # A worker that crashes in one of these was being ended anyway.
    Notice("rays-exit", NOTHING, r"@ .* ray::core::CoreWorker::(?:ForceExit|HandleKillActor)\(",
        "    @  0x1555  1152  ray::core::CoreWorker::ForceExit()", settles=HANDLED),
    Notice("native", OWN_ERROR,
        r"(terminate called (?:after|without) .*|Check failed: .*|Memory access fault by GPU.*"
        r"|HW Exception by GPU.*|^(?:double free|free\(\):|malloc\(\):|corrupted (?:size|double)"
        r"|munmap_chunk|LLVM ERROR|OMP: Error #|Intel MKL FATAL ERROR|libgomp: Thread creation fail"
        r"|\*\*\* (?:stack smashing|Error in `)"
        r"|Inconsistency detected by ld\.so|cannot allocate memory for thread-local"
        r"|Faiss assertion|This application failed to start because no Qt).*"
        r"|^python[\d.]*: \S+:\d+: .*Assertion .* failed\.$"
        r"|(?<=\d: )Unhandled exception: \S+ what\(\).*"
        r"|terminating (?:with|due to) uncaught exception of type .*)",
        "HW Exception by GPU node-1 reason :GPU Hang"),
    Notice("glog-fatal", OWN_ERROR,
        r"(?:^F\d+ [\d:.]+(?: +\d+){1,2}|(?:^|\d: )F) \S+\.(?:cc|cpp|cu|h):\d+\] (\S.*)",
        "F0102 10:00:00.1  81  82 transport.cc:334] IOError: Socket closed"),
    Notice("native-complaint", OWN_ERROR,
        r"(thread '.{0,80}'.{0,12} panicked at .*|(?:CUresult error|cudaError error|GPUassert): .*"
        r"|^Could not load library \S+ Error: .*|^CUDA error (?:\(\S+:\d+\):|at \S+:\d+).*"
        r"|^Error .{1,80} at line \d+ in file \S+\.cu$|^CUDA Error: .* at \S+\.cpp:\d+$"
        r"|^memory allocation of \d+ bytes failed"
        r"|(?<=NCCL WARN )(?:Cuda failure|NET/IB ?: Got|Duplicate GPU).*)",
        "[saver.cpp] CUresult error: 2 (out of memory)", proof=LOGGED),
    Notice("watchdog", OWN_ERROR,
        r"((?:\[Rank \d+\] )?Watchdog caught collective operation timeout.*"
        r"|ProcessGroupNCCL's watchdog got stuck.*|(?<=thread terminated with exception: ).*)",
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)",
        hints="watchdog terminated"),
    Notice("gloo", OWN_ERROR, r"^(?![\w.]+: )(.{0,200}gloo.{0,200} by peer.*)",
        "[gloo/pair.cc:5] Connection closed by peer", proof=LOGGED),
    # Shells and launchers
    Notice("shell-signal", OWN_ERROR,
        rf"^(?:{_SHELL} *\d+ |\S+: 行 \d+: +\d+ |\[\d+\]\+? +)?"
        rf"((?:{_SIGNAL}|Terminated|Hangup|已杀死|已终止)"
        r"(?: *\((?:core dumped|核心已转储)\).*|$| {2}.*))",
        "run.sh: line 4:  81 Killed     python a.py"),
    Notice("shell-limit", OWN_ERROR,  # without the shell's heading, these may be a sandbox's words
        rf"^{_SHELL} *\d+ ((?:User defined signal|(?:CPU time|File size) limit exceeded).*)",
        "run.sh: line 4:  81 CPU time limit exceeded python a.py"),
    Notice("gnu-time", OTHERS_ERROR, r"^Command (terminated by signal \d+|exited with non-zero .*)",
        "Command terminated by signal 9"),
    Notice("background-job", OTHERS_ERROR, r"^\[\d+\][+-]? +(Exit \d+)  ",
        "[1]+  Exit 1      nohup python a.py"),
    Notice("shell-syntax", OWN_ERROR, rf"^({_SHELL}.{{0,40}}(?:{_BAD_SYNTAX}).*)",
        "run.sh: line 9: syntax error: unexpected end of file", proof=OUTERMOST),
    Notice("shell", OWN_ERROR, rf"^(?!.*(?:warning|no version info|job control))({_SHELL}.*)",
        "run.sh: line 2: a: command not found", proof=LOGGED),
    Notice("activation", OWN_ERROR,
        r"^((?:Lmod has detected the following error|EnvironmentNameNotFound): .*)",
        "Lmod has detected the following error: The following module(s) are unknown", proof=LOGGED),
    Notice("container", OWN_ERROR,  # Apptainer's, Docker's, and enroot's under Slurm
        r"(^FATAL:   .*(?:container|image|mount|sif\b).*|^docker: Error response from daemon: .*"
        r"|(?<=error: )pyxis:  +(?! |\[(?:INFO|WARN)|.* exited with return code).*)",
        "FATAL:   could not open image /a.sif", proof=RAISED),
    Notice("uv", OWN_ERROR, r"^(?:error:|  ×) ((?:Failed to spawn:|No solution found when) .*)",
        "error: Failed to spawn: `torchrun`", proof=RAISED),
    Notice("cannot-run", OWN_ERROR,
        r"^(\S{0,200}python[\d.]*: (?:can't open file|No module|Error while) .*|\S{1,200}: error: "
        r"(?:unrecognized|argument |the following|ambiguous|one of).*)",
        "a.py: error: unrecognized arguments: -b", at_start=True),
    Notice("bad-arguments", OWN_ERROR,  # as click, typer, tyro, absl, Fire and jsonargparse say
        rf"^(?:Error:|error:|ERROR:|│|FATAL) ({_BAD_ARGUMENTS}[^│]*[^│ ])",
        "Error: No such option: --lrr", proof=RAISED),
    Notice("cannot-parse", NOTHING, r'^  File "[^"<]+", line \d+$', '  File "a.py", line 9',
        at_start=True),
    Notice("mpirun-refused", OWN_ERROR, r"^(There are not enough slots available in the system)",
        "There are not enough slots available in the system to satisfy the 4"),
    Notice("loader", OWN_ERROR, r"^(\S+: (?:error while loading shared lib|symbol lookup error).*)",
        "python: error while loading shared libraries: a.so", proof=OUTERMOST),
    Notice("interrupt", OWN_ERROR,
        r"(^\^C|^KeyboardInterrupt(?![: ])|^Aborted!$|Detected KeyboardInterrupt"
        r"|Stop signal received \(e\.g\. via SIGINT|SIGINT received"
        r"|Received SIGINT(?=\. Gracefully abort)|Got KeyboardInterrupt(?=, (?:exiting|shutting))"
        r"|Keyboard interrupt|^Interrupt signal received|^Training (?:was )?interrupted(?=[.!]|$)"
        r"|(?<=^wandb: )Ctrl \+ C detected|process to finish\W+\(Control-C\)"
        r"|[Ii]nterrupted by (?:the )?user"
        r"|(?<=Received )(?:(?:Signals\.)?SIG\w+|\d+) death signal)",
        "Detected KeyboardInterrupt, attempting graceful shutdown", proof=OUTERMOST,
        hints="^c interrupt aborted sig control-c ctrl"),
    Notice("torchrun", OTHERS_ERROR, r"(failed \(exitcode: -?\d+\) local_rank: \d+ \(pid: \d+\))",
        "api.py:874] failed (exitcode: 1) local_rank: 0 (pid: 9) of binary: python"),
    Notice("launcher", OTHERS_ERROR,
        r"(exits with return code = -?\d+|Child process with PID \d+ terminated with code -?\d+"
        r"|(?:Worker|Engine core) proc \S+ died unexpectedly"
        r"|process rank \d+ .{0,200} exited on signal .*"
        r"|^MPI_ABORT was invoked on rank \d+|application called MPI_Abort.*"
        r"|BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES|(?<=THE EXIT STRING: ).*"
        r"|^ABORT +: Retval = \d+|conda run(?= .*` failed\. \(See above)"
        r"|(?<=mpirun )detected that one or more processes exited)",
        "['python'] exits with return code = 1"),
    Notice("flower-crash", OTHERS_ERROR, r"(Your simulation crashed)",
        "ERROR: Your simulation crashed :(", settles=DIED),
    Notice("unittest", NOTHING, r"^FAILED \((?:errors|failures)=", "FAILED (errors=1)",
        settles=DIED),
    Notice("hydra-crash", NOTHING, r"HYDRA_FULL_ERROR=1 for",
        "Set HYDRA_FULL_ERROR=1 for a complete stack trace.", settles=DIED),
    Notice("last-error", NOTHING,  # headings of Hydra, Sacred, Python, wandb and detectron2
        r"Error executing job with over|Failed after \d+:\d\d?:\d\d?!|^Error in sys\.excepthook"
        r"|^Run \w+ errored:$|ERROR: Exception during training:$",
        "Error executing job with overrides: []", announces=DIED),
    Notice("child-error", NOTHING, r"^Process \w*Process-[\d:]+$", "Process SpawnProcess-1:",
        announces=RAISED),
    Notice("job-failed", OTHERS_ERROR,
        r"(Job entrypoint command failed with exit code -?\d+|Job '\S+' (?:failed$|was stopped)"
        r"|^(?:Quitting|Exiting|Aborting)\W+(?:on|due to|with) (?:an? )?(?:fatal )?error"
        r"|Job finished \(status: (?:FAILED|CANCELLED)|process to finish\W+\(failed \d+\)"
        rf"|(?i:^\W{{0,12}}(?:ERROR\W+)?(?:(?:training )?{_WORK}|process|command) "
        r"(?:failed|exited|finished|completed|ended) (?:with (?:exit|return|error)? ?"
        r"(?:code|status)|\(exit(?: code)?):? -?[1-9]\d*\)?)"
        r"|^command terminated with exit code \d+|^Exiting because a job execution failed)",
        "Job 'a' failed"),
    Notice("echoed-code", OTHERS_ERROR,
        rf"(?i)^({_EXIT_CODE}[1-9]\d*)$",
        "Exit code: 1", proof=RAISED, hints="exit"),
    Notice("gives-up", OWN_ERROR,
        r"(?i)((?:\bloss is (?:nan|inf)|\b(?:nan|invalid) loss(?: detected)?)\W{1,3}"
        r"(?:stop|terminat|abort|exit)\w*ing(?: training)?)\W*$",
        "Loss is nan, stopping training", proof=RAISED, hints="loss"),
    Notice("says-failed", OTHERS_ERROR,  # a script catches all errors, to print their message
        r"(?i)^(?!.*(?:warn|retry|skipp|continu|fall))"
        r".*?\b((?:training|fine-?tuning|script execution) failed|(?:training|run) aborted)"
        r"(?: with (?:an? )?(?:error|exception))?(?:: [^\d\s]|!$)",
        "ERROR - Training failed: no data", proof=RAISED, hints="failed aborted"),
    # Ray
    Notice("worker-died", OTHERS_ERROR,
        r"(A worker died or was killed.*|^The actor (?:died unexpectedly|\w+ is unavailable).*"
        r"|^(?![\w.]+: ).{0,20} killed due to the node running low on memory.*)",
        "A worker died or was killed while executing a task"),
    Notice("no-raylet", OWN_ERROR,  # only a driver's id is such
        r"^(?=.*\df{40})(?:.*: )?(Failed to register worker .{0,80}Raylet.*)",
        f"core_worker.cc:9: Failed to register worker 01000000{'f' * 48} to Raylet.",
        hints="raylet"),
    Notice("head-gone", OWN_ERROR,
        r"(Failed to connect to GCS within \d+ seconds)\..*The program will terminate",
        "Failed to connect to GCS within 60 seconds. The program will terminate."),
    Notice("runtime-env", OWN_ERROR, r"(Failed to \w+ runtime_env within the timeout[^.]*)",
        "Failed to create runtime_env within the timeout of 600 seconds."),
    Notice("trials-failed", OTHERS_ERROR, r"-- (Trials did not complete: .*)",
        "ERROR tune.py:9 -- Trials did not complete: [a_0]"),
    Notice("trials-errored", OTHERS_ERROR, r"^(Number of errored trials: \d+)$",
        "Number of errored trials: 2"),
    Notice("node", ANY_JOBS_ERROR,
        r"(The node with node id.{0,300}marked dead[^.]*|Raylet is terminated.*"
        r"|The raylet exited immediately[^.]*|(?<=-- )(?:gcs_server|raylet) \[exit code=-\d+\]"
        r"|\d+ Workers .{0,30}killed due to memory pressure.*)", "Raylet is terminated."),
    Notice("pip", OWN_ERROR, r"ERROR: ((?:Could not (?:find a vers|install|build)|Cannot inst).*)",
        "ERROR: Could not find a version that satisfies the requirement a", proof=LOGGED),
    Notice("hydra-arguments", OWN_ERROR,
        r"^((?:Could not (?:override|append to|delete from)|Cannot find primary config|LexerNoVia"
        r"|In '.{1,200}': Could not|Error (?:parsing|merging) override|mismatched input"
        r"|no viable alternative).*)", "Could not override 'a.b'.", proof=LOGGED, at_start=True),
    Notice("hydra", OWN_ERROR, r"^((?:Error (?:locating|in call to) t|Missing mandatory value).*)",
        "Missing mandatory value: a.b", proof=LOGGED),
    # Runs
    Notice("restart", RESTART,
        r"\[FailurePolicy\] (?:Decision: \w+\.)?RETRY|Restarting training worker group after"
        r"|\d+/(?P<limit>\d{1,6}) attempts left; will restart worker", "[FailurePolicy] RETRY"),
    Notice("nohup", START, r"^nohup: (?:ignoring input|appending)", "nohup: ignoring input"),
    Notice("start", START,
        r"^Running entrypoint for job|Job submission server a"
        r"|^usage: \S+ \[-h\]|^ray init kwargs: |Starting Flower (?:simulation|ServerApp)"
        r"|^wandb: Agent Starting Run",
        "Running entrypoint for job a: python a.py"),
    Notice("tune-error-file", START, r"^Failure # \d+ \(occurred at",
        "Failure # 1 (occurred at 2026-01-02_10-00-00)", announces=DIED),
    Notice("resume", RESUME,
        r"Connected to Ray cluster|Started a local Ray instance|-- Starting Ray with "
        rf"|{re.escape(NODE_STARTED)}$"
        rf"|(?i:{_ALONE}(?<!wandb: )(?:resum(?:ing|ed)|restarting) (?:from|training|run|job|at)\b)",
        "INFO worker.py:2 -- Connected to Ray cluster.", hints="ray res"),
    Notice("launch", RESUME, r"Setting OMP_NUM_THREADS env|\[runner\.py:\d+:main\] cmd = ",
        "[INFO] [runner.py:607:main] cmd = python -m deepspeed.launcher.launch"),
    Notice("settings", SETTINGS,
        rf"^(?!.*{_READING}).*?(?:Namespace\(|\{{['\"])(?:.*?{_SETTING}['\"]?[:=]){{3}}",
        "Namespace(batch_size=8, data_dir='a', seed=1, step=60, w_loss=0.1)", hints="namespace {"),
    Notice("exit-0", EXITED,
        r"Job '\S+' succeeded|Job finished \(status: SUCCEEDED|^Successfully completed\.$"
        r"|^(?:Job )?State *: COMPLETED|^ +Exit [Ss]tatus: +0$|^# Ended \(code 0\)"
        r"|process to finish\W+\(success\)",
        "Job 'a' succeeded"),
    Notice("finished", FINISHED,
        r"after training is done|`Trainer\.fit` stopped: |['\"]train_runtime['\"]: "
        r"|\*{5} \w+ metrics \*{5}|Training completed(?:\. Do not| after \d+ iter)"
        r"|^[Rr]eached (?:the )?max(?:imum)? (?:number of )?(?:steps|epochs|iterations)\W*$"
        r"|Max(?:imum)? number of (?:steps|epochs) has been reached|Total run time: [\d.]+ seconds"
        r"|Final validation metrics|exiting program at iteration"
        r"|Process \d+ exits successfully|Trial status: \d+ TERMINATED$|\d+ epochs completed in "
        r"|Number of trials: [\d/]+ \(\d+ TERMINATED\)|Signaling Trainer to stop"
        r"|^MAX (?:EPOCHS|FRAMES) NUM!$|Run finished \d+ round|swift\] End time of running"
        r"|\bFL finished in \d|^Epoch \d+: early stopping$|Early stopping after epoch \d"
        r"|\bResult\(metrics=.*, error=None, "  # what Ray Train's `fit` returns
        r"| Completed after \d+:\d\d?:\d\d?$",
        "`Trainer.fit` stopped: `max_epochs=3` reached."),
    Notice("job-over", SAYS_DONE,  # a batch script echoes it, whatever became of its program
        r"(?i)^\W{0,12}(?:slurm )?job (?:\d+ )?(?:ended|finished|done|completed?)(?: at| on|:)"
        r"(?!.*(?:error|fail|code|status)).*\d:\d"
        rf"|^{_EXIT_CODE}0$", "Job ended at Fri Jan  2 10:00:00 UTC 2026"),
    Notice("best-round", FACT,  # LightGBM then prints that round's line again
        r"(?:Early stopping, b|meet early stopping\. B)est iteration is:$",
        "Early stopping, best iteration is:"),
    Notice("says-done", SAYS_DONE,
        r"(?i)^(?!(?:(?!\bbest ).)*(?<!stopping at )"
        r"\b(?:epoch|step|iteration|round|fold|trial|batch)\W{1,3}\d)"
        r"(?!.*(?:error|fail|中断|\b(?:code|status)\W+[1-9]))"
        # A condition makes it a promise, unless a whole sentence has said it before.
        rf"(?!(?:(?!{_WORK} (?:complet|finish)ed\. ).)*\b(?:when|after|once|until|if) [a-z])"
        rf".*?(?:\b{_WORK}"
        r"(?: '\S+'| \d+| is| has| was| run| loop| successfully| and [a-z]+)* "
        r"(?:complete[ds]?|finished|succeeded|done|ended)\b"
        r"|\b(?:finished|completed|done(?: with)?|end of) (?:the )?(?:training\b|cross.valid)"
        rf"|{_ALONE}(?<!to-)(?:finish|end) training\W*$|\bstopping training\W*$|INFO\W+done\W*$"
        rf"|{_ALONE}(?:early stopping(?: triggered| at|\W*$)|(?:total )?training (?:time:?|took) \d"
        r"(?!.* on hooks\))"  # detectron2 says so also when it is cut short
        r"|final (?:test|eval|val)\w*[ _](?:acc|loss|score|result|metric))"
        r"|(?:训练|评估|推理|实验)(?:完成|结束)"
        r"|^\W*(?:all (?:\w+ ){0,3})?(?:done|finished|completed?)(?: successfully)?\W*$|^finish!"
        rf"|{_ALONE}all (?:\d+ )?(?:trials|runs|experiments) (?:are )?(?:completed?|finished)\W*$"
        r"|^\W*(?:[a-z]+ ){1,3}(?:finished|exited|completed) with (?:exit|return) code:? 0\W*$"
        r"|^\W*all done!|_loop marked as finished$|\. Training stops\.$"
        rf"|{_ALONE}(?:best (?:trial config|hyperparameters)|best trial:$"
        r"|(?:done|finished)(?: (?:at|on)\b:? \w+ \w+ +\d|(?: at)?:? \d+-\d+-\d+[T ][\d:+Z]+$))"
        rf"|{_ALONE}(?:finished|completed) (?:after \d+|all(?: \d+)?|(?:a )?total of \d+)"
        r" (?:steps|iterations|epochs|episodes)"
        r"|\bsav(?:ed|ing) (?:the )?final (?:model|checkpoint)|\bfinal model saved"
        r"|\bsaving checkpoint to \S*model_final\.pth$"
        rf"|\bmodel saved to \S*/final|{_ALONE}finished running \S+\.(?:py|sh)$|\*end evaluation "
        r"|^wandb: (?:Synced \d|Run summary|You can sync))", "Training finished.",
        hints="complet fin succ done end early time took wandb best stop exit 成 束"),
    Notice("ray-driver", FACT, r"-- Connecting to existing Ray cluster",
        "INFO worker.py:2 -- Connecting to existing Ray cluster at address: a:6379"),
    Notice("serving", FACT, r"Application startup complete\.$",
        "INFO:     Application startup complete."),
    Notice("shut-down", FACT, r"Application shutdown complete\.$",
        "INFO:     Application shutdown complete."),
    Notice("answered", FACT, r'"(?:GET|POST) /\S* HTTP/[\d.]+" \d',
        'INFO: 192.0.2.1:9 - "POST /v1/chat HTTP/1.1" 400 Bad Request'),
    # Waits
    Notice("vllm-waits", WAITING, r"No available (?:shared memory broadcast )?block found in",
        "No available shared memory broadcast block found in 60 seconds.",
        "vLLM's engine waits for one of its workers: look at the workers' stacks"),
    Notice("build-lock", WAITING,
        r"as PyTorch extensions root\.\.\.$|(?i:waiting for baton release|waiting (?:for|to acq\w+)"
        r" (?:\w+ ){0,2}lock\b)", "Using /a/torch_extensions as PyTorch extensions root...",
        "a killed run may have left a lock file in that cache: if nothing builds, delete it"),
    Notice("resources", WAITING,
        r"Waiting for creating a placement group|No available node types can fulfill"
        r"|request cannot be scheduled right now|startup timed out after|cluster only has \d"
        r"|replicas that have taken more than \S+ to be scheduled",
        "Waiting for creating a placement group of specs for 70 seconds.", _ASKS_TOO_MUCH),
    Notice("rendezvous", WAITING,
        r"(?i)Waiting in store based barrier|client socket has (?:failed to conn|timed out).*retry"
        r"|waiting for (?:\S+ ){0,4}(?:workers?|ranks?|nodes?|peers?|actors?|register\w*|proc\S*)"
        r"(?: to (?:join|regis|conn|start|be r|come)|\W*$| actor)"
        r"|\b(?:worker|rank|node|peer|actor)s? (?:\S+ ){0,4}not (?:yet )?(?:registered|joined)",
        "Waiting for 2 workers to register",
        "some workers have not joined: read their logs, and see that they can reach this address",
        hints="waiting socket registered joi"),
    Notice("report", WAITING, r"has not been called by all \d+ workers",
        "`ray.train.report` has not been called by all 2 workers in the group.",
        "every rank must call it equally often: look for a branch that only some take"),
    Notice("empty-step", WAITING, r"No samples returned from remote workers",
        "WARNING rollout_ops.py:120 -- No samples returned from remote workers.",
        "RLlib's env runners give no samples: look at their stacks, or raise sample_timeout_s"),
    Notice("rate-limit", WAITING,
        r"(?i)(?:Too Many Requests|RateLimitError|rate.limit|current quota).*\bretry",
        "Error code: 429 - You exceeded your current quota. Retrying in 5 seconds",
        "a server keeps refusing its requests: look at your quota there, or send fewer",
        hints="retry"),
    Notice("retry", WAITING,
        r"(?i)\bretrying(?: in \d| \(Retry| request|\.\.\.| after)|will retry in|\[Retry \d+/"
        r"|waiting for (?:the )?(?:\w+ )?server|Failed to connect to GCS", "Retrying in 8s",
        "a request keeps failing: see whether its server can be reached, and what it answers",
        hints="retry waiting gcs"),
    Notice("prompt", WAITING,
        r"(?i)[(\[]y(?:es)?/no?[)\]][ :?]*$|^wandb: Enter your choice:$|^(?:\(Pdb\)|ipdb>)$",
        "Do you wish to run the custom code? [y/N]",
        "it waits for an answer from a keyboard: remove that prompt, or answer it by an option",
        hints="/n choice pdb"),
    # Facts
    Notice("sockets", TCP, r"NCCL INFO Using network Socket",
        "a:1:1 [0] NCCL INFO Using network Socket"),
    Notice("nvidia-smi", FACT, r"^\| NVIDIA-SMI \d", "| NVIDIA-SMI 550.54 |"),
    Notice("train-rank", FACT,
        r"\((?:node_id=\w+, )?ip=(?P<ip>[^\s,]{1,64}), pid=(?P<pid>\d{1,9})\) "
        r"world_rank=(?P<rank>\d{1,6})", "- (ip=192.0.2.1, pid=9) world_rank=0, local_rank=0"),
    Notice("nccl-work", FACT,
        r"ast enqueued (?:NCCL )?work: (?P<enqueued>\d{1,18}), last completed (?:NCCL )?work: "
        r"(?P<completed>\d{1,18})", "[Rank 0] last enqueued work: 4, last completed work: 3"),
    Notice("kernel-assert", FACT, r"thread: \[[\d,]+\] (?P<said>Assertion .{1,200} failed)",
        "Loss.cu:9: f: block: [0,0,0], thread: [1,0,0] Assertion `t >= 0` failed."),
    Notice("disk-fills", FACT, r"(?<= )/\S+ is over \d+% full",
        "file_system_monitor.cc:9: /tmp/ray/a is over 95% full, available space: 9"),
    Notice("task-retried", FACT, r"retries remaining, so the task will be retried",
        "Task f failed. There are 2 retries remaining, so the task will be retried."),
    Notice("trial-done", FACT, r"^(?:Trial status|Number of trials): .*\d TERMINATED",
        "Trial status: 1 TERMINATED | 1 ERROR"),
    Notice("trials", FACT, r"^(?:Trial status|Number of trials): .*\d [A-Z]{5}",
        "Trial status: 9 ERROR | 1 RUNNING"),
    Notice("data-stage", FACT,
        r"_progress\.py:\d+ -- (?P<name>\w\S{0,200}): (?P<done>\d{1,18})/(?P<total>\d{1,18})$",
        "INFO logging_progress.py:235 -- MapBatches(f): 7000/12000"),
    Notice("data-done", FACT, r"Dataset \S+ execution finished in",
        "Dataset dataset_1_0 execution finished in 12.49 seconds"),
    Notice("world-size", FACT, r"(?:\bworld[_ ]size\W{1,3}| nranks )(?P<size>\d{1,6})\b",
        "using world size: 8, data-parallel size: 8"),
    # Pauses
    Notice("warning", NOTHING, r"Warning: |\bWARN", "a.py:9: UserWarning: saving a model is slow"),
    Notice("over", ACTIVITY_OVER,
        r"(?i)(?<![\w/'-])(?:saved|loaded|finished|completed?|done|end|successfully|took)"
        r"(?![\w/'-])|'eval_runtime': ", "successfully saved checkpoint"),
    Notice("saving", "checkpoint",
        r"(?i)\b(?:saving|writing|uploading) (?:\S+ ){0,3}(?:checkpoint|ckpt|model|weights|state)"
        rf"|{_ALONE}(?:saving(?! (?:\w+ ){{0,2}}(?:result|metric|plot|figure|predict))"
        r"|checkpointing|save (?:checkpoint|model))\b|^local_global_step_fold",
        "Saving model checkpoint to out/500", hints="sav writing uploading checkpointing local_"),
    Notice("evaluating", "evaluation",
        r"(?i)\b(?:running|start(?:ing)?|begin(?:ning)?) (?:\w+ )?(?:eval(?:uation)?|validation)\b"
        rf"|{_EARLY}(?:evaluating|validating)\b(?!=| (?:conf|arg|env|input|data))"
        r"|^test_gen_batch meta"
        rf"|{_ALONE}(?:eval|evaluation|validation|val|test)\W+(?:at |step|batch|iter|start|\d+/\d)",
        "***** Running Evaluation *****", hints="val test"),
    Notice("compiling", "compilation",
        rf"(?i){_EARLY}(?:re)?compiling\b(?! details)|^AUTOTUNE |\bautotuning\b"
        r"|captur\w+ cuda ?graph|^Building extension module",
        "AUTOTUNE mm(64x64)", hints="compil autotun graph build"),
    Notice("loading", "loading",
        r"(?i)\b(?:(?:down)?loading|restoring|to load) (?:\S+ ){0,3}(?:checkpoint|ckpt|model"
        r"|weights|state|data)", "Loading weights from a.pt", hints="load restoring"),
)
# fmt: on

_CLASS = re.compile(r"((?:[\w<>]+\.)*(_?[A-Z][\w()]*))(?::\s*|$)")
_LONGEST_LOOK = 600
_NUMBER = re.compile(r"[1-9]\d*|0\d+")
compiled = functools.lru_cache(maxsize=None)(re.compile)  # at first use: most rows are never needed


@functools.lru_cache(maxsize=1024)
def signature_of(error: str) -> Signature:
    # Ray lists the things that may have killed a worker, and they are only guesses.
    text = re.sub("To troubleshoot the problem.{0,600}?(?=Worker exit type)", "", error)
    text = re.split("Some common causes|There are some potential", text[:_LONGEST_LOOK])[0]
    named = _CLASS.match(text)
    classes = named.groups() if named else ()
    text = text[named.start(2) :] if named else text
    for row in SIGNATURES:
        if row.classes and any(map(compiled(row.classes).fullmatch, classes)):
            return row
        if row.message and compiled(row.message).search(text):
            return row
    return _UNKNOWN


def notice_of(text: str) -> Optional[Notice]:
    """Lines that differ only in digits mean the same, but an exit code of 0 is no failure."""
    return _notice_of(_NUMBER.sub("1", abridged(text, _LONGEST_LOOK)))


@functools.lru_cache(maxsize=4096)
def _notice_of(text: str) -> Optional[Notice]:
    lower = text.lower()
    for row in NOTICES:
        may_match = not row.hints or any(hint in lower for hint in row.hints.split())
        if may_match and compiled(row.pattern).search(text):
            return row
    return None
