"""A Cluster as one line of JSON, and back."""

import functools
import json
from itertools import chain, islice
from typing import Any, Iterator, List, Optional, Sequence, Tuple, Union

from raytop.errors import Problem
from raytop.latency import yield_to_ui
from raytop.model import ALIVE, Cluster

FORMAT = 1

# These fields of Cluster stand under "cluster"; the rest stand at the top.
_SUMMARY = ("address", "ray", "ray_version", "session", "start_time", "slurm", "resources")
_BATCH = 100

_one_a_line = json.JSONEncoder(separators=("\n", ":"), check_circular=False).encode


Selection = Tuple[Tuple[type, str], ...]  # a record, and its fields' names between spaces


class NewerFormat(Problem):
    pass


def json_pieces(cluster: Cluster) -> Iterator[str]:
    """Small pieces, because one large `json.dumps` would hold the GIL and freeze the keys."""
    kinds, fields = Cluster.__annotations__, dict(zip(cluster._fields, cluster))
    summary = (f'"{name}":{_written(kinds[name], [fields.pop(name)])[0]}' for name in _SUMMARY)
    yield f'{{"format":{FORMAT},"time":{fields.pop("time")!r},"cluster":{{{",".join(summary)}}}'
    for name in ("findings", "sources"):  # a recording's scanner looks for them at the end
        fields[name] = fields.pop(name)
    for name, value in fields.items():
        yield f',"{name}":'
        if isinstance(value, tuple) and value:
            for start in range(0, len(value), _BATCH):
                yield_to_ui()
                batch = _written(kinds[name], [value[start : start + _BATCH]])[0]
                yield ("," if start else "[") + batch[1:-1]
            yield "]"
        else:
            yield _written(kinds[name], [value])[0]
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
    return from_fields(snapshot)


def from_fields(snapshot: object, only: Optional[Selection] = None) -> Cluster:
    """As `from_json`, of a decoded line. Of the records in `only`, other fields are skipped."""
    from raytop.decoding import reader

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
    cluster: Cluster = reader(Cluster, only)(snapshot)
    return cluster


@functools.lru_cache(None)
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


def _written(kind: Any, values: Sequence[Any]) -> List[str]:
    """The JSON of each value. Records go a field at a time, which keeps the loops in C."""
    shape, inner = shape_of(kind)
    if not values:
        return []
    if shape == "record":
        template = "{" + ",".join(f'"{name}":%s' for name in inner._fields) + "}"
        fields = map(_written, inner.__annotations__.values(), zip(*values))
        return list(map(template.__mod__, zip(*fields)))
    if shape == "plain" or (shape == "optional" and shape_of(inner)[0] == "plain"):
        return _one_a_line(values)[1:-1].split("\n")
    if shape == "optional":
        known = iter(_written(inner, [value for value in values if value is not None]))
        return ["null" if value is None else next(known) for value in values]
    if shape == "tuple":
        items = iter(_written(inner, list(chain.from_iterable(values))))
        return ["[" + ",".join(islice(items, len(each))) + "]" if each else "[]" for each in values]
    keys = _written(str, list(chain.from_iterable(values)))
    members = _written(inner, list(chain.from_iterable(map(dict.values, values))))
    pairs = map(":".join, zip(keys, members))
    return ["{" + ",".join(islice(pairs, len(each))) + "}" for each in values]
