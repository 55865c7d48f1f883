"""How the system's ssh is called, and what its complaints mean."""

import contextlib
import functools
import os
from typing import Dict, List, Sequence

from raytop.errors import Problem, UsageError
from raytop.polling import schedule
from raytop.sources.ssh import children, hostlist
from raytop.text import clean

_OPTIONS = (
    "BatchMode=yes",
    # An open master is used, which spares a second factor. A new one would outlive us.
    "ControlMaster=no",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
)
# Overrides the user's own RemoteCommand. Before 7.6, ssh refuses the option.
_NO_REMOTE_COMMAND = "RemoteCommand=none"

# The first of these in what ssh wrote is the cause, wherever it stands among banner lines.
_CAUSES = (
    ("REMOTE HOST IDENTIFICATION HAS CHANGED", "its host key has changed: check known_hosts"),
    ("Host key verification failed", "its host key is not known: log in once with ssh"),
    ("pam_slurm_adopt", None),
    ("Permission denied (", None),
    ("Too many authentication failures", None),
    ("Could not resolve hostname", None),
    ("connect to host", None),
    ("open failed", None),
)
# From OpenSSH 9.5 the last may be all that is said.
_BUSY = ("_exchange_identification", "Exceeded MaxStartups", "Connection closed by")


def command(host: str, *words: str, extra: Sequence[str] = ()) -> List[str]:
    """The command line that runs `words` in the login shell. Options in `extra` win over ours."""
    if not hostlist.is_destination(host):
        raise UsageError(f"'{clean(host)}' is not HOST or USER@HOST; a port goes in ~/.ssh/config")
    flags = as_flags(_OPTIONS)
    with contextlib.suppress(Problem):  # running the command will say that there is no ssh
        if _knows(_NO_REMOTE_COMMAND):
            flags += as_flags([_NO_REMOTE_COMMAND])
    return ["ssh", "-T", "-a", "-x", *extra, *flags, "--", host, *words]


def as_flags(options: Sequence[str]) -> List[str]:
    return [word for option in options for word in ("-o", option)]


@functools.lru_cache(maxsize=None)
def _knows(option: str) -> bool:
    return children.run(["ssh", "-o", option, "-V"], "", 10, "ssh", environment()).status == 0


def environment() -> Dict[str, str]:
    """Ours, with prompts turned off: a jump host's ssh does not inherit BatchMode."""
    quiet = dict(os.environ, SSH_ASKPASS="/bin/false", SSH_ASKPASS_REQUIRE="never")
    quiet.pop("RAY_AUTH_TOKEN", None)  # a SendEnv pattern would pass it on
    return quiet


def cause(said: Sequence[str]) -> str:
    """The one line that explains a failure, or "" if nothing was said."""
    for mark, meaning in _CAUSES:
        for line in said:
            if mark in line:
                return meaning or _bare(line)
    return _bare(said[-1]) if said else ""


def why_ended(said: Sequence[str], was_connected: bool) -> str:
    """Why a long-lived connection ended, in one line."""
    reason = cause(said)
    if not was_connected:
        return reason or "it hung up without a word"
    return f"the connection was lost ({reason})" if reason else "the connection was lost"


def was_busy(said: Sequence[str]) -> bool:
    """Whether the server hung up before its greeting, as it does past MaxStartups."""
    text = "\n".join(said)
    return any(mark in text for mark in _BUSY) and not any(mark in text for mark, _ in _CAUSES)


def was_refused(said: Sequence[str]) -> bool:
    """Whether a login failed. Sites lock out those who keep trying."""
    return any("Permission denied (" in line or "authentication failures" in line for line in said)


def backoff(said: Sequence[str]) -> schedule.Backoff:
    """How long to stay away after this failure."""
    return schedule.REFUSED_LOGIN if was_refused(said) else schedule.USUAL


def _bare(line: str) -> str:
    return line[len("ssh: ") :] if line.startswith("ssh: ") else line
