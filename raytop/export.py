"""A Cluster as one line of JSON, and back."""

import functools
import json
from typing import Any, Callable, Iterator, Optional, Tuple, Union

from raytop.errors import Problem
from raytop.latency import yield_to_ui
from raytop.model import ALIVE, Cluster
from raytop.text import mask

FORMAT = 1

# These fields of Cluster stand under "cluster"; the rest stand at the top.
_SUMMARY = ("address", "ray", "ray_version", "session", "start_time", "slurm", "resources")
_BATCH = 100
_LARGEST_NUMBER = 1e30

Selection = Tuple[Tuple[type, str], ...]  # a record, and its fields' names between spaces
_Read = Callable[[Any], Any]


class NewerFormat(Problem):
    pass


def json_pieces(cluster: Cluster) -> Iterator[str]:
    """Small pieces, because one large `json.dumps` would hold the GIL and freeze the keys."""
    fields = dict(zip(cluster._fields, cluster))
    summary = {name: fields.pop(name) for name in _SUMMARY}
    yield f'{{"format":{FORMAT},"time":{fields.pop("time")!r},"cluster":{_json(summary)}'
    for name in ("findings", "sources"):  # a recording's scanner looks for them at the end
        fields[name] = fields.pop(name)
    for name, value in fields.items():
        yield f',"{name}":'
        if type(value) is tuple and value:
            for start in range(0, len(value), _BATCH):
                yield_to_ui()
                yield ("," if start else "[") + _json(value[start : start + _BATCH])[1:-1]
            yield "]"
        else:
            yield _json(value)
    yield "}\n"


def _json(value: Any) -> str:
    return json.dumps(_plain(value), separators=(",", ":"))


def _plain(value: Any) -> Any:
    """With each record as a dict, since `json` would write a list."""
    if type(value) is tuple:
        return [_plain(item) for item in value]
    if isinstance(value, (tuple, dict)):
        pairs = value.items() if isinstance(value, dict) else zip(value._fields, value)  # type: ignore[attr-defined]
        return {
            key: _plain(item) if isinstance(item, (tuple, dict)) else item for key, item in pairs
        }
    return value


def to_json(cluster: Cluster) -> str:
    """ASCII, with its newline."""
    return "".join(json_pieces(cluster))


def without_quiet_actors(cluster: Cluster, limit: int = 200) -> Cluster:
    """Keeps every actor of a small cluster; of a large one, those that a finding names.

    GPU owners and Train ranks stand in their own records either way.
    """
    if len(cluster.actors) <= limit:
        return cluster
    named = {finding.actor_id for finding in cluster.findings}
    kept = [actor for actor in cluster.actors if actor.id in named]
    rest = [actor for actor in cluster.actors if actor.id not in named]
    rest.sort(key=lambda actor: actor.state != ALIVE)
    kept += rest[: max(limit - len(kept), 0)]
    omitted = cluster.actors_omitted + len(cluster.actors) - len(kept)
    return cluster._replace(actors=tuple(kept), actors_omitted=omitted)


def from_json(line: Union[str, bytes]) -> Cluster:
    """Unknown fields are ignored and missing ones are unknown. Raises ValueError or NewerFormat."""
    try:
        snapshot = json.loads(line)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return from_fields(snapshot)


def from_fields(snapshot: object, only: Optional[Selection] = None) -> Cluster:
    """As `from_json`, of a decoded line. Of the records in `only`, other fields are skipped."""
    if not isinstance(snapshot, dict) or type(snapshot.get("format")) is not int:
        raise ValueError("not a raytop snapshot")
    if snapshot["format"] > FORMAT:
        raise NewerFormat(
            f"this recording has format {snapshot['format']} and this raytop reads up to format "
            f"{FORMAT}: use a newer raytop"
        )
    summary = snapshot.get("cluster")
    if isinstance(summary, dict):
        snapshot = {"ray": summary.get("ray_version") is not None, **summary, **snapshot}
    cluster: Cluster = _reader(Cluster, only)(snapshot)
    return cluster


def shape_of(kind: Any) -> Tuple[str, Any]:
    """How an annotation is built, in a way that holds from Python 3.6 on."""
    if hasattr(kind, "_fields"):
        return "record", kind
    arguments = getattr(kind, "__args__", None)
    if not arguments:
        return "plain", kind
    if arguments[-1] is type(None):
        return "optional", arguments[0]
    return ("tuple", arguments[0]) if arguments[-1] is Ellipsis else ("dict", arguments[1])


@functools.lru_cache(None)
def _reader(kind: Any, only: Optional[Selection]) -> _Read:
    """A function that makes a `kind` of decoded JSON, and raises ValueError on another type."""
    shape, inner = shape_of(kind)
    if shape == "record":
        return _record_reader(inner, only)
    if shape == "plain":
        return {str: _text, float: _number, int: _integer}.get(inner, lambda v: _expect(v, inner))
    read = _reader(inner, only)
    if shape == "optional":
        return lambda value: None if value is None else read(value)
    if shape == "tuple":
        return lambda values: tuple(map(read, _expect(values, list)))
    return lambda values: {_text(key): read(value) for key, value in _expect(values, dict).items()}


def _record_reader(record: Any, only: Optional[Selection]) -> _Read:
    wanted = dict(only or ()).get(record, " ".join(record._fields)).split()
    readers = [(name, _reader(record.__annotations__[name], only)) for name in wanted]
    skipped = dict.fromkeys(set(record._fields) - set(record._field_defaults) - set(wanted))

    def read(fields: Any) -> Any:
        _expect(fields, dict)
        given = {name: each(fields[name]) for name, each in readers if fields.get(name) is not None}
        try:
            return record(**skipped, **given)
        except TypeError:
            raise ValueError(f"a {record.__name__} lacks a required field") from None

    return read


def _text(value: Any) -> str:
    """Masked, since a recording may be from a release that kept credentials."""
    return _masked(_expect(value, str))


_masked = functools.lru_cache(20_000)(mask)  # snapshots repeat their names


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _number(value: Any) -> Any:
    if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER:
        raise ValueError("expected a finite number")
    return value


def _integer(value: Any) -> int:
    return int(_number(value))
