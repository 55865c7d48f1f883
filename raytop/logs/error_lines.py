"""The kinds of lines that report an error without a Python traceback."""

import re
from typing import NamedTuple, Optional, Tuple

from raytop.logs.error_kinds import EXIT, KILLED, ROOT

# How much a report proves.
HANDLED = 0  # the program says that it went on
LOGGED = 1  # it may have been caught and printed
RAISED = 2  # it ended a task, though the caller may have caught it
OUTERMOST = 3  # it reached a script's top level, where few programs catch errors
DIED = 4  # a process has ended


class Form(NamedTuple):
    words: str  # looked for first, since that is many times quicker than the pattern
    pattern: str  # its first group is the error's line
    proof: int
    role: Optional[int] = None  # where the line's own words do not tell
    kind: Optional[str] = None
    of_another: bool = False  # the writer speaks of another process


_SHELL = r"^(?:\S{1,200}: line \d+|\S{0,40}sh(?:: \d+)?): "
_SIGNALS = r"(?:Killed|Segmentation fault|Bus error|Illegal instruction|Aborted|Floating point exc)"
_FORMS = (
    # Slurm
    Form("CANCELLED AT", r"(\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT .*)", DIED),
    Form("oom", r"(Detected \d+ oom[-_]kill event.*)", DIED, ROOT, of_another=True),
    Form("memory limit", r"error: (.{0,40}[Ee]xceeded (?:job |step )?memory limit.*)", DIED, ROOT),
    Form("srun: error: ", r"^srun: error: (Node failure on .*)", DIED, ROOT, of_another=True),
    Form("srun: error: ", r"^srun: error: (Unable to .*)", LOGGED),
    Form("srun: error: ", r"^(srun: error: \S+ tasks? \S+ (?:Exited|Term).*)", DIED, EXIT),
    Form("srun: error: ", r"^(srun: error: \S+ tasks? .*)", DIED, KILLED, of_another=True),
    # Native crashes
    Form("*** SIG", r"\*\*\* (SIG[A-Z]+ received)", DIED),
    Form("Fatal Python", r"(Fatal Python error: .*)", DIED),
    Form("terminate called", r"(terminate called (?:after|without) .*)", DIED),
    Form("Check failed", r"(Check failed: .*)", DIED),
    Form("Caught signal", r"(Caught signal \d+ \(.*)", DIED),
    Form("panicked at", r"(thread '.{0,80}'.{0,12} panicked at .*)", LOGGED),
    Form("Memory access fault", r"(Memory access fault by GPU.*)", DIED, ROOT, "signal"),
    Form(
        "", r"^((?:double free|free\(\):|malloc\(\):|corrupted (?:size|double)|LLVM ERROR).*)", DIED
    ),
    # Shells and launchers
    Form(
        "",
        rf"^(?:\S{{1,200}}: line \d+: +\d+ )?({_SIGNALS}\w*(?: +\(core dumped\))?(?:  .*| \w.*)?)$",
        DIED,
    ),
    Form(": line ", rf"({_SHELL}.*)", LOGGED),
    Form("sh: ", rf"({_SHELL}.*)", LOGGED),
    Form("python", r"^(\S{0,200}python[\d.]*: (?:can't open file|No module|Error while) .*)", DIED),
    Form("error while loading", r"^(\S+: error while loading shared libraries.*)", OUTERMOST),
    Form(
        ": error: ",
        r"^(\S{1,200}: error: (?:unrecognized|argument |the following|ambig|one of).*)",
        DIED,
    ),
    Form(
        "(exitcode: ",
        r"(failed \(exitcode: -?\d+\) local_rank: \d+ \(pid: \d+\))",
        DIED,
        of_another=True,
    ),
    Form("return code = ", r"(exits with return code = -?\d+)", DIED, of_another=True),
    Form(
        "noticed that process", r"(process rank \d+ .* exited on signal .*)", DIED, of_another=True
    ),
    # Collectives
    Form("Watchdog caught", r"(Watchdog caught collective operation timeout.*)", DIED),
    Form("watchdog got stuck", r"(ProcessGroupNCCL's watchdog got stuck.*)", DIED),
    Form("terminated with exception", r"thread terminated with exception: (.*)", DIED),
    Form("NCCL WARN", r"NCCL WARN ((?:Cuda failure|NET/IB ?: Got|Duplicate GPU).*)", LOGGED),
    Form("by peer", r"^(?![\w.]+: )(.{0,200}gloo.{0,200} by peer.*)", LOGGED),
    # Ray
    Form("worker died or", r"(A worker died or was killed.*)", DIED, of_another=True),
    Form("marked dead", r"(The node with node id.*marked dead.*)", DIED, of_another=True),
    Form("Raylet is terminated", r"(Raylet is terminated.*)", DIED, of_another=True),
    Form(
        "memory pressure",
        r"(\d+ Workers .{0,30}killed due to memory pressure.*)",
        RAISED,
        KILLED,
        of_another=True,
    ),
    Form(
        "low on memory",
        r"^(?![\w.]+: )((?:Task|\d+ worker\S*) w\w+ killed due to the node.*)",
        DIED,
        of_another=True,
    ),
    Form("actor died unexp", r"^(The actor died unexpectedly.*)", DIED, of_another=True),
    Form("within the timeout", r"(Failed to \w+ runtime_env within the timeout[^.]*)", DIED, ROOT),
    # pip and Hydra
    Form(
        "ERROR: ",
        r"ERROR: ((?:Could not (?:find a version|install|build)|Cannot install).*)",
        LOGGED,
        ROOT,
    ),
    Form(
        "",
        r"^((?:Could not (?:override|append to|delete from)|Cannot find primary config"
        r"|In '.{1,200}': Could not|Error (?:parsing|merging|locating|in call to) "
        r"|Missing mandatory value|mismatched input|no viable alternative|LexerNoViableAlt).*)",
        LOGGED,
    ),
)
_WITH_WORDS = tuple(form for form in _FORMS if form.words)
_WITHOUT_WORDS = tuple(form for form in _FORMS if not form.words)


def reported(text: str) -> Optional[Tuple[Form, str]]:
    """The form of this line, and the part of it that states the error."""
    for form in (*_WITHOUT_WORDS, *(form for form in _WITH_WORDS if form.words in text)):
        found = re.search(form.pattern, text)
        if found:
            return form, found.group(1)
    return None
