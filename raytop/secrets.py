"""Finds the credentials in a command or a log's line."""

import re
from typing import Match

_HIDDEN = "***"
# The name must end in such a word, so that `--max-tokens` and `tokenizer_path` are no secrets.
_SECRET_NAME = re.compile(
    r"(?:token|secret|password|passwd|passphrase|credentials?|(?:^|[_.-])(?:pass|pwd|auth|sig)"
    r"|(?:api|access|secret|private|auth|license|account|master|encryption|wandb)[_.-]?key(?:_id)?"
    r"|authorization|signature)$",
    re.I,
)
# A model's vocabulary has tokens too.
_VOCABULARY = re.compile(
    r"(?:^|[_.-])(?:eos|bos|eot|eod|pad|unk|sep|cls|mask|stop|start|end|special|image|video|audio"
    r"|think|per|next|first|last|max|min|num|new)[_.-]token$",
    re.I,
)
_NO_SECRET = re.compile(r"(?i:true|false|none|null)|\$\{?\w+\}?|[-+]?\d{1,5}(?:\.\d+)?|")
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s"',;&)}\]]+|(?<=[ =])["'][^\s"']+)"""
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{2,80})"
# NAME=VALUE, "NAME": VALUE, --name VALUE, and a header or a YAML line.
_SIGN = r"""(?P<sign>\\?["']? ?= ?|\\?["']: ?|: ?| +)(?:(?:Bearer|Basic) +)?"""
_LABELLED = re.compile(_NAME + rf"(?={_SIGN}\\?{_VALUE})")
_KNOWN_SHAPES = re.compile(
    r"(?P<user>://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)"
    r"|(?P<bearer>\bBearer +)[\w.~+/=-]{12,}"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|glpat-[\w-]{20,})"
)


def masked(text: str) -> str:
    parts, copied = [], 0
    for found in _LABELLED.finditer(text):
        start, end = found.span("value")
        if start >= copied and _is_secret(found):
            quote = text[start] if text[start] in "\"'" else ""
            closing = quote if text[start + 1 : end].endswith(quote) else ""
            parts += [text[copied:start], quote, _HIDDEN, closing]
            copied = end
    return _KNOWN_SHAPES.sub(_without_the_secret, "".join(parts) + text[copied:])


def _without_the_secret(found: Match[str]) -> str:
    return (found.group("user") or found.group("bearer") or "") + _HIDDEN


def _is_secret(found: Match[str]) -> bool:
    name, sign, value = found.group("name", "sign", "value")
    value = value.strip("\"'\\")
    is_variable = name.isupper() and name.endswith("_KEY")
    if not (_SECRET_NAME.search(name) or is_variable) or _VOCABULARY.search(name):
        return False
    if _NO_SECRET.fullmatch(value):
        return False
    if sign.isspace():
        return name.startswith("--") and not value.startswith("--")
    # "Unexpected token: foo" is a sentence, and "HF_TOKEN: foo" is not.
    is_prose = sign.startswith(":") and name.isalpha() and not name.isupper()
    return not is_prose or name.lower() in ("password", "authorization") or len(value) >= 16
