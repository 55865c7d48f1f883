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

# Whom it is about. Ray tells every driver of a dead node or a kill for memory.
WRITER, ANOTHER, ANY_JOB = range(3)


class Form(NamedTuple):
    pattern: str  # its first group is the error's line
    words: str = ""  # looked for first, since that is many times quicker than the pattern
    proof: int = DIED
    about: int = WRITER
    role: Optional[int] = None  # where the line's own words do not tell


_SHELL = r"(?:\S{1,200}: line \d+|\S{0,40}sh(?:: \d+)?): "
_SIGNAL = r"(?:Killed|Segmentation fault|Bus error|Illegal instruction|Aborted|Floating point \w+)"
_BAD_FLAG = r"(?:unrecognized|argument |the following|ambiguous|one of)"
_PIP = r"(?:Could not (?:find a version|install|build)|Cannot install)"
_HYDRA = (
    r"(?:Could not (?:override|append to|delete from)|Cannot find primary config"
    r"|In '.{1,200}': Could not|Error (?:parsing|merging) override|Error (?:locating|in call to) t"
    r"|Missing mandatory value|mismatched input|no viable alternative|LexerNoViableAlt)"
)
_FORMS = (
    # Slurm
    Form(r"(\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT .*)", "CANCELLED AT", DIED, ANOTHER),
    Form(r"(Detected \d+ oom[-_]kill event.*)", "oom", DIED, ANOTHER, ROOT),
    Form(r"error: (.{0,40}[Ee]xceeded (?:job |step )?memory limit.*)", "memory limit"),
    Form(r"^srun: error: (Node failure on .*)", "srun: ", DIED, ANOTHER),
    Form(r"^srun: error: (Unable to .*)", "srun: ", LOGGED),
    Form(r"^(srun: error: \S+ tasks? \S+ (?:Exited|Term).*)", "srun: ", DIED, ANOTHER, EXIT),
    Form(r"^(srun: error: \S+ tasks? .*)", "srun: ", DIED, ANOTHER),
    # Native crashes
    Form(r"\*\*\* (SIG[A-Z]+ received)", "*** SIG"),
    Form(r"(Fatal Python error: .*)", "Fatal Python"),
    Form(r"(terminate called (?:after|without) .*)", "terminate called"),
    Form(r"(Check failed: .*)", "Check failed"),
    Form(r"(Caught signal \d+ \(.*)", "Caught signal"),
    Form(r"(thread '.{0,80}'.{0,12} panicked at .*)", "panicked at", LOGGED),
    Form(r"(Memory access fault by GPU.*)", "Memory access fault"),
    Form(r"^((?:double free|free\(\):|malloc\(\):|corrupted (?:size|double)|LLVM ERROR).*)"),
    # Shells and launchers
    Form(rf"^{_SHELL} *\d+ ({_SIGNAL}.*)", ": line "),
    Form(rf"^({_SIGNAL}(?: \(core dumped\))?)$"),
    Form(rf"^({_SHELL}.*)", ": ", LOGGED),
    Form(r"^(\S{0,200}python[\d.]*: (?:can't open file|No module|Error while) .*)", "python"),
    Form(r"^(\S+: error while loading shared libraries.*)", "error while loading", OUTERMOST),
    Form(rf"^(\S{{1,200}}: error: {_BAD_FLAG}.*)", ": error: "),
    Form(r"(failed \(exitcode: -?\d+\) local_rank: \d+ \(pid: \d+\))", "exitcode", DIED, ANOTHER),
    Form(r"(exits with return code = -?\d+)", "return code = ", DIED, ANOTHER),
    Form(r"(Child process with PID \d+ terminated with code -?\d+)", "Child proc", DIED, ANOTHER),
    Form(r"(Worker proc \S+ died unexpectedly)", "died unexpectedly", DIED, ANOTHER),
    Form(r"(process rank \d+ .{0,200} exited on signal .*)", "noticed that", DIED, ANOTHER),
    # Collectives
    Form(r"(Watchdog caught collective operation timeout.*)", "Watchdog caught"),
    Form(r"(ProcessGroupNCCL's watchdog got stuck.*)", "watchdog got stuck"),
    Form(r"thread terminated with exception: (.*)", "terminated with exception"),
    Form(r"NCCL WARN ((?:Cuda failure|NET/IB ?: Got|Duplicate GPU).*)", "NCCL WARN", LOGGED),
    Form(r"^(?![\w.]+: )(.{0,200}gloo.{0,200} by peer.*)", "by peer", LOGGED),
    # Ray
    Form(r"(A worker died or was killed.*)", "worker died or", DIED, ANOTHER),
    Form(r"^(The actor (?:died unexpectedly|\w+ is unavailable).*)", "The actor ", DIED, ANOTHER),
    Form(r"^(?![\w.]+: )(.{0,20} killed due to the node.*)", "low on memory", DIED, ANOTHER),
    Form(r"(Failed to \w+ runtime_env within the timeout[^.]*)", "runtime_env"),
    Form(r"(The node with node id.{0,300}marked dead[^.]*)", "marked dead", DIED, ANY_JOB),
    Form(r"(Raylet is terminated.*)", "Raylet is terminated", DIED, ANY_JOB),
    Form(r"(\d+ Workers .{0,30}killed due to memory .*)", "pressure", DIED, ANY_JOB, KILLED),
    # pip and Hydra
    Form(rf"ERROR: ({_PIP}.*)", "ERROR: ", LOGGED),
    Form(rf"^({_HYDRA}.*)", "", LOGGED),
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
