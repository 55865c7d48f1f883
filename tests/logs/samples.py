"""Invented logs, in the shapes that frameworks and launchers print. Causes are model-labelled."""

# A log's lines are long, and are kept whole.
# ruff: noqa: E501, ISC004

LIB = "/opt/env/lib/python3.11/site-packages"
GLOO = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:411"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
WATCHDOG = (
    "[E302 08:44:02.1 ProcessGroupNCCL.cpp:616] [Rank {0}] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=44, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600041 milliseconds\n"
)
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"


def trace(error, *frames):
    """Frames are `function`, in the user's train.py, or `package/file.py:function`."""
    lines = ["Traceback (most recent call last):"]
    for number, frame in enumerate(frames or ("<module>", "main"), 10):
        path, _, function = frame.rpartition(":")
        path = f"{LIB}/{path}" if path else "/srv/train.py"
        lines += [f'  File "{path}", line {number}, in {function}', "    step(batch, loss=1)"]
    return "\n".join([*lines, error, ""])


def under(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def worker(pid, text, name="Worker"):
    return under(f"\x1b[36m({name} pid={pid}, ip=10.0.0.{pid % 10})\x1b[0m ", text)


def rank(number, text):
    return under(f"[rank{number}]: ", text)


def steps(first, last):
    return "".join(f"step {n} loss {1 / (n + 1):.3f}\n" for n in range(first, last))


def chatter(count):
    return "".join(f"uploading part {n} of {count}\n" for n in range(count))


def task_error(pid, error, *frames):
    heading = f"ray::Worker.fit() (pid={pid}, ip=10.0.0.{pid % 10}, actor_id=ab{pid}, repr=<W>)"
    inner = trace(error, *(frames or ("fit",))).partition("\n")[2]
    return trace(f"ray.exceptions.RayTaskError(RuntimeError): {heading}") + inner


def actor_died(pid):
    return trace(
        "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
        f"\tclass_name: Worker\n\tactor_id: ab{pid}\n\tpid: {pid}\n\tip: 10.0.0.{pid % 10}\n"
        "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR "
        "Worker exit detail: Worker unexpectedly exits with a connection error code 2. End of "
        "file. There are some potential root causes. (1) The process is killed by SIGKILL by OOM "
        "killer due to high memory usage. (2) ray stop --force is called."
    )


def avalanche(ranks):
    """One rank runs out of memory, and all the others lose their peer."""
    errors = (OOM if number == ranks // 3 else GLOO for number in range(ranks))
    return "".join(rank(n, trace(error)) for n, error in enumerate(errors)) + child_failed(1)


def child_failed(code):
    return (
        f"E0302 api.py:874] failed (exitcode: {code}) local_rank: 1 (pid: 77) of binary: python\n"
        + trace("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    )


SEGFAULT = (
    "*** SIGSEGV received at time=1772439900 on cpu 37 ***\n"
    "Fatal Python error: Segmentation fault\n\nStack (most recent call first):\n"
    f'  File "{LIB}/decord/video.py", line 7 in read\n  File "/srv/data.py", line 9 in decode\n'
)
ABORT = "*** SIGABRT received at time=1772439900 on cpu 3 ***\nFatal Python error: Aborted\n"
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 42 ON n1 CANCELLED AT 2026-03-02T10:00:00 DUE TO TIME LIMIT ***\n"
)
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch\n"
CAUGHT = trace("ZeroDivisionError: division by zero", "reward", "sympy/core.py:parse")
SRUN = "srun: error: n2: task 3: Exited with exit code 1\nsrun: Terminating StepId=42.0\n"
NODE_DEAD = (
    "(raylet) The node with node id: 4b and address: 10.0.0.7 and node name: a has been marked "
    "dead because the detector has missed too many heartbeats from it.\n"
)
HEAD_GONE = "gcs.h:9: Failed to connect to GCS within 60 seconds. The program will terminate.\n"
START = "INFO worker.py:2016 -- Connected to Ray cluster.\n"

# name: the log, words of its cause, and other fields of the cause
FAILED = {
    "click refuses": ("Usage: a.py [OPTIONS]\n\nError: Missing option '--data'.\n", "Missing option '--data'.", {"kind": "environment"}),
    "typer refuses": ("╭─ Error ───╮\n│ No such option: --lrr    │\n╰───╯\n", "--lrr", {"line": "No such option: --lrr"}),
    "tyro refuses": ("│ Unrecognized options: --lrr │\n│ For full helptext, run a.py --help │\n╰───╯\n", "--lrr", {"kind": "environment"}),
    "absl refuses": ("FATAL Flags parsing error: Unknown command line flag 'lrr'\nPass --helpshort\n", "'lrr'", {"kind": "environment"}),
    "Fire refuses": ("ERROR: Could not consume arg: --lrr\nUsage: a.py 1\n\nFor more, run:\n  a.py 1 --help\n" + SRUN, "--lrr", {"kind": "environment"}),
    "GNU time gives 0 after a signal": ("Command terminated by signal 9\n\tExit status: 0\n", "signal 9", {"kind": "signal"}),
    "a limit on a file's size": ("a.sh: line 9: 12 File size limit exceededpython a.py\n", "File size", {"kind": "disk"}),
    "a limit on CPU time": ("a.sh: line 9: 12 CPU time limit exceeded python a.py\n", "CPU time", {"kind": "signal"}),
    "a signal that nothing handles": ("a.sh: line 9: 12 User defined signal 1   python a.py\n", "signal 1", {"kind": "signal"}),
    "a shell in Chinese kills": ("a.sh: 行 9: 12 已杀死      python a.py\n", "已杀死", {"kind": "signal"}),
    "a shell in Chinese crashes": ("段错误 (核心已转储)\n", "段错误", {"kind": "signal"}),
    "an assertion in C": ("python: a.cpp:12: void f(): Assertion `n > 0' failed.\nAborted (core dumped)\n", "n > 0", {}),
    "a smashed stack": ("*** stack smashing detected ***: terminated\n", "smashing", {}),
    "Faiss has no memory": ("Faiss assertion 'ok' failed at a.cu:12; details: CUDA error 2 out of memory\n", "Faiss", {"kind": "gpu_memory"}),
    "an extension's own check of CUDA": ("CUDA error (a.h:188): no kernel image is available\n", "no kernel", {"kind": "environment"}),
    "bitsandbytes' check of CUDA": ("Error out of memory at line 117 in file /src/ops.cu\n", "line 117", {"kind": "gpu_memory"}),
    "vLLM cannot wake up": ("CUDA Error: out of memory at /a/cumem_allocator.cpp:62\n", "cumem", {"kind": "gpu_memory"}),
    "Qt has no display": ("This application failed to start because no Qt platform plugin could be initialized.\nAborted\n", "no Qt", {"kind": "environment"}),
    "Ray's head is gone": (steps(0, 5) + HEAD_GONE, "GCS", {"kind": "node"}),
    "Ray's head is stopped after a crash": (trace("KeyError: 'y'") + HEAD_GONE, "KeyError", {}),
    "Apptainer cannot mount": ("FATAL:   container creation failed: no /data\n", "no /data", {"kind": "environment"}),
    "Singularity has no room": ("ERROR  : Failed opening a: No space left on device\nABORT  : Retval = 255\n", "No space", {"kind": "disk"}),
    "enroot's log tells why": (under("0: slurmstepd: error: pyxis: ", "printing enroot log file:\n    a: no such mount\n    [ERROR] 98-a.sh exited with return code 1\ncouldn't start container") + SRUN, "no such mount", {"kind": "environment"}),
    "Docker has no GPU": ("docker: Error response from daemon: could not select device driver\n", "device driver", {"kind": "environment"}),
    "srun finds no program": ("slurmstepd: error: execve(): torchrun: No such file or directory\n" + SRUN, "torchrun", {"kind": "environment"}),
    "srun cannot reach a node": ("srun: error: Task launch for StepId=7.0 failed on node n4: Socket timed out\n", "Task launch", {"kind": "node", "node": "n4"}),
    "uv finds no program": ("error: Failed to spawn: `torchrun`\n  Caused by: No such file\n", "torchrun", {"kind": "environment"}),
    "two copies of OpenMP": ("OMP: Error #15: Initializing libiomp5.so\nOMP: Hint Link one\n", "#15", {"kind": "environment"}),
    "MKL lacks a library": ("Intel MKL FATAL ERROR: Cannot load libmkl_def.so.\n", "libmkl", {"kind": "environment"}),
    "cuDNN lacks a library": ("Could not load library libcudnn.so.8. Error: a.so: cannot open shared object file\nAborted (core dumped)\n", "libcudnn", {"kind": "environment"}),
    "OpenMP gets no thread": ("libgomp: Thread creation failed: Resource temporarily unavailable\n", "Thread creation", {}),
    "Rust gets no memory": ("memory allocation of 8000 bytes failed\nAborted (core dumped)\n", "8000 bytes", {"kind": "host_memory"}),
    "MPICH names a signal": ("=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\nYOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)\n", "Killed", {"kind": "signal"}),
    "an error before MPI's abort": ("ERROR: the mesh is empty\nMPI_ABORT was invoked on rank 2 in communicator A\n", "mesh is empty", {}),
    "an error before conda's word": ("ERROR: the mesh is empty\nERROR main_run: `conda run python a.py` failed. (See above for error)\n", "mesh is empty", {}),
    "an error before torchrun's signals": ("ERROR: the mesh is empty\n" + "W0302 api.py:9] Sending process 7 closing signal SIGTERM\n" * 3 + child_failed(1), "mesh is empty", {}),
    "a package lacks since conda failed": ("EnvironmentNameNotFound: no rl\n" + trace("ModuleNotFoundError: No module named 'ray'"), "'ray'", {"note": "it had also logged: EnvironmentNameNotFound: no rl"}),
    "a bug after conda failed": ("EnvironmentNameNotFound: no rl\n" + trace("KeyError: 'y'"), "KeyError", {"note": None}),
    "a script prints only the message": (steps(0, 5) + "Training failed: CUDA out of memory\n", "CUDA out of", {"kind": "gpu_memory"}),
    "a script prints the message first": (steps(0, 5) + "Training failed: 'y'\n" + trace("KeyError: 'y'"), "KeyError", {"frame": "main (train.py:11)"}),
    "a script prints the message last": (trace("KeyError: 'y'", "main") + "Training failed: 'y'\n", "KeyError", {"frame": "main (train.py:10)"}),
    "a script prints the message, and stops Ray": ("Training failed: no data\n" + "INFO scripts.py:9 -- 1/1 stopped.\n" * 4, "no data", {}),
    "a script logs that it was aborted": (steps(0, 5) + "ERROR: Run aborted: can't allocate memory\nBye\n", "aborted", {"kind": "host_memory"}),
    "a script gives up on NaN": (steps(0, 5) + "Loss is nan, stopping training\n", "Loss is nan", {}),
    "Keras gives up on NaN": (steps(0, 5) + "Batch 3: Invalid loss, terminating training\n", "Invalid loss", {}),
    "an actor's class cannot be imported": (task_error(52, "RuntimeError: The actor with name A failed to import on the worker. This may be because:") + "\n" + task_error(52, "OSError: no manager").partition("RuntimeError): ")[2], "no manager", {"pid": 52}),
    "a thread's error, and a script that says done": (trace("ValueError: NaN", "threading.py:run", "score") + trace("RuntimeError: Exception in ServerApp thread") + "Job 7 finished with exit code 0\n", "ValueError", {}),
    "an actor crashes in Ray's own code": (steps(0, 5) + worker(52, SEGFAULT.replace("\n", "\n    @  0x1555  1152  ray::core::CoreWorker::Put()\n", 1)), "Segmentation fault", {"pid": 52}),
    "a rank dies again after its launcher gave up": (rank(0, trace("KeyError: 'x'")) + rank(1, trace("KeyError: 'x'")) + child_failed(1) + rank(1, trace("IndexError: y")), "IndexError", {"rank": 1}),
    "another node's rank dies after this one's launcher gave up": (rank(0, trace("KeyError: 'x'")) + child_failed(1) + rank(8, trace("IndexError: y")), "KeyError", {"rank": 0}),
    "the next launch lacks what the first was to make": (rank(0, trace("KeyError: 'x'")) + child_failed(1) + rank(0, trace("FileNotFoundError: 'a.pt'")), "KeyError", {"rank": 0}),
    "a kernel's own assertion": ("Loss.cu:9: f: block: [0,0,0], thread: [1,0,0] Assertion `p <= one` failed.\n" + trace("RuntimeError: CUDA error: device-side assert triggered"), "device-side", {"note": "a kernel said: Assertion `p <= one` failed"}),
    "a kernel's error after the training": (steps(0, 5) + "Training complete.\n" + trace("RuntimeError: CUDA error: an illegal memory access was encountered"), "illegal", {"note": "after its last step it had logged: Training complete."}),
    "Ray cannot unpickle a worker's error": (trace("TypeError: APIError.__init__() takes 1 positional argument", "ray/exceptions.py:from_ray_exception") + trace("ray.exceptions.RaySystemError: System error: Failed to unpickle serialized exception"), "APIError", {}),
    "a kill for memory after the training": (steps(0, 5) + "Training complete.\nwandb: Synced 5 files\n" + OOM_KILL, "oom_kill", {"note": "after its last step it had logged: Training complete."}),
    "glog's fatal line": ("F1127 07:32:12.8  11  13 transport.cc:334] IOError: Socket closed\n" + ABORT, "Socket closed", {}),
    "libc++'s last words": ("libc++abi: terminating due to uncaught exception of type std::out_of_range: at\n" + ABORT, "out_of_range", {}),
    "Flower's server thread": ("Exception in thread Thread-1:\n" + trace("KeyError: 'y'", "threading.py:run", "fit") + trace("RuntimeError: Exception in ServerApp thread"), "KeyError", {"frame": "fit (train.py:11)"}),
    "a newer CUDA than the driver's": (trace("RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."), "PTX", {"kind": "environment"}),
    "torch.save cannot write": (trace("RuntimeError: basic_ios::clear: iostream error"), "iostream", {"kind": "disk"}),
    "a crash after the training": (steps(0, 5) + "Training complete.\n" + trace("KeyError: 'y'"), "KeyError", {"note": "after its last step it had logged: Training complete."}),
    "a crash in a second training": (steps(0, 5) + "Training complete.\n" + steps(5, 9) + trace("KeyError: 'y'"), "KeyError", {"note": None}),
    "an actor builds an object of another class": (
        'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nray.exceptions.RayTaskError(KeyError): ray::Worker.__init__() (pid=7, ip=10.0.0.1)\n  File "a.py", line 4, in __init__\n  File "env.py", line 9, in __init__\nKeyError: 1\n',
        "KeyError", {"frame": "__init__ (env.py:9)"},
    ),
    "only the first line of NCCL's error has the rank": (
        "".join(f"[rank{n}]:[E] NCCL watchdog thread terminated with exception: NCCL error: remote process exited\nncclRemoteError: A call failed.\nLast error:\nNET/IB : Got completion from peer 10.0.0.{n} with error 5\n" for n in (2, 3)) + ABORT,
        "NET/IB", {"rank": 2, "same_error": 1, "followers": None},
    ),
    "each rank runs out of memory": ("".join(rank(n, trace(f"torch.OutOfMemoryError: CUDA out of memory. GPU {n} has {free} free")) for n, free in enumerate(("2 GiB", "9 MiB"))), "GPU 0", {"same_error": 1}),
    "dash cannot find Slurm's command": ("/var/spool/job7/slurm_script: 5: torchrun: not found\n", "torchrun: not found", {"kind": "environment"}),
    "Ray's handler names a native exception": ("[E 7 8] logging.cc:97: Unhandled exception: St12system_error. what(): Resource temporarily unavailable\n" + chatter(40) + ABORT, "temporarily unavailable", {"advice": "start fewer threads and workers, or raise the limit on processes (ulimit -u)"}),
    "a sweep's error cannot be saved": (task_error(52, "KeyError: 'y'", "fit") + "ERROR tune.py:9 -- Trials did not complete: [a_0]\n" + trace("_pickle.PicklingError: Can't pickle <class 'types.RayTaskError(KeyError)'>"), "KeyError: 'y'", {}),
    "a crash for want of memory": ("run.sh: line 4:  81 Bus error     python a.py\n" + OOM_KILL, "oom_kill", {"kind": "host_memory"}),
    "an error beside a kill for memory": (rank(1, trace("KeyError: 'y'")) + OOM_KILL, "KeyError", {"note": "it had also logged: Detected 1 oom_kill event in StepId=7.batch"}),
    "a rank raises after its peers": (
        steps(0, 9) + rank(0, trace(GLOO)) + rank(1, trace(GLOO)) + rank(2, trace("KeyError: 'y'")) + child_failed(1),
        "KeyError: 'y'", {"rank": 2, "followers": 2, "frame": "main (train.py:11)"},
    ),
    "the last of several commands that are missing": ("bash: ./a.sh: No such file or directory\nup to date\nbash: ./a.sh: No such file or directory\n", "No such file", {"kind": "environment"}),
    "an actor whose class was made in a function": (actor_died(7).replace("name: Worker", "name: make.<locals>.Worker"), "died", {"actor": "Worker"}),
    "two ranks abort at once": ("terminate called after throwing an instance of 'c10::DistBackendError'\n" * 2 + "  what():  NCCL error: remote process exited\n", "remote process exited", {"kind": "collective"}),
    "most trials have one error": ("".join(worker(n, trace("KeyError: 'y'", "fit")) for n in range(1, 9)) + worker(52, SEGFAULT) + "ERROR tune.py:9 -- Trials did not complete: [a_0]\n", "KeyError", {}),
    "a redirect comes before the refusal": (trace("urllib.error.HTTPError: HTTP Error 302: Found", "urllib/request.py:open") + DURING + trace("urllib.error.HTTPError: HTTP Error 403: Forbidden", "<module>", "urllib/request.py:open"), "403", {}),
    "ranks' lines are shuffled": (
        "".join(map("".join, zip(*(rank(n, trace(e)).splitlines(True) for n, e in enumerate([GLOO, OOM, GLOO]))))),
        "CUDA out of memory", {"rank": 1, "kind": "gpu_memory", "followers": 2},
    ),
    "unlabelled ranks are shuffled": (
        "".join(map("".join, zip(*(trace(e).splitlines(True) for e in [GLOO, OOM, GLOO])))) + SRUN,
        "CUDA out of memory", {},
    ),
    "other ranks step on until the launcher stops them": (
        trace("KeyError: 'y'") + steps(5, 12) + child_failed(1), "KeyError", {},
    ),
    "srun labels": (
        under(" 0: ", steps(0, 5)) + under(" 3: ", trace("OSError: [Errno 122] Disk quota exceeded")) + under(" 0: ", trace(GLOO)) + SRUN,
        "quota", {"rank": 3, "kind": "disk", "followers": 1},
    ),
    "pdsh labels": (
        under("node1: ", rank(0, trace(GLOO))) + under("node2: ", rank(9, trace("IndexError: 5 of 4")))
        + "node2: [ERROR] [launch.py:325:sigkill_handler] ['python'] exits with return code = 1\n",
        "IndexError", {"rank": 9},
    ),
    "time stamps before each line": (
        under("2026-03-02T10:00:01.123Z ", steps(0, 4) + trace("TypeError: no len()")), "TypeError", {},
    ),
    "a victim's clean-up fails too": (
        rank(0, trace(GLOO) + DURING + trace("AttributeError: no writer")) + rank(1, trace("KeyError: 'y'")),
        "KeyError", {"rank": 1},
    ),
    "a library translates its own error": (
        trace("KeyError: 'qwen9'", "transformers/auto.py:get") + DURING
        + trace("ValueError: model type `qwen9` is not recognized", "<module>", "transformers/auto.py:load"),
        "is not recognized", {"frame": "<module> (train.py:10)"},
    ),
    "the user wraps an error": (
        trace("FileNotFoundError: a.json", "read") + BECAUSE + trace("RuntimeError: step failed"),
        "FileNotFoundError", {"frame": "read (train.py:10)"},
    ),
    "a loader's worker is killed": (
        trace("_queue.Empty", "torch/loader.py:get") + DURING
        + trace("RuntimeError: DataLoader worker (pid 91) is killed by signal: Killed. ", "torch/s.py:h")
        + BECAUSE + trace("RuntimeError: DataLoader worker (pid(s) 91) exited unexpectedly"),
        "killed by signal", {"kind": "signal"},
    ),
    "Slurm explains the kill": (
        trace("RuntimeError: DataLoader worker (pid 91) is killed by signal: Killed. ")
        + "slurmstepd: error: Detected 1 oom_kill event in StepId=42.0. Some of the step tasks have been OOM Killed.\n"
        + "srun: error: n2: task 3: Out Of Memory\n",
        "oom_kill", {"kind": "host_memory"},
    ),
    "shared memory is full": (
        trace("RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory."),
        "Bus error", {"kind": "host_memory"},
    ),
    "the time limit, and a handler's error": (
        steps(0, 9) + TIME_LIMIT + steps(9, 15) + trace("RuntimeError: cannot save now"),
        "TIME LIMIT", {"kind": "time_limit"},
    ),
    "the time limit after a caught error": (CAUGHT + TIME_LIMIT, "TIME LIMIT", {}),
    "a rank died, and the job hung to its limit": (
        rank(3, trace("KeyError: 'y'")) + TIME_LIMIT, "KeyError", {"rank": 3},
    ),
    "preemption": (TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION"), "PREEMPTION", {"kind": "node"}),
    "a node fails under Slurm": (
        rank(0, trace(GLOO)) + "srun: error: Node failure on n7\n", "Node failure", {"kind": "node"},
    ),
    "scancel": (TIME_LIMIT.replace(" DUE TO TIME LIMIT", ""), "CANCELLED", {"kind": "signal"}),
    "srun cancels the step after a segfault": (
        "slurmstepd: error: *** STEP 42.0 ON n1 CANCELLED AT 2026-03-02T10:00:00 ***\n"
        "srun: error: n2: task 3: Segmentation fault (core dumped)\nsrun: error: n1: tasks 0-2: Terminated\n",
        "Segmentation", {"kind": "signal", "node": "n2", "rank": 3},
    ),
    "one rank is missing from a timeout": (
        "".join(rank(n, WATCHDOG.format(n) + ABORT) for n in (0, 1, 3)) + child_failed(-6),
        "collective operation timeout", {"rank": 2, "kind": "collective", "followers": 3},
    ),
    "all ranks time out": (
        "".join(rank(n, WATCHDOG.format(n)) for n in range(4)) + child_failed(-6),
        "collective operation timeout", {"rank": None},
    ),
    "an error long before the timeouts": (
        rank(2, trace(OOM)) + "".join(rank(n, WATCHDOG.format(n)) for n in (0, 1)) + child_failed(-6),
        "CUDA out of memory", {"rank": 2, "followers": 2},
    ),
    "the watchdog finds a broken GPU": (
        "[rank4]:[E302 ProcessGroupNCCL.cpp:1515] [PG 0 Rank 4] Process group watchdog thread terminated with exception: CUDA error: uncorrectable NVLink error detected\n"
        + rank(0, WATCHDOG.format(0)) + child_failed(-6),
        "NVLink", {"rank": 4, "kind": "hardware"},
    ),
    "NCCL runs out of GPU memory": (
        rank(1, trace("torch.distributed.DistBackendError: NCCL error in: a.cpp:3, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'")),
        "out of memory", {"kind": "gpu_memory"},
    ),
    "NCCL's victims": (
        rank(0, trace("torch.distributed.DistBackendError: NCCL error in: a.cpp:3, unhandled system error\nncclSystemError: System call failed.\nLast error:\nsocketProgress: Connection closed by remote peer n2<4>"))
        + rank(5, trace("AssertionError: found NaN in local grad norm")),
        "found NaN", {"rank": 5},
    ),
    "an empty Last error": (
        trace("torch.distributed.DistBackendError: NCCL error in: a.cpp:3, internal error\nLast error:\n") + "wandb: Synced 5 files\n",
        "NCCL error", {"kind": "collective"},
    ),
    "an InfiniBand error": (
        rank(3, trace("torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error\nLast error:\nNET/IB : Got completion from peer 10.0.0.3<4> with error 12, opcode 0")),
        "NET/IB", {"kind": "collective"},
    ),
    "a segfault, then other workers' steps": (
        worker(52, SEGFAULT) + worker(51, steps(0, 2000)) + actor_died(52),
        "Segmentation fault", {"pid": 52, "frame": "decode (data.py:9)", "kind": "signal"},
    ),
    "the driver hears from a victim": (
        worker(52, SEGFAULT) + task_error(51, GLOO), "Segmentation fault", {"pid": 52, "followers": 1},
    ),
    "an unhandled error of another rank": (
        task_error(51, GLOO) + "ERROR worker.py:4 -- Unhandled error (suppress with 'RAY_IGNORE_UNHANDLED_ERRORS=1'): "
        + task_error(52, OOM).partition("(RuntimeError): ")[2],
        "CUDA out of memory", {"pid": 52},
    ),
    "a silent death beside a caught error": (
        worker(53, CAUGHT) + actor_died(52), "Worker died", {"pid": 52, "kind": None},
    ),
    "a restarted worker's crash is not the last": (
        worker(53, SEGFAULT) + worker(51, steps(0, 9)) + actor_died(52), "Worker died", {"pid": 52},
    ),
    "another job's memory kill": (
        "(raylet, ip=10.0.0.7) [E 1 1] (raylet) node_manager.cc:3: 1 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed due to other reasons at node (ID: 4e, IP: 10.0.0.7)\n"
        + actor_died(52), "Worker died", {"pid": 52},
    ),
    "caught errors, then the real one": (
        worker(53, CAUGHT * 40) + task_error(52, "KeyError: 'y'") + worker(53, CAUGHT * 40),
        "KeyError", {"pid": 52, "frame": "Worker.fit (train.py:10)"},
    ),
    "2,000 lines follow": (trace("KeyError: 'y'") + chatter(2000), "KeyError", {}),
    "workers' steps follow": (trace("KeyError: 'y'") + worker(51, steps(0, 2000)), "KeyError", {}),
    "errors at exit": (
        trace("KeyError: 'y'") + "Exception ignored in atexit callback: <function teardown>\n"
        + trace("BrokenPipeError: [Errno 32] Broken pipe", "wandb/sock.py:send")
        + "terminate called without an active exception\nAborted (core dumped)\n",
        "KeyError", {},
    ),
    "a probe fails first": (
        trace("ModuleNotFoundError: No module named 'apex'", "<module>") + "starting\n" + trace(OOM),
        "CUDA out of memory", {},
    ),
    "a requeued job fails anew": (
        rank(1, trace(OOM)) + TIME_LIMIT + "Resuming from checkpoint 9\n" + steps(9, 20) + rank(0, trace("KeyError: 'y'")),
        "KeyError", {},
    ),
    "an exception of the user's own": (trace("kestrel.data.BadShard: 7"), "BadShard: 7", {}),
    "a console script": (trace("KeyError: 'y'").replace("/srv/train.py", "/env/bin/fit"), "KeyError", {"frame": None}),
    "Ray quotes a dead worker's traceback": (
        "(raylet) A worker died or was killed. Worker PID: 52 Worker exit detail: It exits. " + trace("ImportError: a.so: undefined symbol: f", "load")
        + trace("AssertionError: rank 0 did not register within 9 s"), "undefined symbol", {},
    ),
    "an actor does not answer": (
        trace("ray.exceptions.ActorUnavailableError: The actor ab is unavailable: keepalive watchdog timeout"), "unavailable", {"kind": None},
    ),
    "every rank raises": ("".join(rank(n, trace("KeyError: 'y'")) for n in range(4)), "KeyError", {"rank": 0, "same_error": 3}),
    "old Tune's wrapper": (
        task_error(5, "ray.tune.error.TuneError: Trial raised an exception. Traceback:") + task_error(5, "KeyError: 'y'").partition("Error): ")[2], "KeyError", {},
    ),
    "an engine's workers cannot start": (
        worker(51, trace(OOM, "load")) + worker(52, trace("Exception: WorkerProc initialization failed", "vllm/a.py:wait")), "CUDA out of memory", {},
    ),
    "a launcher's banner is flushed at exit": (
        steps(0, 5) + trace("KeyError: 'y'") + "****\nSetting OMP_NUM_THREADS environment variable to 1\n****\n", "KeyError", {},
    ),
    "a trial's own traceback, and other trials' steps": (
        worker(52, trace(OOM, "fit")) + worker(53, steps(0, 9)) + trace("ray.tune.error.TuneError: ('Trials did not complete', [t_1])"), "CUDA out of memory", {},
    ),
    "a script fails long after an earlier launch's rank": (rank(0, trace(OOM)) + chatter(1100) + trace("KeyError: 'y'"), "KeyError", {}),
    "a plain name": (trace("Diverged: loss is nan"), "Diverged", {}),
    "no message": (trace("AssertionError") + "wandb: Run summary:\n", "AssertionError", {}),
    "the message is on the next line": (
        trace("RuntimeError: Error(s) in loading state_dict for Llama:\n\tMissing key(s): lm_head"),
        "Missing key", {},
    ),
    "the message starts on the next line": (
        trace("ImportError: \nAutoModel requires the PyTorch library"), "requires the PyTorch", {"kind": "environment"},
    ),
    "a bar runs into the traceback": (
        "\r 12%|#  | 12/100 [00:01<00:09, 9it/s, loss=2]" + trace("KeyError: 'y'"), "KeyError", {},
    ),
    "Train's snippets": (
        trace("ray.train.WorkerGroupError: Training failed due to worker errors:")
        + "[Rank 0,1,3 Error Snippet]:\n" + trace(GLOO, "loop") + "[Rank 2 Error Snippet]:\n" + trace("KeyError: 'y'", "loop"),
        "KeyError", {"rank": 2, "followers": 3},
    ),
    "Train loses a worker": (
        worker(9, "- (ip=10.0.0.2, pid=52) world_rank=2, local_rank=0", "TrainController") + worker(52, SEGFAULT)
        + trace("ray.train.WorkerGroupError: Training failed due to worker errors:")
        + "[Rank 2 Error Snippet]:\nA worker health check failed.\nWorker info: Worker(\n" + actor_died(52).partition("ActorDiedError: ")[2],
        "Segmentation", {"rank": 2, "pid": 52},
    ),
    "Tune's trial": (
        "ERROR tune_controller.py:1331 -- Trial task failed for trial t_1\n" + task_error(52, OOM).replace("<module>", "resolve")
        + chatter(300) + trace("ray.tune.error.TuneError: ('Trials did not complete', [t_1])"),
        "CUDA out of memory", {},
    ),
    "SGLang's scheduler": (
        "[2026-03-02 10:00:01 TP1] Scheduler hit an exception: " + trace("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "sglang/s.py:run")
        + "[2026-03-02 10:00:01] Received sigquit from a child process. It usually means the child failed.\nrun.sh: line 4:  81 Killed     python -m sglang\n",
        "Not enough memory", {"kind": "gpu_memory"},
    ),
    "vLLM's engine": (
        under("(EngineCore_0 pid=90) ERROR 03-02 08:16:40 [core.py:700] ", trace(OOM, "vllm/core.py:run"))
        + trace("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above) for the root cause."),
        "CUDA out of memory", {},
    ),
    "accelerate": (
        trace("KeyError: 'y'") + trace("subprocess.CalledProcessError: Command '['python', 'train.py']' returned non-zero exit status 1.", "<module>", "accelerate/launch.py:run"),
        "KeyError", {},
    ),
    "a command of the user's fails": (
        trace("subprocess.CalledProcessError: Command 'tar' returned non-zero exit status 2."), "tar", {},
    ),
    "a download is reset": (
        rank(0, trace(GLOO)) + rank(2, trace("ConnectionResetError: [Errno 104] Connection reset by peer")),
        "ConnectionResetError", {"rank": 2},
    ),
    "JAX": (
        trace("jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."),
        "RESOURCE_EXHAUSTED", {"kind": "gpu_memory"},
    ),
    "ROCm": (
        "Memory access fault by GPU node-2 on address 0x7f. Reason: Page not present.\nAborted (core dumped)\n",
        "Memory access fault", {},
    ),
    "C++ cannot allocate": (
        worker(52, "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc\n" + ABORT) + actor_died(52),
        "bad_alloc", {"kind": "host_memory"},
    ),
    "MPI": (
        "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 9 (Killed).\n",
        "signal 9", {"rank": 3, "node": "n2"},
    ),
    "no such program": ("+ set -e\nrun.sh: line 9: torchrun: command not found\n", "not found", {"kind": "environment"}),
    "no such script": ("python: can't open file '/srv/t.py': [Errno 2] No such file or directory\n", "can't open", {}),
    "rich's traceback": (
        "╭──────── Traceback (most recent call last) ────────╮\n│ /srv/train.py:9 in <module>                       │\n"
        + "│    8 │   x = 1                                    │\n" * 30 + "│ /srv/train.py:4 in main                           │\n╰───────────────────────────────────────────────────╯\nKeyError: 'y'\n",
        "KeyError", {"frame": "main (train.py:4)"},
    ),
    "a message that is a traceback": (
        trace("RuntimeError: the worker failed: ").rstrip("\n") + trace("KeyError: 'y'", "work"), "KeyError", {},
    ),
    "a warning just before": (
        "x.py:1: UserWarning: slow\n  warnings.warn(\nRetrying (5 of 5)\n" + trace("KeyError: 'y'"), "KeyError", {},
    ),
    "numbered chatter follows": (
        trace("KeyError: 'y'") + "".join(f"cleanup step {n}\n" for n in range(2000)), "KeyError", {},
    ),
    "a node dies under a collective": (
        NODE_DEAD + task_error(51, GLOO), "marked dead", {"kind": "node", "node": "10.0.0.7"},
    ),
    "logged by the script's own handler": (
        steps(0, 5) + "ERROR training failed\n" + trace("KeyError: 'y'", "main", "fit"), "KeyError", {},
    ),
    "an assertion, and a clean-up that fails": (
        trace("AssertionError", "check") + DURING + trace("OSError: closed file"), "AssertionError", {},
    ),
    "a task's worker crashes": (
        worker(52, SEGFAULT, "decode") + worker(51, steps(0, 9))
        + "(raylet) A worker died or was killed while executing a task by an unexpected system error. Worker IP address: 10.0.0.2 Worker port: 1 Worker PID: 52 Worker exit type: SYSTEM_ERROR\n"
        + trace("ray.exceptions.WorkerCrashedError: The worker died unexpectedly while executing this task."),
        "Segmentation", {"pid": 52},
    ),
    "Lightning's child is killed": (
        rank(0, trace(GLOO)) + "[rank: 2] Child process with PID 9 terminated with code -9. Forcefully terminating all other processes\n",
        "SIGKILL", {"rank": 2},
    ),
    "a spawned rank crashes": (
        trace("torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGSEGV"),
        "SIGSEGV", {"rank": 1, "kind": "signal"},
    ),
    "the port is taken": (
        rank(1, trace("torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined."))
        + rank(0, trace("torch.distributed.DistNetworkError: The server socket has failed to listen. EADDRINUSE")),
        "EADDRINUSE", {"rank": 0, "kind": "collective"},
    ),
    "torchrun quotes the error": (
        child_failed(1) + "Root Cause (first observed failure):\n[0]:\n  host      : n2\n  rank      : 9 (local_rank: 1)\n  exitcode  : 1 (pid: 77)\n"
        + "  traceback : " + under("  ", trace("KeyError: 'y'", "torch/errors.py:wrapper", "main")).lstrip(),
        "KeyError", {},
    ),
    "torchrun and the rank both tell": (
        rank(9, trace("KeyError: 'y'")) + child_failed(1)
        + "Root Cause (first observed failure):\n[0]:\n  host      : n2\n  rank      : 9 (local_rank: 1)\n  exitcode  : 1 (pid: 77)\n",
        "KeyError", {"rank": 9, "node": "n2", "pid": 77},
    ),
    "a distributed checkpoint": (
        rank(0, trace("torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([3])")
        + trace("OSError: [Errno 28] No space left on device", "torch/fs.py:write").replace("last):", "last): (RANK 3)")),
        "No space", {"kind": "disk"},
    ),
    "Ray Data's wrapper": (
        trace("ValueError: bad row", "parse") + BECAUSE + trace("ray.exceptions.UserCodeException: UDF failed to process a data block.")
        + BECAUSE + trace("ray.data.exceptions.SystemException"), "bad row", {"frame": "parse (train.py:10)"},
    ),
    "an import that transformers wraps": (
        trace("ImportError: flash.so: undefined symbol: _ZN3c10", "flash_attn/a.py:<module>") + BECAUSE
        + trace("RuntimeError: Failed to import transformers.models.llama because of the following error (look up to see its traceback):\nflash.so: undefined symbol: _ZN3c10"),
        "undefined symbol", {"kind": "environment"},
    ),
    "one rank is behind": (
        "".join(rank(n, WATCHDOG.format(n) + f"[PG 0 Rank {n}] last enqueued work: 44, last completed work: 43\n") for n in (0, 1, 2))
        + rank(3, "[PG 0 Rank 3] Received a dump signal due to a collective timeout from rank 0. Last enqueued NCCL work: 43, last completed NCCL work: 43.\n") + child_failed(-6),
        "collective operation timeout", {"rank": 3},
    ),
    "a rank is killed, and the others time out": (
        "srun: error: n2: task 3: Killed\n" + rank(0, WATCHDOG.format(0)), "Killed", {"rank": 3},
    ),
    "a device-side assertion": (
        "../Indexing.cu:1255: indexSelect: block: [1,0,0], thread: [9,0,0] Assertion `srcIndex < size` failed.\n" * 500
        + rank(1, trace("RuntimeError: CUDA error: device-side assert triggered"))
        + "[rank1]:[E302 a.cpp:1] [Rank 1] Process group watchdog thread terminated with exception: CUDA error: device-side assert triggered\n" + child_failed(-6),
        "device-side assert", {"rank": 1, "frame": "main (train.py:11)"},
    ),
    "a worker's prefix runs into a traceback": (
        trace("KeyError: 'y'").replace("main\n", "main\n" + worker(51, steps(0, 30) + CAUGHT)), "KeyError", {},
    ),
    "one worker is told to stop": (
        worker(52, "*** SIGTERM received at time=1772439900 on cpu 3 ***") + actor_died(52), "SIGTERM", {"pid": 52},
    ),
    "OpenCV's class looks like a host": (trace("cv2.error: (-215) !_src.empty()"), "cv2.error: (-215)", {"frame": "main (train.py:11)"}),
    "TorchScript's wrapper": (
        trace("RuntimeError: The following operation failed in the TorchScript interpreter.")
        + trace(OOM, "forward").replace("Traceback", "Traceback of TorchScript"), "CUDA out of memory", {"kind": "gpu_memory"},
    ),
    "a spawned rank logs its error and exits": (
        "ERROR - the sizes must match\n" + trace("torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with exit code 1"),
        "the sizes must match", {},
    ),
    "a child is cut off as it starts": (
        trace("KeyError: 'y'") + trace("_pickle.UnpicklingError: pickle data was truncated"), "KeyError", {},
    ),
    "a secret in the error": (trace("OSError: HF_TOKEN=hf_abcdefghijkl was refused"), "HF_TOKEN=***", {}),
}  # fmt: skip

SURVIVED = {
    "a warning that something failed": steps(0, 5) + "WARNING: compiled training failed: no backend\n",
    "a count of failures": steps(0, 5) + "Training failed: 0\n",
    "a sweep goes on after NaN": "Batch 3: Invalid loss, terminating training\n" + chatter(4),
    "a script goes on without a container": "docker: Error response from daemon: Conflict\n" + chatter(4),
    "a script goes on without a tool": "error: Failed to spawn: `ruff`\n" + chatter(4),
    "a sandbox's limit": "CPU time limit exceeded\nreward: 0\n",
    "another job fails": "Eval job 3 failed with exit code 1\n",
    "Ray's head is stopped after the work": steps(0, 5) + "Training finished.\n" + HEAD_GONE,
    "a tool of an agent refuses": steps(0, 5) + worker(52, "Error: No such option: --lrr\n" + chatter(9)),
    "an attempt fails, and the next makes steps": "Training failed: no port\n" + steps(0, 5),
    "a batch with NaN is skipped": steps(0, 5) + "Loss is nan, skipping this batch\n",
    "a container warns": "WARNING: underlay of /a required more than 50 bind mounts\nINFO:    Converting SIF file\n",
    "conda fails, and the job runs anyway": "EnvironmentNameNotFound: no rl\n" + steps(0, 5),
    "a command fails before the driver starts": trace("OSError: no Ray") + "INFO worker.py:2 -- Connecting to existing Ray cluster\n" + worker(52, chatter(150)),
    "a server starts at the second attempt": trace("OSError: no room") + 'INFO: Application startup complete.\nINFO: ::1:9 - "POST /v1/chat HTTP/1.1" 200 OK\n',
    "a helper thread of multiprocessing loses its peer": trace("ConnectionResetError: reset", "multiprocessing/resource_sharer.py:_serve"),
    "steps": steps(0, 50),
    "an actor crashes as Ray ends it": steps(0, 5) + worker(52, SEGFAULT.replace("\n", "\n    @  0x1555  1152  ray::core::CoreWorker::ForceExit()\n", 1)),
    "a caught error": steps(0, 5) + CAUGHT + steps(5, 9),
    "a caught error, and other work": steps(0, 5) + CAUGHT + chatter(5),
    "caught at the top level": steps(0, 5) + trace(OOM) + steps(5, 9),
    "caught at the top level, and then a bar": trace(OOM) + "".join(f"\r {n}%|#| {n}/100 [00:0{n}<00:50, 2it/s]" for n in range(9)),
    "a retry": "WARNING upload failed, retrying\n" + trace("TimeoutError: timed out", "upload"),
    "a retry that is told afterwards": trace("TimeoutError: timed out") + "Retrying in 5 s\n" + chatter(9),
    "a good end": trace("OSError: no wandb") + chatter(9) + "Training completed.\n",
    "an error at exit": steps(0, 5) + "Exception ignored in: <function a>\n" + trace("TypeError: x", "__del__"),
    "a worker was replaced": worker(52, SEGFAULT) + worker(53, steps(0, 9)),
    "a task was retried": worker(52, SEGFAULT) + worker(53, chatter(9)),
    "Train restarted its workers": worker(9, task_error(52, OOM)) + worker(53, steps(0, 9)),
    "torchrun restarted its ranks": rank(1, trace(OOM)) + "Worker group FAILED. 2/3 attempts left; will restart worker group\n" + steps(0, 9),
    "a requeue": steps(0, 9) + TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION") + START + steps(9, 19),
    "a requeue that says nothing": steps(0, 9) + TIME_LIMIT + chatter(5) + steps(5, 30),
    "another job's node": steps(0, 5) + NODE_DEAD,
    "words of errors": "config: on_error=skip oom_retries=3\nerror_rate: 0.1\nKilled 3 stale jobs\nAborted 2 requests\nValueError: in a model's answer\n",
    "a model's answer holds a traceback": worker(52, "response:\n" + trace("NameError: x")),
    "a package prints what it caught at import": "Could not load the native library\n" + trace("AttributeError: no split", "bitsandbytes/cextension.py:<module>") + chatter(5),
    "the logging module lists its caller": "--- Logging error ---\n" + trace("TypeError: not all arguments converted", "emit") + "Call stack:\n" + trace("Message: 'use a dataset'").partition("\n")[2],
    "a harmless shell error": "run.sh: line 2: module: command not found\nloading the model\n",
}  # fmt: skip
