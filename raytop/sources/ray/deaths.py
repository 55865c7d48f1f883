"""Why an actor died, from what Ray's list of actors says."""

import re
from typing import Any, Dict, Optional, Tuple

from raytop.logs.errors import cause_in
from raytop.model import CRASHED, ENDED, NODE_DIED, OUT_OF_MEMORY, Actor
from raytop.sources.ray.fields import common_string, last_lines, record

_ENDED_REASONS = ("OWNER_DIED", "RAY_KILL", "OUT_OF_SCOPE", "REF_DELETED")
_ENDED = (
    r"ray\.kill|owner has died|references to the actor|INTENDED_(USER|SYSTEM)_EXIT|out of scope"
    r"|placement group( \S+){0,3} (removed|deleted)|\bjob( \S+){0,2} finished"
)
_OUT_OF_MEMORY = r"NODE_OUT_OF_MEMORY|low on memory|OutOfMemoryError|CUDA out of memory"


def with_death(actor: Actor, contexts: Dict[str, Any]) -> Actor:
    if not contexts:
        return actor
    name = next(iter(contexts))
    context = record(contexts, name)
    raised = context.get("formatted_exception_string")
    lines = last_lines(raised or context.get("error_message"), 200)
    said = " ".join(lines)
    quotes_a_log = raised or name == "runtime_env_failed_context"
    by_reason = context.get("reason") in _ENDED_REASONS
    if not quotes_a_log and (by_reason or re.search(_ENDED, _own_words(lines), re.I)):
        kind = ENDED
    elif name == "oom_context" or re.search(_OUT_OF_MEMORY, said):
        kind = OUT_OF_MEMORY
    elif context.get("reason") == "NODE_DIED" or re.search("node (has )?died", said):
        kind = NODE_DIED
    else:
        kind = CRASHED
    traceback = raised or "Traceback (most recent" in said
    cause = _raised(lines) if traceback else _first_sentence(said)
    detail = () if kind == ENDED else lines[-12:] if traceback else lines[:12]
    return actor._replace(death_kind=kind, death_cause=common_string(cause), death_detail=detail)


def _first_sentence(said: str) -> str:
    gist = said.partition("Worker exit detail: ")[2] or said
    if "owner has died" in said:
        gist = said
    return re.sub("^The actor is dead because ", "", gist).partition(". ")[0].rstrip(".")[:300]


def _own_words(lines: Tuple[str, ...]) -> str:
    """Ray's sentences, without the traceback or the log that may follow them."""
    return " ".join(lines[:3]).partition("Traceback (most recent")[0]


def _raised(lines: Tuple[str, ...]) -> Optional[str]:
    return cause_in("\n".join(lines)).line or next(reversed(lines), None)
