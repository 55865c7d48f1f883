"""What an error's line says: its kind, and whether it is a cause or follows from one."""

import re
from typing import Optional

# An error's role, from the most telling to the least.
ROOT = 0  # it says what went wrong
KILLED = 1  # a process or a node was ended, and this says how but not why
LOST = 2  # Ray noticed that a worker is gone
TIMEOUT = 3  # a collective waited in vain for some rank
PIPE = 4  # a socket or a pipe was closed at its other end
FOLLOWER = 5  # a rank lost its peer, or was told to stop
WRAPPER = 6  # it only points to another error
EXIT = 7  # a launcher says that a process failed, and no more

# The first that matches holds. The patterns are compiled on first use.
_ROLES = {
    WRAPPER: (
        r"(?i)see (?:the )?(?:root cause|stack ?trace|error|traceback|logs?) above"
        r"|see above for|(?:inspect|check) the (?:previous|above) error|due to a previous error"
        r"|failed due to (?:worker|controller) error|Trials did not complete"
        r"|Caught \w+ in (?:DataLoader|replica|pin memory)"
        r"|RayTaskError|error raised in its creation task|_RemoteTraceback|ExceptionGroup: "
        r"|^Error in call to target"
        r"|returned non-zero exit status|CheckpointException ranks"
        r"|UserCodeException|SystemException|TrainingFailedError|EngineDeadError"
        r"|ProcessRaisedException|SubprocessCalledProcessError|RuntimeEnvSetupError"
        r"|WorkerProc (?:initialization )?failed|health check failed\.$"
        r"|Background loop (?:has errored|is stopped)|Deploying application \S+ failed"
    ),
    EXIT: r"ChildFailedError|^SystemExit\b",
    TIMEOUT: (
        r"collective operation timeout|Timed out waiting \d+ ?ms for|monitoredBarrier"
        r"|[Ww]ait timeout after|Socket Timeout|waiting for clients|store based barrier"
        r"|watchdog got stuck|RendezvousTimeoutError|[Ww]atchdog timeout"
        r"|client socket has timed out"
    ),
    FOLLOWER: (
        r"closed by (?:remote )?peer"
        r"|(?:gloo|Dist\w+Error|NCCL).{0,300}(?:reset by peer|Broken pipe)"
        r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
        r"|[Ff]ailed to recv, got 0 bytes|Connection was likely closed|Rendezvous(?:Closed|Conn)"
        r"|SIGTERM|[Ss]ignal:? (?:15\b|Terminated)|code(?::| =)? -15\b|dump signal"
        r"|OwnerDiedError|owner has died|killed by `ray\.kill`|TaskCancelledError|CancelledError$"
    ),
    PIPE: r"Broken ?[Pp]ipe|reset by peer|^EOFError$|ConnectionRefusedError",
    KILLED: (
        r"node has died|marked dead|NodeDiedError|[Rr]aylet (?:died|is terminated)|RayletDied"
        r"|node was terminated|SIGABRT|Aborted(?: \(core dumped\)|$)|SIGKILL|\bKilled(?:\.?$|  )"
        r"|signal:? (?:[69]\b|Killed)|code(?::| =)? -[69]\b"
        r"|without an active exception"
        r"|CANCELLED AT \S+ \*|^KeyboardInterrupt|Out Of Memory$"
    ),
    LOST: (
        r"ActorDiedError|RayActorError|WorkerCrashedError|ActorUnavailableError|ObjectLostError"
        r"|(?:actor|worker) died (?:unexpectedly|or was killed)|worker process has died"
        r"|Worker exit type: "
        r"|actor \w+ is unavailable"
        r"|exited unexpectedly|died unexpectedly|BrokenProcessPool|ProcessExitedException"
    ),
}
_KINDS = {
    "time_limit": r"DUE TO TIME LIMIT",
    "hardware": (
        r"(?i)uncorrectable|\bECC error|fallen off the bus|\bXid\b|GPU is lost|nvlink error"
        r"|hardware (?:error|exception)|cudaErrorContained|GPU requires reset|GPU Hang"
    ),
    "gpu_memory": (
        r"(?i)(?:CUDA|HIP|[GNX]PU|cudaMalloc).{0,30}out of memory|torch\.(?:cuda\.)?OutOfMemory"
        r"|_ALLOC_FAILED|Free memory on device|memory for the cache blocks|KV cache memory"
        r"|stored in KV cache|Failed to CUDA calloc|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEM"
        r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor"
        r"|cupy.{0,20}OutOfMemory|mem.fraction.static"
    ),
    "host_memory": (
        r"(?i)low on memory|memory pressure|oom[-_]kill|out.of.memory|MemoryError|bad_alloc"
        r"|can(?:no|')t allocate memory|ObjectStoreFullError|(?:out of|insufficient) shared memory"
        r"|exceeded (?:job |step )?memory limit"
    ),
    "disk": (
        r"(?i)No space left|quota exceeded|file write failed|OutOfDisk|Input/output error"
        r"|Stale file handle|Read-only file system|unexpected pos \d|File too large"
        r"|transport endpoint (?:is not connected|shutdown)"
    ),
    "node": (
        r"node has died|marked dead|NodeDiedError|[Rr]aylet (?:died|is terminated)|RayletDied"
        r"|node was terminated|NODE FAILURE|Node failure|PREEMPTION|JOB REQUEUE"
    ),
    "environment": (
        r"ModuleNotFoundError|ImportError|No module named|runtime[_ ]env|RuntimeEnv"
        r"|matching distribution|satisfies the requirement|ResolutionImpossible|undefined symbol"
        r"|cannot open shared object|: (?:command )?not found$|can't open file|GLIBC|NVIDIA driver"
        r"|driver version is insufficient|no kernel image|No CUDA GPUs are available"
        r"|not compiled with CUDA|bad interpreter|No solution found|EnvironmentNameNotFound"
    ),
    "exception": r"CUDA error|HIP error",  # NCCL's watchdog is often the first to notice one
    "collective": (
        r"NCCL|\bnccl[A-Z]|[Gg]loo|Dist(?:Backend|Network|Store)Error|Duplicate GPU|Rendezvous"
        r"|NET/IB|\bibv_|monitoredBarrier|store based barrier"
    ),
    "signal": (
        r"\bSIG[A-Z]{3,4}\b|Segmentation fault|Bus error|Illegal instruction|\bKilled\b|Aborted"
        r"|Floating.point exception|(?:by|on|got) signal|code(?::| =)? -\d"
        r"|CANCELLED AT|^KeyboardInterrupt|Memory access fault"
    ),
}
_LONGEST_LOOK = 600


def role_of(line: str) -> int:
    start = _stated(line)
    role = next((role for role, pattern in _ROLES.items() if re.search(pattern, start)), ROOT)
    # A wrapper that quotes a shortage or a broken GPU has said enough.
    if role > KILLED and kind_of(line) in ("gpu_memory", "host_memory", "hardware", "disk"):
        return ROOT
    return role


def kind_of(line: str) -> Optional[str]:
    start = _stated(line)
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, start)), None)


def _stated(line: str) -> str:
    """Without Ray's list of the things that may have killed a worker."""
    return re.split("Some common causes|There are some potential", line[:_LONGEST_LOOK])[0]
