"""Turns decoded JSON into the model's records, checking each value.

A record's reader is generated, as the standard library's dataclasses generates methods: a report
reads millions of records, and a call for each field took most of its time.
"""

import functools
from typing import Any, Callable, Dict, Iterator, Optional

from raytop.export import Selection, shape_of
from raytop.text import mask

_Read = Callable[[Any], Any]
_LARGEST_NUMBER = 1e30
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 50_000, 500
_texts: Dict[str, str] = {}  # snapshots repeat their names
# When one of these holds, `{0}` is a value that needs no conversion.
_AS_IT_IS = {
    int: "type({0}) is int and -1e30 < {0} < 1e30",
    float: "(type({0}) is float or type({0}) is int) and -1e30 < {0} < 1e30",
    bool: "type({0}) is bool",
}


@functools.lru_cache(None)
def reader(kind: Any, only: Optional[Selection] = None) -> _Read:
    """What it returns raises ValueError on a value of another type."""
    shape, inner = shape_of(kind)
    if shape == "record":
        return _record_reader(inner, only)
    if shape == "plain":
        return {str: _text, float: _number, int: _integer}.get(inner, lambda v: _expect(v, inner))
    read = reader(inner, only)
    if shape == "optional":
        return lambda value: None if value is None else read(value)
    if shape == "tuple":
        return lambda values: tuple(map(read, _expect(values, list)))
    return lambda values: {_text(key): read(value) for key, value in _expect(values, dict).items()}


def _record_reader(record: Any, only: Optional[Selection]) -> _Read:
    """The generated text holds only the model's own names, and nothing from a file."""
    wanted = dict(only or ()).get(record, " ".join(record._fields)).split()
    if not wanted:
        blank = record._make(map(record._field_defaults.get, record._fields))
        return lambda _: blank
    scope = {"record": record, "new": tuple.__new__, "expect": _expect, "texts": _texts}
    lines = ["def read(fields):", " if type(fields) is not dict: expect(fields, dict)"]
    values = []
    for name, kind in record.__annotations__.items():
        scope[f"default_{name}"] = record._field_defaults.get(name)
        values.append(f"the_{name}" if name in wanted else f"default_{name}")
        if name in wanted:
            shape, inner = shape_of(kind)
            kind = inner if shape == "optional" else kind
            scope[f"read_{name}"] = reader(kind, only)
            if shape_of(kind)[0] == "tuple":
                scope[f"item_{name}"] = reader(shape_of(kind)[1], only)
            lines += _field_lines(record, name, kind)
    lines.append(f" return new(record, ({', '.join(values)},))")
    exec("\n".join(lines), scope)
    read: _Read = scope["read"]
    return read


def _field_lines(record: Any, name: str, kind: Any) -> Iterator[str]:
    value = f"the_{name}"
    yield f" {value} = fields.get('{name}')"
    if name in record._field_defaults:
        yield f" if {value} is None: {value} = default_{name}"
    else:
        yield f" if {value} is None: raise ValueError('a {record.__name__} lacks a required field')"
    if kind is str:
        yield f" elif type({value}) is str: {value} = texts.get({value}) or read_{name}({value})"
    elif shape_of(kind)[0] == "tuple":
        one, many = f"(item_{name}({value}[0]),)", f"tuple(map(item_{name}, {value}))"
        yield f" elif type({value}) is list: {value} = {one} if len({value}) == 1 else {many}"
    elif kind in _AS_IT_IS:
        yield f" elif {_AS_IT_IS[kind].format(value)}: pass"
    yield f" else: {value} = read_{name}({value})"


def _text(value: Any) -> str:
    """Masked, since a recording may be from a release that kept credentials."""
    shown = mask(_expect(value, str))
    if len(value) <= _LONGEST_REMEMBERED:
        if len(_texts) >= _MOST_REMEMBERED:
            _texts.clear()
        _texts[value] = shown
    return shown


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
