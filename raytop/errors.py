"""Failures whose message is written for the user."""

from typing import Any, Optional, Sequence, Tuple


class Problem(Exception):
    """One or two plain lines that name the cause and, where there is one, the cure."""


class UsageError(Problem):
    """The call itself is wrong: a flag, or a file that it names."""


class SeveralJobs(Problem):
    """The user has to choose. The message lists the jobs; each row is id, name and state."""

    def __init__(self, message: str, rows: Sequence[Tuple[str, str, str]]) -> None:
        super().__init__(message)
        self.rows = rows


class ToExplain(Problem):
    """Slurm jobs to explain and not to watch: several for --why, or ended ones for --once."""

    def __init__(self, message: str, jobs: Sequence[Any], lack: Optional[str]) -> None:
        super().__init__(message)
        self.jobs, self.lack = jobs, lack  # and why some may be missing
