"""The command line."""

import argparse
import os
import re
import time
from typing import TYPE_CHECKING, Any, Callable, List, Optional, Sequence

from raytop import __version__
from raytop.errors import UsageError
from raytop.sources.ssh import hostlist
from raytop.views import NAMES as VIEWS
from raytop.widgets import THEMES

if TYPE_CHECKING:
    from typing import NoReturn  # Python 3.6.0 and 3.6.1 lack it

FORMATS = ("text", "json", "csv", "log", "top-cluster")
SHELLS = ("bash", "zsh", "fish")
DEFAULT_DEMO_NODES, MOST_DEMO_NODES = 6, 5000
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_TO_PRINT_S = 0.5  # kept back from --timeout, for Python's start and for the output
_SHAPES = (
    ("slurm", r"[0-9]+([_+][0-9]+)?$"),
    ("master", r"\w+://|[^/]+:[0-9]+(/|$)|[0-9]+(\.[0-9]+){3}$"),
)

EXAMPLES = """\
htop for Ray GPU clusters: are my GPUs working? If not: which, whose and why?

examples:
  raytop --demo                         try it on a simulated cluster
  raytop http://HEAD:8265               watch a Ray cluster; ? lists the keys
  raytop 4242                           watch a Slurm job, with or without Ray
  raytop --why                          why are my jobs dead, hung or slow?
  raytop train.log --why                the same, from a log alone
  raytop --hosts 'gpu[01-16]'           watch machines over ssh
  raytop --once --view gpus --sort util print one table
  raytop --check --job my-job           exit 0 fine, 1 warning, 2 critical
  raytop --batch --record run.jsonl.gz  keep a record, for --replay and --report"""

EXIT_STATUS = """\
exit status: 0 with a snapshot, even a partial one; 1 with no data; 2 for a
wrong call. With --check: 0 fine, 1 warning, 2 critical, 3 could not tell."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> "NoReturn":
        raise UsageError(f"{message} (see raytop --help)")


def _duration(least_s: float, most_s: float = 1e9) -> Callable[[str], float]:
    def parse(written: str) -> float:
        found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd]?)", written.strip().lower())
        if not found:
            raise argparse.ArgumentTypeError(
                f"'{written}' is not a time like 30, 90s, 5m, 2h or 1d"
            )
        seconds = float(found.group(1)) * _SECONDS[found.group(2)]
        if not least_s <= seconds <= most_s:
            raise argparse.ArgumentTypeError(f"must be from {least_s:g} to {most_s:.0f} seconds")
        return seconds

    return parse


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(written: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", written.strip()) or not least <= int(written) <= most:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}")
        return int(written)

    return parse


def _formatter(prog: str) -> argparse.HelpFormatter:
    # A fixed width also spares argparse its import of shutil at every start.
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=26, width=80)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="raytop",
        usage="raytop [options] [URL | JOBID | HOSTFILE]",
        description=EXAMPLES,
        epilog=EXIT_STATUS,
        formatter_class=_formatter,
        add_help=False,
        allow_abbrev=False,  # an abbreviation in a script would break when a flag is added
    )
    for title, add_flags in (
        ("what to watch", _add_targets),
        ("access", _add_access),
        ("what to show", _add_output),
        ("findings, recordings and the rest", _add_findings),
    ):
        add_flags(parser.add_argument_group(title).add_argument)
    return parser


_Add = Callable[..., Any]


def _add_targets(add: _Add) -> None:
    add(
        "--master",
        "--address",
        metavar="URL",
        help="Ray's dashboard; default: RAY_ADDRESS, or this machine",
    )
    add(
        "--slurm",
        metavar="JOB",
        nargs="?",
        const="",
        help="a Slurm job's id or name; default: the job that you are in, or your only one",
    )
    add(
        "hostfile",
        metavar="HOSTFILE",
        nargs="?",
        help="a file of machines to watch over ssh; with --why, it may be a log",
    )
    add("--hosts", metavar="LIST", help="machines to watch, as in 'gpu[01-16],login1'")
    add("--local", action="store_true", help="this machine")
    add("--ssh", action="store_true", help="also read Ray's nodes over ssh: RDMA, throttling")
    add(
        "--exporter",
        metavar="PORT",
        type=_whole(1, 65535),
        action="append",
        default=[],
        help="read a node, EFA or DCGM exporter (repeatable)",
    )
    add("--demo", metavar="NODES", nargs="?", const=DEFAULT_DEMO_NODES,
        type=_whole(1, MOST_DEMO_NODES), help="a simulated cluster")  # fmt: skip


def _add_access(add: _Add) -> None:
    add("--via", metavar="HOST", help="reach the dashboard through ssh to HOST")
    add(
        "--token-file", metavar="FILE", help="the dashboard's token; default: as for Ray's commands"
    )
    add(
        "--header",
        metavar="'NAME: VALUE'",
        action="append",
        default=[],
        help="an HTTP header for the dashboard (repeatable)",
    )
    add("--cacert", metavar="FILE", help="trust this certificate authority")
    add("--insecure", action="store_true", help="do not check the certificate")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_duration(0.1, 3600),
        help="limit on each request, and on --once (default 10)",
    )
    add("--scrape", metavar="WHEN", choices=("auto", "always", "never"), default="auto",
        help="read the nodes' metrics ports: auto, always, never")  # fmt: skip


def _add_output(add: _Add) -> None:
    add("--view", metavar="VIEW", choices=VIEWS, default="overview", help=", ".join(VIEWS))
    add(
        "--filter",
        metavar="TEXT",
        default="",
        help="keep rows by word, !word, COLUMN=VALUE or COLUMN<N",
    )
    add("--sort", metavar="COLUMN", help="sort by a column; --sort=-COLUMN inverts the order")
    add("--job", metavar="ID", help="only this Ray or Slurm job, by its name or id")
    add("-1", "--once", action="store_true", help="print one snapshot (the default in a pipe)")
    add("-n", dest="count", metavar="COUNT", type=_whole(1, 10**9), help="print COUNT snapshots")
    add("--batch", action="store_true", help="print snapshots until interrupted")
    add("--format", metavar="FORMAT", choices=FORMATS, help=", ".join(FORMATS))
    add("--json", dest="format", action="store_const", const="json", help="--format json")
    add(
        "-i",
        "--interval",
        metavar="SECONDS",
        type=_duration(0.05, 86400),
        help="time between refreshes (default 2)",
    )
    add("--poll-freq", metavar="MS", type=_whole(10, 86_400_000), help="the same, in milliseconds")
    add(
        "--window",
        metavar="SECONDS",
        type=_duration(0),
        default=0.0,
        help="watch this long before the first snapshot",
    )
    add("--theme", metavar="NAME", choices=THEMES, help=", ".join(THEMES))
    add("--no-color", action="store_true", help="no colour; NO_COLOR does the same")
    add("--ascii", action="store_true", help="draw with ASCII only")  # fmt: skip


def _add_findings(add: _Add) -> None:
    add(
        "--why",
        metavar="JOB",
        nargs="?",
        const="",
        help="explain a dead, hung or slow job; default: all",
    )
    add(
        "--stacks",
        action="store_true",
        help="--why with the workers' stacks; needs py-spy, and pauses each for a moment",
    )
    add(
        "--log",
        metavar="FILE",
        action="append",
        default=[],
        help="a job's log, a folder of logs, or - (repeatable)",
    )
    add("--check", action="store_true", help="print once, and exit by the worst finding")
    add(
        "--ignore",
        metavar="KIND",
        action="append",
        default=[],
        help="leave out this kind of finding (repeatable)",
    )
    add(
        "--since",
        metavar="DURATION",
        type=_duration(0),
        default=3600.0,
        help="how far back to look for failures (default 1h)",
    )
    add(
        "--record",
        metavar="FILE",
        help="append a snapshot every 10 s, or every -i; gzipped if FILE ends in .gz",
    )
    add("--replay", metavar="FILE", help="open a recording")
    add("--report", action="store_true", help="with --replay: GPU-hours and findings per job")
    add("--debug", action="store_true", help="print tracebacks and raytop's reasoning to stderr")
    add(
        "--completion",
        metavar="SHELL",
        choices=SHELLS,
        help="print tab completion for " + ", ".join(SHELLS),
    )
    add(
        "-V",
        "--version",
        action="version",
        version=f"raytop {__version__}",
        help="print the version",
    )
    add("-h", "--help", action="help", help="print this help")


def parse(argv: Optional[Sequence[str]] = None) -> argparse.Namespace:
    """Raises UsageError. `interval` is None unless the user chose one."""
    options = build_parser().parse_args(argv, argparse.Namespace(started=time.monotonic()))
    if options.poll_freq is not None:
        if options.interval is not None:
            raise UsageError("-i and --poll-freq both set the interval: give one")
        options.interval = options.poll_freq / 1000
    options.ignore = [kind.strip() for given in options.ignore for kind in given.split(",")]
    options.timeout_given, options.timeout = options.timeout is not None, options.timeout or 10.0
    options.theme = options.theme or _theme_of_the_environment()
    if options.stacks and options.why is None:
        options.why = ""
    if (
        options.hostfile is None
        and not options.log
        and re.search(r"\.(out|err|log)$|/", options.why or "")
        and os.path.exists(options.why)
    ):
        options.hostfile, options.why = options.why, ""  # `--why FILE` is `FILE --why`
    _place_the_argument(options)
    options.names_hosts = options.hostfile is not None or options.hosts is not None or options.local
    _refuse_contradictions(options)
    options.once = options.once or options.why is not None
    targets = (options.master, options.slurm, options.demo, options.replay)
    options.bare = not options.names_hosts and all(each is None for each in targets)
    return options


def first_deadline(options: argparse.Namespace) -> float:
    """--once ends within --timeout, counted from when the flags were read."""
    deadline: float = options.started + options.timeout - min(_TIME_TO_PRINT_S, options.timeout / 4)
    return deadline


def _theme_of_the_environment() -> str:
    theme = os.environ.get("RAYTOP_THEME", "").strip().lower() or THEMES[0]
    if theme not in THEMES:
        raise UsageError(f"RAYTOP_THEME is '{theme}'. The themes are {', '.join(THEMES)}")
    return theme


def _place_the_argument(options: argparse.Namespace) -> None:
    """Takes it for a Slurm job or a dashboard by its shape, unless a file has that name."""
    word = options.hostfile
    if word is None:
        return
    is_file = os.path.exists(word) and not os.path.isdir(word)
    flag = next((flag for flag, shape in _SHAPES if re.match(shape, word) and not is_file), None)
    if flag and getattr(options, flag):
        raise UsageError(f"--{flag} and the argument both say what to watch: give one")
    if flag:
        setattr(options, flag, word)
    elif options.why is not None and _is_log(word, has_log=bool(options.log)):
        options.log = [word, *options.log]
    else:
        return
    options.hostfile = None


def _is_log(path: str, has_log: bool) -> bool:
    """Whether the file in `raytop FILE --why` is a log, and not a list of hosts."""
    if path == "-" or os.path.isdir(path) or re.search(r"\.(out|err|log)(\.gz)?$", path):
        return True
    if not os.path.isfile(path):
        return not has_log  # a pipe can be read only once
    try:
        hosts = hostlist.read_hostfile(path)
    except UsageError:
        return True
    with open(path, "rb") as file:
        has_sentence = re.search(rb"(?m)^[^#=\n]*\w +\w[^=\n]*$", file.read(4096))
    # "Loading the model" is also a valid list, but hosts that share a line are numbered.
    return bool(has_sentence) and not has_log and any(map(str.isalpha, hosts))


def _refuse_contradictions(options: argparse.Namespace) -> None:
    def given(*flags: str) -> List[str]:
        values = (getattr(options, flag.lstrip("-").replace("-", "_")) for flag in flags)
        return [flag for flag, value in zip(flags, values) if value not in (None, False, [])]

    targets = given("--master", "--slurm", "--demo", "--replay")
    targets += [
        each.replace("hostfile", "HOSTFILE") for each in given("hostfile", "--hosts", "--local")
    ][:1]
    if len(targets) > 1:
        raise UsageError(f"{targets[0]} and {targets[1]} both say what to watch: give one")
    for flags in (given("--demo", "--replay"), given("--local", "--hosts", "hostfile")):
        useless = given("--via") + (given("--ssh", "--exporter") if not options.names_hosts else [])
        if flags and useless:
            raise UsageError(f"{useless[0]} cannot be used with {targets[0]}")
    counts = (
        given("--once", "--check", "--stacks", "--why")[:1]
        + given("--batch")
        + (["-n"] if options.count else [])
    )
    if len(counts) > 1:
        raise UsageError(f"{counts[0]} and {counts[1]} both say how many snapshots: give one")
    for flag in given(
        "--record", "--replay", "--job", "--via", "--cacert", "--token-file", "--log"
    ):
        value = getattr(options, flag[2:].replace("-", "_"))
        if not (all(value) if flag == "--log" else value):
            raise UsageError(f"{flag} is empty; is a shell variable unset?")
    if options.report and not options.replay:
        raise UsageError("--report sums up a recording: add --replay FILE")
    for flag in given("--check", "--why") if options.report else ():
        raise UsageError(f"--report cannot be used with {flag}")
    for flag in given("--report", "--why") if options.format not in (None, "text", "json") else ():
        raise UsageError(f"{flag} prints text or JSON, and not --format {options.format}")
    for flag in given("--record", "--stacks", "--log"):
        if options.replay:
            raise UsageError(f"{flag} cannot be used with --replay")
    if options.why and options.job not in (None, options.why):
        raise UsageError("--why and --job name different jobs: give one")
