"""Write the man page from the parser: `python -m docs.manpage docs/raytop.1`."""

import re
import sys
from pathlib import Path

from raytop import __version__
from raytop.options import build_parser

ENVIRONMENT = {
    "RAY_API_SERVER_ADDRESS, RAY_ADDRESS": "Where Ray is, when no option says what to watch.",
    "RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH": "The token, or its file. Otherwise ~/.ray/auth_token.",
    "RAY_JOB_HEADERS": "Extra headers for the dashboard, as a JSON object.",
    "RAYTOP_THEME": "The theme, when --theme is not given.",
    "NO_COLOR": "When set, no colour is used.",
}


def escaped(text):
    text = text.replace("\\", r"\e").replace("-", r"\-")
    return r"\&" + text.replace("'", r"\(aq").replace("~", r"\(ti")


def entry(term, description):
    return [".TP", term, escaped(description)]


def bold(text):
    return rf"\fB{escaped(text)}\fR"


def term(action):
    value = rf"\fI{escaped(action.metavar)}\fR" if action.metavar else ""
    if not action.option_strings:
        return value
    flags = ", ".join(map(bold, action.option_strings))
    return f"{flags} [{value}]" if action.nargs == "?" else f"{flags} {value}".strip()


def page():
    parser = build_parser()
    summary, examples = parser.description.split("\n\nexamples:\n")
    lines = [r".\" Made by `make man`: edit raytop/options.py or docs/manpage.py."]
    lines += [f'.TH RAYTOP 1 "" "raytop {__version__}" "User Commands"', ".nh", ".ad l"]
    lines += [".SH NAME", r"raytop \- " + summary.partition(":")[0]]
    lines += [".SH SYNOPSIS", escaped(parser.usage)]
    lines += [".SH DESCRIPTION", escaped(summary), ".PP"]
    lines += ["On a terminal raytop is a live screen, where", bold("?"), "lists the keys."]
    lines += ["In a pipe it prints one snapshot. It only reads, and never changes the cluster."]
    lines += [".SH OPTIONS"]
    for group in parser._action_groups:
        if group._group_actions:
            lines.append(f".SS {group.title.capitalize()}")
        for action in group._group_actions:
            lines += entry(term(action), action.help.replace("%%", "%"))
    lines += [".SH EXIT STATUS", escaped(" ".join(parser.epilog.partition(": ")[2].split()))]
    lines += [".SH ENVIRONMENT"]
    for names, meaning in ENVIRONMENT.items():
        lines += entry(bold(names), meaning)
    lines += [".SH EXAMPLES"]
    rows = examples.splitlines()
    # The explanations start in one column, which a long command may almost reach.
    column = re.match(r"\s*\S.*?\s\s+", rows[0]).end()
    for row in rows:
        lines += entry(bold(row[:column].strip()), row[column:])
    lines += [".SH SEE ALSO", ".BR htop (1),", r".BR nvidia\-smi (1),", ".BR squeue (1),"]
    lines += ["and the pages under docs/ in the source."]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    Path(sys.argv[1]).write_text(page(), "ascii")
