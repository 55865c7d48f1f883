"""Completion scripts for bash, zsh and fish, made from the parser."""

import argparse
import re
import shlex
from typing import Iterator, List, NamedTuple, Sequence

from raytop.findings import KINDS


class _Flag(NamedTuple):
    names: Sequence[str]
    help: str
    metavar: str  # empty if it takes no value
    optional: bool  # its value is
    choices: Sequence[str]

    @property
    def takes_file(self) -> bool:
        return self.metavar == "FILE"


def script(shell: str, parser: argparse.ArgumentParser) -> str:
    flags = [
        _Flag(
            action.option_strings,
            action.help or "",
            re.sub(r"\W+", " ", str(action.metavar or "")).strip(),
            action.nargs == "?",
            list(KINDS if action.metavar == "KIND" else action.choices or ()),
        )
        for action in parser._actions
        if action.option_strings
    ]
    return "\n".join({"bash": _bash, "zsh": _zsh, "fish": _fish}[shell](flags)) + "\n"


def _bash(flags: List[_Flag]) -> Iterator[str]:
    def offer(words: Sequence[str]) -> str:
        return f'COMPREPLY=($(compgen -W {shlex.quote(" ".join(words))} -- "$word"))'

    yield "_raytop() {"
    yield "    local word=${COMP_WORDS[COMP_CWORD]} flag=${COMP_WORDS[COMP_CWORD-1]}"
    yield "    # Bash splits --view=gpus into three words."
    yield "    [[ $flag == = ]] && flag=${COMP_WORDS[COMP_CWORD-2]}"
    yield "    [[ $word == = ]] && word="
    yield "    COMPREPLY=()"
    yield "    case $flag in"
    for flag in flags:
        if flag.choices:
            yield f"    {'|'.join(flag.names)}) {offer(flag.choices)}; return ;;"
    free = [each for each in flags if each.metavar and not (each.takes_file or each.optional)]
    names = "|".join(name for each in free if not each.choices for name in each.names)
    yield f"    {names}) compopt +o default 2>/dev/null; return ;;"
    yield "    esac"
    yield f"    [[ $word != -* ]] || {offer([name for each in flags for name in each.names])}"
    yield "}"
    yield "complete -o default -F _raytop raytop"


def _zsh(flags: List[_Flag]) -> Iterator[str]:
    yield "#compdef raytop"
    yield "_raytop() {"
    yield "    _arguments \\"
    for flag in flags:
        about = re.sub(r"([][:\\])", r"\\\1", flag.help)
        values = (
            f"({' '.join(flag.choices)})" if flag.choices else "_files" if flag.takes_file else " "
        )
        value = f"{'::' if flag.optional else ':'}{flag.metavar}:{values}" if flag.metavar else ""
        for name in flag.names:
            equals = "=" if flag.metavar and name.startswith("--") and not flag.optional else ""
            yield f"        {shlex.quote(f'*{name}{equals}[{about}]{value}')} \\"
    yield "        '::host file:_files'"
    yield "}"
    yield "# It works when sourced, and as the file _raytop in fpath."
    yield 'if [[ $funcstack[1] == _raytop ]]; then _raytop "$@"; else compdef _raytop raytop; fi'


def _fish(flags: List[_Flag]) -> Iterator[str]:
    for flag in flags:
        words = ["complete", "-c", "raytop", "-d", flag.help]
        for name in flag.names:
            words += ["-l" if name.startswith("--") else "-s", name.lstrip("-")]
        if flag.metavar and not flag.optional:
            words.append("-r" if flag.takes_file else "-x")
        if flag.choices:
            words += ["-a", " ".join(flag.choices)]
        yield " ".join(map(shlex.quote, words))
