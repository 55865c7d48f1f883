"""Host names from Slurm-style lists and from host files."""

import codecs
import itertools
import re
import socket
from typing import Dict, Iterable, List

from raytop.errors import UsageError
from raytop.text import clean

MOST_HOSTS = 65536  # Slurm's own limit on a range
LARGEST_FILE = 16 << 20  # $PBS_NODEFILE repeats each host once for every core
_FEWEST_PORT_LIKE = 1024

# Nothing that ssh could read as an option, or a ProxyCommand as shell.
_USER = r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,254}"
_HOST = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,254}"
_ITEM = r"(?:[^\s,\[\]]|\[[^\[\]]*\])+"


def expand(expression: str) -> List[str]:
    """`n[08-10],r[1-2]n1` in Slurm's order, repeats included. At most MOST_HOSTS names."""
    names: List[str] = []
    for item in _items(expression):
        names += _expand_item(item, MOST_HOSTS - len(names))
    return names


def is_destination(name: str) -> bool:
    """Whether `name` is `host` or `user@host`, and so safe to hand to ssh."""
    user, at, host = name.rpartition("@")
    if at and not re.fullmatch(_USER, user):
        return False
    return bool(re.fullmatch(_HOST, host) and not host.isdigit()) or _is_address(host)


def without_user(name: str) -> str:
    return name.rpartition("@")[2]


def unique(names: Iterable[str]) -> List[str]:
    first: Dict[str, str] = {}
    for name in names:
        first.setdefault(name.lower(), name)
    if len(first) > MOST_HOSTS:
        raise _too_many()
    return list(first.values())


def read_hostfile(path: str) -> List[str]:
    """Each host once, in the file's order."""
    shown = clean(path)
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read the host file {shown}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise UsageError(f"{shown} is over {LARGEST_FILE >> 20} MiB: is it a host file?")
    names: List[str] = []
    seen = set()
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _decode(content)), 1):
        if line not in seen:
            seen.add(line)
            try:
                names += _line_hosts(line)
                if len(names) > 2 * MOST_HOSTS:
                    names = unique(names)
            except UsageError as error:
                raise UsageError(f"{shown}, line {number}: {error}") from None
    if not names:
        raise UsageError(f"{shown} names no host")
    return unique(names)


def _decode(content: bytes) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Joined files have a BOM in the middle; DOS ends a file with Ctrl-Z.
    text = content.decode("utf-16" if wide else "utf-8", "replace")
    return text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")


def _line_hosts(line: str) -> List[str]:
    line = line.partition("#")[0]
    words = _items(re.sub(r"\s*=\s*", "=", line))
    names: List[str] = []
    for position, word in enumerate(words):
        if position and word.isdigit():
            if position == 1 and len(words) > 2 and not words[2].isdigit() and "@" in words[2]:
                break  # Grid Engine: host, slots, queue@host, processors
        elif not (position and re.fullmatch(r"[A-Za-z][\w-]*=\S*", word)):
            names += _expand_item(_without_slots(word), MOST_HOSTS - len(names))
    if len(names) > 1 and _is_address(names[0]) and not _is_address(names[1]):
        raise UsageError(
            f"{_quoted(line.strip())} looks like an address and its name: keep one of the two"
        )
    return names


def _without_slots(word: str) -> str:
    """MPICH writes `host:8`."""
    counted = re.fullmatch(r"([^:]+):([0-9]{1,9})", word)
    return counted.group(1) if counted and int(counted.group(2)) < _FEWEST_PORT_LIKE else word


def _items(expression: str) -> List[str]:
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", expression)):
        raise UsageError(f"the brackets in {_quoted(expression.strip())} do not pair up")
    return re.findall(_ITEM, expression)


def _expand_item(item: str, room: int) -> List[str]:
    pieces = re.split(r"\[([^\]]*)\]", item)
    groups = []
    size = 1
    for inside in pieces[1::2]:
        groups.append(_numbers(inside, item))
        size *= len(groups[-1])
        if size > room:
            break
    if size > room:
        raise _too_many()
    # Slurm varies the last group fastest, then the first, the second and so on.
    order = list(range(len(groups)))
    order[:-1] = reversed(order[:-1])
    names = []
    for numbers in itertools.product(*(groups[group] for group in order)):
        for group, number in zip(order, numbers):
            pieces[2 * group + 1] = number
        name = "".join(pieces)
        if not is_destination(name):
            hint = ": give a port in ~/.ssh/config" if re.fullmatch(r"[^:]+:\d+", name) else ""
            raise UsageError(f"{_quoted(item)} is not a host name{hint}")
        names.append(name)
    return names


def _numbers(inside: str, item: str) -> List[str]:
    numbers: List[str] = []
    for part in inside.split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        if not ends:
            raise UsageError(f"{_quoted(item)} needs numbers in its brackets, as in gpu[01-04,07]")
        low, high = int(ends.group(1)), int(ends.group(2) or ends.group(1))
        if low > high:
            raise UsageError(f"the range {part.strip()} in {_quoted(item)} runs backwards")
        if len(numbers) + high - low >= MOST_HOSTS:
            raise _too_many()
        numbers += (str(number).zfill(len(ends.group(1))) for number in range(low, high + 1))
    return numbers


def _is_address(host: str) -> bool:
    try:
        socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    except (OSError, ValueError):
        return False
    return True


def _too_many() -> UsageError:
    return UsageError(f"that makes more than {MOST_HOSTS} hosts")


def _quoted(text: str) -> str:
    return ascii(clean(text)[:80] if text.isprintable() else text[:80])
