"""The names of `typing`, with light stand-ins on Python 3.6.

There, each `List[int]` makes a class and each NamedTuple compiles one, which takes longer than
all the rest of `--once`. The stand-ins keep only what raytop reads at run time.
"""

import sys
from operator import itemgetter

__all__ = [
    "IO", "TYPE_CHECKING", "Any", "Callable", "Container", "DefaultDict", "Deque", "Dict",
    "FrozenSet", "Generator", "Hashable", "Iterable", "Iterator", "List", "Mapping", "Match",
    "NamedTuple", "Optional", "Pattern", "Sequence", "Set", "Tuple", "Type", "TypeVar", "Union",
    "cast",
]  # fmt: skip

TYPE_CHECKING = False  # type checkers take this name for true
if TYPE_CHECKING or sys.version_info >= (3, 7):
    from typing import (
        IO,
        Any,
        Callable,
        Container,
        DefaultDict,
        Deque,
        Dict,
        FrozenSet,
        Generator,
        Hashable,
        Iterable,
        Iterator,
        List,
        Mapping,
        Match,
        NamedTuple,
        Optional,
        Pattern,
        Sequence,
        Set,
        Tuple,
        Type,
        TypeVar,
        Union,
        cast,
    )
else:

    class _Alias:
        def __init__(self, arguments=(), more=()):
            self.__args__, self._more = arguments, more

        def __getitem__(self, arguments):
            return _Alias((arguments if type(arguments) is tuple else (arguments,)) + self._more)

    class _Record(tuple):
        __slots__ = ()
        _make = classmethod(tuple.__new__)

        def _replace(self, **changes):
            changed = self._make(map(changes.pop, self._fields, self))
            if changes:
                raise ValueError(f"Got unexpected field names: {list(changes)}")
            return changed

        def _asdict(self):
            return dict(zip(self._fields, self))

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            values = ", ".join(f"{name}={value!r}" for name, value in zip(self._fields, self))
            return f"{type(self).__name__}({values})"

    def _first_new(_cls, *values, **named):
        """Compiles the record's own `__new__`, since a run makes only some kinds of record."""
        record = next(each for each in _cls.__mro__ if "_fields" in vars(each))
        names = ", ".join(record._fields)
        new = eval(f"lambda _cls, {names}: _new(_cls, ({names},))", {"_new": tuple.__new__})
        new.__defaults__ = tuple(record._field_defaults.values())
        record.__new__ = staticmethod(new)
        return new(_cls, *values, **named)

    class _RecordMaker(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = tuple(body["__annotations__"])
            body["_field_defaults"] = {field: body[field] for field in fields if field in body}
            body.update((field, property(itemgetter(at))) for at, field in enumerate(fields))
            return type(
                name, (_Record,), dict(body, __slots__=(), __new__=_first_new, _fields=fields)
            )

    class NamedTuple(metaclass=_RecordMaker):
        pass

    def TypeVar(*_, **__):  # noqa: N802
        return _Alias()

    def cast(_, value):
        return value

    Optional = _Alias(more=(type(None),))
    Any = Callable = Container = DefaultDict = Deque = Dict = FrozenSet = _Alias()
    Generator = Hashable = IO = Iterable = Iterator = List = Mapping = _Alias()
    Match = Pattern = Sequence = Set = Tuple = Type = Union = _Alias()
