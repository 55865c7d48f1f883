"""The argument, the environment, and the shells' completion."""

import shutil
import subprocess
import time

import pytest

from raytop import __version__, options
from raytop.errors import UsageError
from tests.support import run_raytop


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("word", "field"),
    [
        ("4242", "slurm"),
        ("4242_7", "slurm"),
        ("4242+1", "slurm"),
        ("http://head:8265", "master"),
        ("ray://head", "master"),
        ("head:8265/#/jobs", "master"),
        ("[fd00::1]:8265", "master"),
        ("192.0.2.7", "master"),
        ("hosts.txt", "hostfile"),
        ("runs/4242", "hostfile"),
    ],
)
def test_the_argument_is_known_by_its_shape(word, field):
    parsed = options.parse([word])
    fields = ("slurm", "master", "hostfile")
    assert {name: getattr(parsed, name) for name in fields if getattr(parsed, name)} == {
        field: word
    }
    assert not parsed.bare


def test_a_file_of_that_name_is_still_a_host_file_but_a_folder_is_not(tmp_path):
    (tmp_path / "4242").write_text("gpu01\n")
    (tmp_path / "4243").mkdir()
    assert (options.parse(["4242"]).hostfile, options.parse(["4243"]).slurm) == ("4242", "4243")


def test_log_may_be_repeated():
    assert options.parse(["--log", "a.out", "--log", "-"]).log == ["a.out", "-"]


@pytest.mark.parametrize(
    ("name", "content", "is_log"),
    [
        ("slurm-4242.out", "Killed\n", True),
        ("nohup", "ValueError: no data\n", True),
        ("output", "Loading the model\nstep 1 loss 2.5\n", True),
        ("hosts", "gpu01 gpu02\n", False),
        ("hosts", "# my two boxes\nalpha slots=8\nbeta slots=8\n", False),
    ],
)
def test_with_why_a_file_that_is_no_host_list_is_a_log(tmp_path, name, content, is_log):
    (tmp_path / name).write_text(content)
    parsed = options.parse([name, "--why"])
    assert (parsed.log, parsed.hostfile) == (([name], None) if is_log else ([], name))
    assert options.parse([name]).hostfile == name


def test_with_why_a_folder_and_a_pipe_are_logs(tmp_path):
    (tmp_path / "logs").mkdir()
    assert options.parse(["logs", "--why", "--log", "a.err"]).log == ["logs", "a.err"]
    assert options.parse(["-", "--why"]).log == ["-"]
    assert options.parse(["--why", "logs/"]).log == ["logs/"]
    assert options.parse(["--why", "logs"]).why == "logs"  # it may well be a job's name


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("4242 --slurm 7", "both say what to watch"),
        ("4242 --master head", "both say what to watch"),
        ("--why --batch", "how many snapshots"),
        ("--why --format csv", "text or JSON"),
        ("--why a --job b", "different jobs"),
        ("--stacks --replay run.jsonl", "--stacks cannot be used with --replay"),
    ],
)
def test_contradictions_are_named(flags, complaint):
    with pytest.raises(UsageError, match=complaint):
        options.parse(flags.split())


def test_stacks_imply_why_which_implies_once():
    parsed = options.parse(["--stacks"])
    assert (parsed.why, parsed.once) == ("", True)


def test_the_theme_comes_from_the_flag_and_else_from_the_environment(monkeypatch):
    assert options.parse([]).theme == "dark"
    monkeypatch.setenv("RAYTOP_THEME", "Light")
    assert (options.parse([]).theme, options.parse(["--theme", "mono"]).theme) == ("light", "mono")
    monkeypatch.setenv("RAYTOP_THEME", "neon")
    with pytest.raises(UsageError, match=r"RAYTOP_THEME is 'neon'\. The themes are dark"):
        options.parse([])


def test_the_short_flag_for_the_version():
    assert run_raytop("-V").stdout == f"raytop {__version__}\n"


def test_help_fits_two_screens():
    lines = options.build_parser().format_help().splitlines()
    assert len(lines) <= 2 * 40 and max(map(len, lines)) <= 80


# Each prints what the shell offers for the command line in its argument.
BASH = """
source ./script; read -ra COMP_WORDS <<<"$1"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
_raytop; printf '%s\\n' "${COMPREPLY[@]}"
"""
ZSH = """
zmodload zsh/zpty; zpty shell zsh -f -i
zpty -w shell 'autoload compinit; compinit -uD; source ./script; raytop() { echo "<<$*>>"; }'
zpty -w shell "$1"$'\\t'
while zpty -r shell line; do
    [[ $line =~ '<<([^$]*)>>' ]] && { echo ${match[1]##* }; break; }
done
zpty -d shell
"""
SHELLS = {
    "bash": ["bash", "-c", BASH, "bash"],
    "zsh": ["zsh", "-f", "-c", ZSH, "zsh"],
    "fish": ["fish", "--no-config", "-c", "source ./script; complete -C $argv[1] | cut -f 1"],
}


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("raytop --stac", "--stacks"),
        ("raytop --view tr", "train"),
        ("raytop --ignore node_", "node_dead"),
    ],
)
def test_a_real_shell_completes(shell, typed, offered, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (tmp_path / "script").write_text(run_raytop("--completion", shell).stdout)
    printed = subprocess.check_output(
        [*SHELLS[shell], typed], timeout=120, stdin=subprocess.DEVNULL
    )
    assert printed.decode().split() == [offered]


def test_each_call_in_one_process_has_its_whole_time_out():
    before = time.monotonic()
    assert options.first_deadline(options.parse(["--once", "--timeout", "10"])) >= before + 9.5
