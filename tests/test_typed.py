"""A record behaves alike on every Python, though 3.6 has our own NamedTuple."""

import copy
import pickle

import pytest

from raytop.model import Gpu, Usage


def test_a_record_is_a_named_tuple():
    gpu = Gpu(3, util_percent=97)
    assert (gpu.index, gpu[2], gpu.kind, gpu.label) == (3, 97, "GPU", "3")
    assert gpu._replace(index=4) == Gpu(4, None, 97) == Gpu._make((4, *gpu[1:]))
    assert Gpu(**gpu._asdict()) == copy.copy(gpu) == pickle.loads(pickle.dumps(gpu))
    assert repr(Usage(1)) == "Usage(used=1, total=None)"
    assert hash(Usage(1, 2)) == hash((1, 2))


def test_a_record_refuses_what_a_named_tuple_does():
    with pytest.raises(TypeError):
        Gpu()
    with pytest.raises((TypeError, ValueError)):
        Usage()._replace(size=1)
    for name in ("used", "size"):
        with pytest.raises(AttributeError):
            setattr(Usage(), name, 1)
