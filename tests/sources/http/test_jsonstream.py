import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytop.errors import Problem
from raytop.sources.http import jsonstream

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def in_pieces(document, size):
    data = json.dumps(document, ensure_ascii=False).encode()
    return [data[at : at + size] for at in range(0, len(data), size)]


@settings(derandomize=True, deadline=None)
@given(st.lists(values, max_size=5), st.integers(1, 50), st.booleans())
def test_any_split_gives_what_json_loads_gives(items, size, keyed):
    collection = {f"k{n}": item for n, item in enumerate(items)} if keyed else items
    taken = []
    pieces = in_pieces({"a": 1, "rows": collection, "z": [2]}, size)
    rest = jsonstream.decode_around(pieces, r'"rows":\s*[\[{]', taken.append)
    assert taken == items
    assert rest == {"a": 1, "rows": {} if keyed else [], "z": [2]}


@pytest.mark.parametrize("body", [b"", b'{"rows": [1, {"a"', b'{"rows": [1]', b'{"rows": null}'])
def test_what_is_not_whole_is_refused(body):
    with pytest.raises(ValueError):
        jsonstream.decode_around([body], r'"rows":\s*\[', [].append)


def test_an_endless_value_is_refused():
    def endless():
        yield b'{"rows": ["'
        while True:
            yield b"x" * (1 << 20)

    with pytest.raises(Problem, match="over the limit of 4 MiB"):
        jsonstream.decode_around(endless(), r'"rows":\s*\[', [].append)
