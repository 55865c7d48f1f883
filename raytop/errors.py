"""Failures whose message is written for the user."""


class Problem(Exception):
    """One or two plain lines that name the cause and, where there is one, the cure."""


class UsageError(Problem):
    """The call itself is wrong: a flag, or a file that it names."""
