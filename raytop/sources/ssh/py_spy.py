"""Runs the user's own py-spy on a machine, in the mode that does not pause a process."""

import os
import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from raytop.errors import Problem
from raytop.sources.ssh import children
from raytop.sources.ssh import command as ssh

NOT_OURS = "the worker is another user's"
_SHELL = ("/bin/sh", "-s", "raytop-stacks")
# Under ssh the job's environment is not active, so py-spy is also looked for beside the packages
# that the worker has loaded. If Ray runs in a container, its pids mean other processes here.
_SCRIPT = r"""
dump() (
    [ -d "/proc/$1" ] || { echo "Error: the worker's pid is not visible"; exit; }
    [ -O "/proc/$1" ] || { echo "Error: %NOT_OURS%"; exit; }
    loaded=$(grep -e '-packages/%LIBRARY%' "/proc/$1/maps" | sed 1q)
    [ -n "$loaded" ] || [ -z '%LIBRARY%' ] ||
        { echo "Error: that pid is no Ray worker here"; exit; }
    prefix=$(printf '%s\n' "$loaded" |
        sed -n 's|^[^/]*\(/.*\)/lib[0-9]*/python[^/]*/[a-z]*-packages/.*|\1|p')
    PATH=$PATH${prefix:+:$prefix/bin}
    command -v py-spy >/dev/null || { echo "Error: there is no py-spy"; exit; }
    tr '\0' '\n' <"/proc/$1/environ" | sed -n 's/^RANK=/@rank /p'
    $limit py-spy dump --nonblocking --pid "$1"
)
main() {
    limit=
    timeout 9 true 2>/dev/null && limit='timeout 5'
    echo; echo @started
    for pause in %PAUSES%; do
        sleep $pause
        for pid in %PIDS%; do echo "@dump $pid"; dump $pid 2>&1 </dev/null; done
    done
}
main; exit
"""


class Dumps(NamedTuple):
    by_pid: Dict[int, List[str]]  # what py-spy printed at each sample, dump or error
    failure: Optional[str] = None  # why the machine was not reached
    login_refused: bool = False


def dump(
    host: Optional[str],
    jump: Optional[str],
    pids: Sequence[int],
    pauses_s: Sequence[float],
    timeout_s: float,
    of_ray: bool,
) -> Dumps:
    """Samples each process once after each pause. No `host` is this machine."""
    script = _SCRIPT.replace("%PIDS%", " ".join(f"{pid:d}" for pid in pids))
    script = script.replace("%PAUSES%", " ".join(f"{pause_s:g}" for pause_s in pauses_s))
    script = script.replace("%LIBRARY%", "ray/_raylet" if of_ray else "")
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
    by_pid: Dict[int, List[str]] = {pid: [] for pid in pids}
    for part in "\n".join(answer.lines).split("\n@dump ")[1:]:
        pid, _, text = part.partition("\n")
        if pid.isdecimal() and int(pid) in by_pid:
            by_pid[int(pid)].append(text)
    return Dumps(by_pid)


def rank_in(dump: str) -> Optional[int]:
    """The RANK in that process's environment, which torchrun sets."""
    rank = re.search(r"^@rank ([0-9]{1,7})$", dump, re.M)
    return int(rank.group(1)) if rank else None
