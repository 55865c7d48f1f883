"""Runs the user's own py-spy on a machine, in the mode that does not pause a process."""

import os
import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from raytop.errors import Problem
from raytop.sources.ssh import children
from raytop.sources.ssh import command as ssh
from raytop.text import mask

NOT_OURS = "the worker is another user's"
_SHELL = ("/bin/sh", "-s", "raytop-stacks")
# Under ssh the job's environment is not active, so py-spy is also looked for beside the worker's
# packages and its interpreter. If Ray runs in a container, its pids mean other processes here.
# Each line of a dump opens with its pid, since eight run at once.
_SCRIPT = r"""
having() { pattern=$1; shift; grep -lzE "$pattern" "$@" /dev/null; }
pids() { cut -d / -f 3; }
is_python() { case $(readlink "/proc/$1/exe") in *python*) ;; *) return 1 ;; esac; }
rank() { grep -zE '^(OMPI_COMM_WORLD_)?RANK=' "/proc/$1/environ" | tr '\0' ' '; }
among() { case " $2 " in *" $1 "*) ;; *) return 1 ;; esac; }
descendants() {
    for child in $(grep -l "^PPid:.$1\$" /proc/[0-9]*/status | pids); do
        among $child "$workers" || { is_python $child && echo $child; descendants $child; }
    done
}
# A process of the job is a worker, unless it only inherits its rank, as a DataLoader's does.
find_workers() {
    found=$(echo $(%FIND% | pids))
    for pid in $found; do
        parent=$(sed -n 's/^PPid:.//p' /proc/$pid/status)
        among "$parent" "$found" && is_python $parent && [ "$(rank $parent)" = "$(rank $pid)" ] ||
            ! is_python $pid || [ ! -O /proc/$pid ] || among $pid "$workers" ||
            grep -qzE '(^|/)raytop(.pyz)?$' /proc/$pid/cmdline || workers="$workers $pid"
    done
}
dump() {
    echo "@dump $(rank $1)"
    [ -d "/proc/$1" ] || { echo "Error: the worker's pid is not visible"; return; }
    [ -O "/proc/$1" ] || { echo "Error: %NOT_OURS%"; return; }
    loaded=$(grep -e '-packages/%LIBRARY%' "/proc/$1/maps" | sed 1q)
    [ -n "$loaded" ] || [ -z '%LIBRARY%' ] ||
        { echo "Error: that pid is no Ray worker here"; return; }
    prefix=$(printf '%s\n' "$loaded" |
        sed -n 's|^[^/]*\(/.*\)/lib[0-9]*/python[^/]*/[a-z]*-packages/.*|\1|p')
    started=$(tr '\0' '\n' <"/proc/$1/cmdline" | sed -n '1s|/python[0-9.]*$||p')
    case $started in '' | /*) ;; *) started=/proc/$1/cwd/$started ;; esac
    binary=$(readlink "/proc/$1/exe")
    PATH=$PATH${prefix:+:$prefix/bin}${started:+:$started}${binary:+:${binary%/*}}
    command -v py-spy >/dev/null || { echo "Error: there is no py-spy"; return; }
    $limit py-spy dump --nonblocking --pid "$1" 2>&1 || return
    for child in $(descendants $1 | sed 16q); do
        printf '\n%s\n' --------------------
        $limit py-spy dump --nonblocking --pid $child
    done
}
main() {
    limit= workers='%PIDS%' count=0
    timeout 9 true && limit='timeout 5'
    echo; echo @started
    find_workers
    for pause in %PAUSES%; do
        sleep $pause
        for pid in $workers; do
            dump $pid | awk -v pid=$pid '{ print pid, substr($0, 1, 400); fflush() }' &
            [ $((count += 1)) -lt 8 ] || { count=0; wait; }
        done
        wait
    done
}
main 2>/dev/null </dev/null; exit
"""


class Dumps(NamedTuple):
    by_pid: Dict[int, List[str]]  # what py-spy printed at each sample, dump or error
    failure: Optional[str] = None  # why the machine was not reached
    login_refused: bool = False


def finder(slurm_job: Optional[str]) -> str:
    """The command that finds the processes of a job without Ray, on a GPU or not."""
    every = "/proc/[0-9]*/environ"
    ids = re.fullmatch("([0-9]+)(?:_([0-9]+))?", slurm_job or "")
    if not ids:
        launchers = "having 'torchrun$|^torch.distributed.(run|launch)$' /proc/[0-9]*/cmdline"
        return f"{{ having '^(OMPI_COMM_WORLD_)?RANK=' {every}; {launchers}; }}"
    if ids.group(2) is None:
        return f"having '^SLURM_JOB_ID={slurm_job}$' {every}"
    in_array = f"having '^SLURM_ARRAY_JOB_ID={ids.group(1)}$' {every}"
    return f"having '^SLURM_ARRAY_TASK_ID={ids.group(2)}$' $({in_array})"


def dump(
    host: Optional[str],
    jump: Optional[str],
    pids: Sequence[int],
    find: str,
    pauses_s: Sequence[float],
    timeout_s: float,
) -> Dumps:
    """Samples each process once after each pause. No `host` is this machine.

    `find` is a `finder`, which adds to `pids`. Without it they must be Ray's workers.
    """
    script = _SCRIPT.replace("%PIDS%", " ".join(f"{pid:d}" for pid in pids))
    script = script.replace("%PAUSES%", " ".join(f"{pause_s:g}" for pause_s in pauses_s))
    script = script.replace("%LIBRARY%", "" if find else "ray/_raylet")
    script = script.replace("%FIND%", find or "true")
    script = script.replace("%NOT_OURS%", NOT_OURS)
    try:
        if host is None:
            answer = children.run(_SHELL, script, timeout_s, "py-spy", dict(os.environ))
        else:
            extra = ["-J", jump] if jump and jump != host else []
            argv = ssh.command(host, "exec", *_SHELL, extra=extra)
            answer = children.run(argv, script, timeout_s, host, ssh.environment())
    except Problem as problem:
        return Dumps({}, str(problem))
    if "@started" not in answer.lines:
        return Dumps({}, ssh.why_ended(answer.said, False), ssh.was_refused(answer.said))
    lines: Dict[int, List[str]] = {}
    for line in answer.lines:
        pid, _, text = line.partition(" ")
        if re.fullmatch("[0-9]{1,10}", pid):
            lines.setdefault(int(pid), []).append(text)
    return Dumps({pid: "\n".join(["", *each]).split("\n@dump")[1:] for pid, each in lines.items()})


def rank_in(dump: str) -> Optional[int]:
    """The rank in that process's environment, which torchrun or mpirun sets."""
    first = dump.partition("\n")[0]
    rank = re.search(" RANK=([0-9]{1,7}) ", first) or re.search("RANK=([0-9]{1,7}) ", first)
    return int(rank.group(1)) if rank else None


def error_in(text: str) -> Optional[str]:
    """py-spy's own sentence, which Ray wraps in advice to run it as root."""
    said = re.search(r"^(?:Error: |(?=Permission Denied)|(?=Failed to execute: ))(.+)", text, re.M)
    return mask(said.group(1)).strip().partition(": Try running")[0][:200] if said else None


def is_denied(error: str) -> bool:
    return bool(re.search("Permission Denied|not permitted", error))
