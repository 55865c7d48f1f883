"""A Cluster as one line of JSON, and back."""

import json
from typing import Any, Callable, Dict, Iterable, Iterator, Tuple, Union

from raytop.errors import Problem
from raytop.model import ALIVE, Cluster
from raytop.text import clean

FORMAT = 1

# These fields of Cluster stand under "cluster"; the rest stand at the top.
_SUMMARY = ("address", "ray", "ray_version", "session", "start_time", "slurm", "resources")
_LARGEST_NUMBER = 1e30

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_Convert = Callable[[Any], Any]


class NewerFormat(Problem):
    pass


def json_pieces(cluster: Cluster) -> Iterator[str]:
    """Small pieces, because one large `json.dumps` would hold the GIL and freeze the keys."""
    fields = dict(zip(cluster._fields, cluster))
    summary = {name: _writer(Cluster.__annotations__[name])(fields.pop(name)) for name in _SUMMARY}
    yield _encode({"format": FORMAT, "time": fields.pop("time"), "cluster": summary})[:-1]
    for name, value in fields.items():
        write = _writer(Cluster.__annotations__[name])
        yield f',"{name}":'
        if isinstance(value, tuple) and value:
            for start in range(0, len(value), 50):
                yield ("," if start else "[") + _encode(write(value[start : start + 50]))[1:-1]
            yield "]"
        else:
            yield _encode(write(value))
    yield "}\n"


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
    cluster: Cluster = _reader(Cluster)(snapshot)
    return cluster


def _parts(kind: Any) -> Tuple[str, Any]:
    """How an annotation is built, in a way that holds from Python 3.6 on."""
    if hasattr(kind, "_fields"):
        return "record", kind
    arguments = getattr(kind, "__args__", None)
    if not arguments:
        return "plain", kind
    if arguments[-1] is type(None):
        return "optional", arguments[0]
    return ("tuple", arguments[0]) if arguments[-1] is Ellipsis else ("dict", arguments[1])


def _same(value: Any) -> Any:
    return value


_writers: Dict[Any, _Convert] = {}


def _writer(kind: Any) -> _Convert:
    if kind not in _writers:
        _writers[kind] = _make_writer(*_parts(kind))
    return _writers[kind]


def _make_writer(shape: str, inner: Any) -> _Convert:
    if shape == "record":
        return _record_writer(inner._fields, inner.__annotations__.items())
    write = _same if shape == "plain" else _writer(inner)
    if write is _same:
        return _same
    if shape == "optional":
        return lambda value: None if value is None else write(value)
    if shape == "tuple":
        return lambda values: list(map(write, values))
    return lambda values: {key: write(value) for key, value in values.items()}


def _record_writer(names: Tuple[str, ...], kinds: Iterable[Tuple[str, Any]]) -> _Convert:
    nested = [(name, _writer(kind)) for name, kind in kinds if _writer(kind) is not _same]

    def write(record: Any) -> Dict[str, Any]:
        fields = dict(zip(names, record))
        for name, convert in nested:
            value = fields[name]
            if value:
                fields[name] = convert(value)
        return fields

    return write


_readers: Dict[Any, _Convert] = {}


def _reader(kind: Any) -> _Convert:
    if kind not in _readers:
        _readers[kind] = _make_reader(*_parts(kind))
    return _readers[kind]


def _make_reader(shape: str, inner: Any) -> _Convert:
    if shape == "record":
        return _record_reader(inner)
    if shape == "plain":
        return {str: lambda value: clean(_expect(value, str)), float: _number, int: _integer}.get(
            inner, lambda value: _expect(value, inner)
        )
    read = _reader(inner)
    if shape == "optional":
        return lambda value: None if value is None else read(value)
    if shape == "tuple":
        return lambda values: tuple(map(read, _expect(values, list)))
    return lambda values: {clean(key): read(value) for key, value in _expect(values, dict).items()}


def _record_reader(record: Any) -> _Convert:
    readers = [(name, _reader(kind)) for name, kind in record.__annotations__.items()]

    def read(fields: Any) -> Any:
        _expect(fields, dict)
        given = {name: each(fields[name]) for name, each in readers if fields.get(name) is not None}
        try:
            return record(**given)
        except TypeError:
            raise ValueError(f"a {record.__name__} lacks a required field") from None

    return read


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
