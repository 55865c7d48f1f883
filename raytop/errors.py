"""Failures whose message is written for the user."""

from typing import Sequence, Tuple


class Problem(Exception):
    """One or two plain lines that name the cause and, where there is one, the cure."""


class UsageError(Problem):
    """The call itself is wrong: a flag, or a file that it names."""


class SeveralJobs(Problem):
    """The user has to choose. The message lists the jobs; each row is id, name and whereabouts."""

    def __init__(self, message: str, rows: Sequence[Tuple[str, str, str]]) -> None:
        super().__init__(message)
        self.rows = rows
