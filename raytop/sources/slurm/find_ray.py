"""Finds the Ray dashboard that is a job's own: by ray.sbatch's record, or among its processes."""

import re
import time
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop import text
from raytop.errors import Problem
from raytop.polling import schedule
from raytop.sources.http import address
from raytop.sources.slurm.site import Site, environment
from raytop.sources.slurm.squeue import is_number
from raytop.sources.slurm.srun import Steps
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh import hostlist
from raytop.sources.ssh.children import Child
from raytop.stdio import wait_until_ready

_RECORD = """
cd "$HOME/.ray/slurm/%JOB%" 2>/dev/null || exit 0
echo "@folder $PWD"
[ -r dashboard ] && sed 's/^/@dashboard /' dashboard
[ -r session ] && echo "@session $(cat session)"
[ -r token ] && echo "@token $(cat token)"
exit 0
"""

# `search N` prints lines that open with `@N|`. A process is the job's if its cgroup, or else its
# environment, says so. printf is built into the shell, so a token is on no command line.
_SEARCH = r"""
word() { tr '\0' '\n' <"$process/$1" | sed -n "s/^$2=//p" | head -n 1; }
has() { tr '\0' '\n' <"$process/cmdline" | grep -qxe "$1"; }
token() {
    value=$(word environ RAY_AUTH_TOKEN) file=$(word environ RAY_AUTH_TOKEN_PATH)
    case $file in
    "") [ "$(word environ RAY_AUTH_MODE)" ] && file=$(word environ HOME)/.ray/auth_token ;;
    [!/]*) file=cwd/$file ;;
    esac
    case $file in /*) file=root$file ;; esac
    [ "$value" ] || [ -z "$file" ] || value=$(head -c 16384 "$process/$file" | tr -d ' \r\n')
    printf %s "$value"
}
search() {
    me=$(id -u)
    for found in $(grep -lsE 'ray/dashboard/dashboard[.]py|/gcs/gcs_serve[r]' /proc/[0-9]*/cmdline)
    do
        process=${found%/cmdline}
        case $(stat -c %u "$process") in "$me" | 0) ;; *) continue ;; esac
        job=$(sed -n 's|.*slurm.*/job_\([0-9]*\)/.*|\1|p' "$process/cgroup" | head -n 1)
        case ${job:-$(word environ SLURM_JOB_ID)} in %JOBS%) ours=yes ;; "") ours= ;;
        *) continue ;; esac
        if has '[^ ]*/gcs/gcs_serve[r]'; then kind=gcs
        elif ! has '[^ ]*/dashboard[.]py'; then continue
        elif has --minimal; then kind=minimal
        elif has --disable-frontend; then kind=disabled
        else kind=dashboard; fi
        sockets=" $(ls -l "$process/fd" | sed -n 's/.*socket:.\([0-9]*\).*/\1/p' | tr '\n' ' ')"
        ports=$(cat /proc/net/tcp /proc/net/tcp6 | awk -v sockets="$sockets" '
            $4 == "0A" && index(sockets, " " $10 " ") { sub(/.*:/, "", $2); printf "%s ", $2 }')
        session=$(word cmdline --session-dir)
        printf '@%s|ray|%s|%s|%s|%s|%s|%s|%s|%s|%s|%s\n' "$1" "$kind" "$ours" "$SLURMD_NODENAME" \
            "$(word cmdline --host)" "$(word cmdline --node-ip-address)" "$(word cmdline --port)" \
            "$(word cmdline --port-retries)" "$ports" "${session##*/}" \
            "$([ "$ours$kind" = yesdashboard ] && token)"
    done 2>/dev/null </dev/null
    steps=$(grep -lsE '^slurmstepd: [[](%JOBS%)[.]' /proc/[0-9]*/cmdline | wc -l)
    echo "@$1|searched|$steps"
}
echo
"""
_EVERY_INTERFACE = ("0.0.0.0", "::", "")
_OWN_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_METRICS_PORT = 44227  # the dashboard's process listens here too
_AS_HOSTS = "so its nodes are watched as hosts"
_NO_DASHBOARD = f"the job's Ray has no dashboard, {_AS_HOSTS}"
# By the kind of process that was found, the most telling first.
_CURES = {
    "minimal": f'{_NO_DASHBOARD}: pip install "ray[default]"',
    "disabled": f"{_NO_DASHBOARD}: start Ray without include_dashboard=False",
    "dashboard": f"the job's Ray is still starting, {_AS_HOSTS}",
    "gcs": f"{_NO_DASHBOARD}: if none comes, give Ray a free --dashboard-port",
}


class Dashboard(NamedTuple):
    node: str
    port: int
    inside: str  # its address on that node
    outside: Tuple[str, ...]  # those worth trying from elsewhere
    session: Optional[str] = None  # what answers there must have this session's name
    token: Optional[str] = None
    token_file: Optional[str] = None  # the launcher's
    in_docker: bool = False


class Sighting(NamedTuple):
    dashboards: Tuple[Dashboard, ...] = ()
    why_none: Optional[str] = None  # a job that simply has no Ray needs no word
    has_ray: bool = False


class StillStarting(Problem):
    """The launcher is waiting for its nodes."""


def read_record(site: Site, number: str, timeout_s: float) -> Optional[Dashboard]:
    """What ray.sbatch has written for this job, if it was used."""
    answer = site.shell(_RECORD.replace("%JOB%", number), timeout_s, "your home folder")
    folders, tokens = answer.marked("@folder "), answer.marked("@token ")
    if not folders or not tokens:
        return None
    text.hide(tokens[0])
    records = answer.marked("@dashboard ")
    if not records:
        raise StillStarting(
            f"Ray is still starting in job {number}; "
            f"the nodes' logs are in {text.clean(folders[0])}"
        )
    record = re.fullmatch(r"(\S+) (\S+) ([0-9]{1,5}) (\S+)", records[0])
    if record is None:
        return None
    node, ip, port, runtime = record.groups()
    found = _dashboard(node, ip if ip in _OWN_LOOPBACK else "0.0.0.0", ip, int(port))
    return found and found._replace(
        session=next(iter(answer.marked("@session ")), None) or None,
        token=tokens[0],
        token_file=f"{folders[0]}/token",
        in_docker=runtime == "docker",
    )


class _Shell:
    """A shell on some nodes that stays open, so that a search costs no new login or step."""

    def __init__(
        self, argv: List[str], hosts: Sequence[str], script: str, backoff: schedule.Backoff
    ) -> None:
        self._argv, self.hosts, self._script = argv, hosts, script
        self._schedule = schedule.Schedule(backoff)
        self._child: Optional[Child] = None
        self._searches = 0
        self._error = ""
        self._steps: Optional[int] = None
        self.saw_an_end = False  # of the shell itself, or of the last of the job's steps

    def search(self, timeout_s: float, now: float) -> List[List[str]]:
        """The rows that the nodes print. A node that is silent does not cost the others'."""
        if self._child is None:
            if now < self._schedule.not_before:
                raise Problem(self._error)
            self._child = self._start(now)
        self._searches += 1
        self._child.send(f"search {self._searches}\n".encode())
        rows = self._read(self._child, time.monotonic() + timeout_s, now)
        counts = [int(row[1]) for row in rows if row[0] == "searched" and is_number(row[1])]
        if not counts:
            raise Problem(f"{self._argv[0]} gave no answer in {timeout_s:.2g} s")
        if len(counts) == len(self.hosts):
            self.saw_an_end = self.saw_an_end or (not any(counts) and self._steps != 0)
            self._steps = sum(counts)
        return [row[1:] for row in rows if row[0] == "ray" and len(row) == 11]

    def _start(self, now: float) -> Child:
        try:
            child = Child(self._argv, environment())
        except Problem as problem:
            raise self._failed(str(problem), now) from None
        child.send(self._script.encode())
        return child

    def _read(self, child: Child, give_up: float, now: float) -> List[List[str]]:
        mark, silent = f"@{self._searches}|", len(self.hosts)
        rows: List[List[str]] = []
        while silent and time.monotonic() < give_up:
            child.send()
            wait_until_ready([child.stdout], 0.1)
            lines = child.read(child.stdout)
            for line in child.read(child.stderr) or ():
                child.complain(line)
            if lines is None:
                self.close()
                self.saw_an_end = self.saw_an_end or self._steps is not None
                self._steps = None
                raise self._failed(ssh.cause(child.said) or f"{self._argv[0]} has ended", now)
            for line in lines:
                if line.startswith(mark) and line.count("|") > 1:
                    rows.append(line.split("|", 11)[1:])
                    silent -= rows[-1][0] == "searched"
        return rows

    def _failed(self, error: str, now: float) -> Problem:
        self._schedule.failed(now)
        self._error = error
        return Problem(error)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()


class Search:
    """Looks at a job's processes, as often as it is asked. For one thread at a time."""

    def __init__(self, steps: Steps) -> None:
        job = steps.job
        self._hosts = job.hosts
        script = _SEARCH.replace("%JOBS%", "|".join(each.number for each in job.components))
        self._by_ssh: Optional[_Shell] = None
        if steps.site.via is None:
            argv = ssh.command(self._hosts[0], "exec /bin/sh -s raytop-search")
            self._by_ssh = _Shell(argv, self._hosts[:1], script, schedule.REFUSED_LOGIN)
        self._by_step = [
            _Shell(each.argv, each.hosts, script, schedule.JOB_STEP)
            for each in steps.commands(self._hosts, "/bin/sh", "-s", "raytop-search")
        ]
        self._shells = [*self._by_step, *filter(None, [self._by_ssh])]
        self._step_works = False

    def look(self, left_s: Callable[[], float], now: float) -> Sighting:
        """The first node by ssh, which costs the job nothing; failing that, all nodes by a step."""
        if self._by_ssh and not self._step_works:
            try:
                seen = self._sighting(self._by_ssh.search(left_s() / 3, now))
                if seen.has_ray or len(self._hosts) == 1:
                    return seen
            except Problem:
                pass
        rows = [row for shell in self._by_step for row in shell.search(left_s() * 2 / 3, now)]
        self._step_works = True
        if self._by_ssh:
            self._by_ssh.close()
        return self._sighting(rows)

    def saw_an_end(self) -> bool:
        """Whether, since the last call, there has been a sign that the job may be over."""
        seen = any(shell.saw_an_end for shell in self._shells)
        for shell in self._shells:
            shell.saw_an_end = False
        return seen

    def close(self) -> None:
        self._step_works = False
        for shell in self._shells:
            shell.close()

    def _sighting(self, rows: List[List[str]]) -> Sighting:
        dashboards, kinds = [], set()
        unproven: Dict[str, int] = {}
        for kind, ours, node, bound, ip, asked, retries, listening, session, token in rows:
            node, port = node or self._hosts[0], _port(asked, retries, listening)
            found = _dashboard(node, bound, ip, port) if kind == "dashboard" else None
            if node not in self._hosts:
                continue
            if ours:
                kinds.add(kind)
            if found and ours:
                text.hide(token)
                dashboards.append(found._replace(session=session or None, token=token or None))
            elif found:
                unproven[node] = port
        if dashboards:
            dashboards.sort(key=lambda each: (self._hosts.index(each.node), each.port))
            # Where several of Slurm's nodes are one machine, each of them reports its Ray.
            distinct = {each.session or each: each for each in reversed(dashboards)}
            own = tuple(each for each in dashboards if each in distinct.values())
            return Sighting(own, has_ray=True)
        for kind, cure in _CURES.items():
            if kind in kinds:
                return Sighting((), cure, has_ray=True)
        for node, port in unproven.items():
            return Sighting(
                why_none=f"the Ray on {node} was not started by this job, {_AS_HOSTS}: "
                f"raytop --via {node} --master localhost:{port} shows it"
            )
        return Sighting()


def _port(asked: str, retries: str, listening: str) -> int:
    """The dashboard's, of those that its own process listens on; 0 if there is none."""
    try:
        ports = sorted(int(port, 16) for port in listening.split())
        first, more = int(asked), int(retries or 0)
    except ValueError:
        return 0
    if not first:
        return next((port for port in ports if port != _METRICS_PORT), 0)
    # When its port is taken, ray.init's dashboard takes the next free one.
    return next((port for port in ports if first <= port <= first + more), 0)


def _dashboard(node: str, bound: str, ip: str, port: int) -> Optional[Dashboard]:
    names = (name for name in (bound, ip) if name)
    if not (0 < port < 65536 and hostlist.is_destination(node)):
        return None
    if not all(map(address.is_host, names)):
        return None
    if bound in _EVERY_INTERFACE:
        outside = (node, ip) if ip and ip not in _OWN_LOOPBACK else (node,)
        return Dashboard(node, port, "::1" if bound == "::" else "127.0.0.1", outside)
    return Dashboard(node, port, bound, () if bound in _OWN_LOOPBACK else (bound,))
