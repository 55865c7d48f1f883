"""Finds the credentials in a command or a log's line."""

import re
from typing import Match

_HIDDEN = "***"
_MAY_HOLD_ONE = re.compile(
    r"token|key|secret|pass|pwd|auth|cred|bearer|sig|@|login|curl|\b(?:hf_|sk-|gh\w_|g\w*pat)", re.I
)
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
# NAME=VALUE, "NAME": VALUE, a header or a YAML line, '--name', 'VALUE' in a list of arguments,
# Megatron's `name ..... VALUE`, and --name VALUE.
_SIGN = r"""(?P<sign>\\?["']? ?= ?|\\?["']: ?|: ?|\\?["'], ?| \.{3,80} | +)"""
_WRAPPER = r"""(?:(?:Bearer|Basic|Token) +|SecretStr\(|b(?=["']))?"""
_LABELLED = re.compile(_NAME + rf"(?={_SIGN}{_WRAPPER}\\?{_VALUE})")
# What comes before the secret is in a group.
_KNOWN_SHAPES = re.compile(
    r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)"
    r"|(https?://)[^\s/:@]{1,500}(?=@)"
    r"|(\bBearer +)[\w.~+/=-]{12,}"
    r"""|(\bSecretStr\(["'])[^"']+"""
    r"|(\bwandb login +(?:--relogin +|--host[= ]\S+ +)*)\w[\w-]{9,}"
    r"""|(\bcurl (?:\S+ +){0,20}?(?:-u *|--user[= ])["']?[^\s:"']*:)[^\s"']+"""
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|glpat-[\w-]{20,}"
    r"|github_pat_\w{20,})"
)


def masked(text: str) -> str:
    if not _MAY_HOLD_ONE.search(text):
        return text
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
    return "".join(found.groups("")) + _HIDDEN


def _is_secret(found: Match[str]) -> bool:
    name, sign, value = found.group("name", "sign", "value")
    value = value.strip("\"'\\")
    is_variable = name.isupper() and name.endswith("_KEY")
    if not (_SECRET_NAME.search(name) or is_variable) or _VOCABULARY.search(name):
        return False
    if _NO_SECRET.fullmatch(value):
        return False
    if sign.isspace() or "," in sign:
        return name.startswith("--") and not value.startswith("--")
    # "Unexpected token: foo" is a sentence, and "HF_TOKEN: foo" is not.
    is_prose = sign.startswith(":") and name.isalpha() and not name.isupper()
    return not is_prose or name.lower() in ("password", "authorization") or len(value) >= 16
