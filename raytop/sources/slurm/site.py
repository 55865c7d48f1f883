"""Runs Slurm's commands, here or on the --via host."""

import base64
import re
import shlex
import time
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence

from raytop.errors import Problem
from raytop.sources.ssh import children
from raytop.sources.ssh import command as ssh


def environment() -> Dict[str, str]:
    """Ours, less the allocation that we run in and the user's defaults for Slurm's commands."""
    shaping = re.compile("(SLURM|SRUN|SQUEUE|SACCT)_(?!CONF|JWT|CLUSTERS)")
    return {name: value for name, value in ssh.environment().items() if not shaping.match(name)}


def countdown(seconds: float) -> Callable[[], float]:
    give_up = time.monotonic() + seconds
    return lambda: max(give_up - time.monotonic(), 0.1)


class Site(NamedTuple):
    """Where Slurm's commands and the user's home are."""

    via: Optional[str] = None

    def command(self, words: Sequence[str]) -> List[str]:
        if self.via is None:
            return list(words)
        return ssh.command(self.via, "exec", *map(shlex.quote, words))

    def shell(self, script: str, timeout_s: float, what: str) -> children.Answer:
        """Runs `script` with `$me` set to the user's id, and Slurm's times as Unix seconds."""
        where = what if self.via is None else f"{what} on {self.via}"
        script = f'export SLURM_TIME_FORMAT=%s; me=$(id -u); echo; echo "@me|$me"\n{script}\n'
        shell = self.command(["/bin/sh", "-s"])
        answer = children.run(shell, script, timeout_s, where, environment())
        if self.via and answer.status == 255:
            raise Problem(f"ssh to {self.via}: {ssh.cause(answer.said) or 'it hung up'}")
        return answer

    def output(self, words: Sequence[str], timeout_s: float) -> bytes:
        """Runs a command, and returns exactly what it printed."""
        command = " ".join(map(shlex.quote, words))
        script = f"{{ {command} || echo @failed >&2; }} | base64 | sed 's/^/@output|/'"
        answer = self.shell(script, timeout_s, words[0])
        if "@failed" in answer.said:
            said = answer.said[: answer.said.index("@failed")]
            raise Problem(said[-1] if said else f"{words[0]} failed")
        return base64.b64decode("".join(answer.marked("@output|")))
