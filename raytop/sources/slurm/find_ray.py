"""Where in a Slurm job Ray's dashboard is: by ray.sbatch's record, or by a look at the nodes."""

import contextlib
import re
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

from raytop import text
from raytop.errors import Problem
from raytop.sources.http import address
from raytop.sources.slurm import squeue, srun
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh import hostlist
from raytop.sources.ssh.tunnel_parts import ssh_command

_RECORD = """
cd "$HOME/.ray/slurm/%JOB%" 2>/dev/null || exit 0
echo; echo "@folder $PWD"
[ -r dashboard ] && sed 's/^/@dashboard /' dashboard
[ -r token ] && echo "@token $(cat token)"
exit 0
"""

# Only the user's and root's processes count: on a shared node, port 8265 may be anyone's.
_SEARCH = r"""
echo; me=$(id -u)
for file in $(grep -ls 'ray/dashboard/dashboard[.]py' /proc/[0-9]*/cmdline); do
    process=${file%/cmdline}
    case $(stat -c %u "$process") in "$me" | 0) ;; *) continue ;; esac
    word() { tr '\0' '\n' <"$process/$1" | sed -n "s/^$2=//p" | head -n 1; }
    job=$(word environ SLURM_JOB_ID)
    [ "${job:-%JOB%}" = %JOB% ] || continue
    sockets=" $(ls -l "$process/fd" | sed -n 's/.*socket:.\([0-9]*\).*/\1/p' | tr '\n' ' ')"
    ports=$(cat /proc/net/tcp /proc/net/tcp6 | awk -v sockets="$sockets" '
        $4 == "0A" && index(sockets, " " $10 " ") { sub(/.*:/, "", $2); printf "%s ", $2 }')
    printf '@ray|%s|%s|%s|%s|%s|%s|%s\n' "$job" "$SLURMD_NODENAME" "$(word cmdline --host)" \
        "$(word cmdline --node-ip-address)" "$(word cmdline --port)" "$ports" \
        "$(word environ RAY_AUTH_TOKEN_PATH)"
done 2>/dev/null
echo @searched
exit
"""
_EVERY_INTERFACE = ("0.0.0.0", "::", "")
_OWN_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Dashboard(NamedTuple):
    node: str
    port: int
    inside: str  # its address on that node
    outside: Tuple[str, ...]  # those worth trying from elsewhere
    token_file: Optional[str] = None
    token: Optional[str] = None  # what is in that file, which may be on the --via host
    in_docker: bool = False


def read_record(site: squeue.Site, number: str, timeout_s: float) -> Optional[Dashboard]:
    answer = site.shell(_RECORD.replace("%JOB%", number), timeout_s, "your home folder")
    folders, tokens = answer.marked("@folder "), answer.marked("@token ")
    if not folders or not tokens:
        return None
    text.hide(tokens[0])
    records = answer.marked("@dashboard ")
    if not records:
        raise Problem(
            f"Ray is still starting in job {number}. Try again in a moment; "
            f"the nodes' logs are in {text.clean(folders[0])}."
        )
    record = re.fullmatch(r"(\S+) (\S+) ([0-9]{1,5}) (\S+)", records[0])
    if record is None:
        return None
    node, ip, port, runtime = record.groups()
    found = _dashboard(node, ip if ip in _OWN_LOOPBACK else "0.0.0.0", ip, int(port))
    return found and found._replace(
        token_file=f"{folders[0]}/token", token=tokens[0], in_docker=runtime == "docker"
    )


def search(
    site: squeue.Site, job: squeue.SlurmJob, hosts: Sequence[str], left_s: Callable[[], float]
) -> Optional[Dashboard]:
    """The first node by ssh, which costs the job nothing; failing that, all nodes in one step."""
    script = "{" + _SEARCH.replace("%JOB%", job.number) + "}\n"
    with contextlib.suppress(Problem):
        if site.via is None:
            command = ssh_command(hosts[0], "exec /bin/sh -s")
            answer = squeue.run(command, script, left_s() / 3, "ssh")
            found = _found(answer, hosts[:1])
            if found or (len(hosts) == 1 and answer.marked("@searched")):
                return found
    command = site.command(srun.step_command(job, "--gres=none", "/bin/sh", "-s"))
    answer = squeue.run(command, script, left_s() * 2 / 3, "srun")
    if not answer.marked("@searched"):
        raise Problem(ssh.cause(answer.said) or f"srun ended with status {answer.status}")
    return _found(answer, hosts)


def _found(answer: squeue.Answer, hosts: Sequence[str]) -> Optional[Dashboard]:
    rows: List[List[str]] = [line.split("|", 6) for line in answer.marked("@ray|")]
    # One that says it is this job's comes before one started in Docker or over ssh.
    for row in sorted((row for row in rows if len(row) == 7), key=lambda row: not row[0]):
        _, node, bound, ip, asked, listening, token_file = row
        with contextlib.suppress(ValueError):
            # When its port is taken, ray.init's dashboard takes the next free one.
            ports = (int(port, 16) for port in listening.split())
            port = min((port for port in ports if port >= int(asked)), default=int(asked))
            found = _dashboard(node or hosts[0], bound, ip, port)
            if found and found.node in hosts:
                return found._replace(token_file=token_file or None)
    return None


def _dashboard(node: str, bound: str, ip: str, port: int) -> Optional[Dashboard]:
    names = (name for name in (bound, ip) if name)
    if not (0 < port < 65536 and hostlist.is_host(node) and all(map(address.is_host, names))):
        return None
    if bound in _EVERY_INTERFACE:
        outside = (node, ip) if ip and ip not in _OWN_LOOPBACK else (node,)
        return Dashboard(node, port, "::1" if bound == "::" else "127.0.0.1", outside)
    return Dashboard(node, port, bound, () if bound in _OWN_LOOPBACK else (bound,))
