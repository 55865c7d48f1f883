"""How the system's ssh is called, and what its complaints mean."""

import os
from typing import Dict, List, Sequence

from raytop.sources.hosts.probe_script import COMMAND

_OPTIONS = (
    "BatchMode=yes",
    # An open master is used, which spares a second factor. A new one would outlive us.
    "ControlMaster=no",
    "ClearAllForwardings=yes",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=2",
)
# What ssh says when the user's configuration has a RemoteCommand. Older ones lack the option.
REMOTE_COMMAND_CLASH = "Cannot execute command-line and remote command"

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
_BUSY = ("_exchange_identification", "Exceeded MaxStartups")


def command(host: str, own_command: bool = False) -> List[str]:
    options = _OPTIONS + (("RemoteCommand=none",) if own_command else ())
    flags = [word for option in options for word in ("-o", option)]
    return ["ssh", "-T", "-a", "-x", *flags, "--", host, " ".join(("exec", *COMMAND))]


def environment() -> Dict[str, str]:
    """A jump host's ssh does not inherit BatchMode. With no terminal either, it cannot ask."""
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


def was_busy(said: Sequence[str]) -> bool:
    """Whether the server hung up before its greeting, as it does past MaxStartups."""
    text = "\n".join(said)
    return any(mark in text for mark in _BUSY) and not any(mark in text for mark, _ in _CAUSES)


def was_refused(said: Sequence[str]) -> bool:
    """Whether a login failed. Sites lock out those who keep trying."""
    return any("Permission denied (" in line or "authentication failures" in line for line in said)


def _bare(line: str) -> str:
    return line[len("ssh: ") :] if line.startswith("ssh: ") else line
