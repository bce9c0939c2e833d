import collections

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_fsdp2_ext import CheckpointError
from accelerate_fsdp2_ext.format import values
from tests.support.compare import frozen

keys = st.one_of(
    st.text(max_size=3), st.sampled_from(["$ref", "$"]), st.integers(), st.tuples(st.integers(), st.none())
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    st.frozensets(st.integers(0, 7)),
    st.sampled_from(
        [torch.bfloat16, torch.device("cpu"), torch.Size([2, 0]), np.float32(0.1), np.arange(4).reshape(2, 2)]
    ),
    st.sampled_from([torch.tensor(1.5), torch.zeros(0, 3), torch.arange(6).view(2, 3).t(), collections.Counter("aab")]),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: collections.deque(items, 9)),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(collections.OrderedDict),
        st.dictionaries(keys, inner).map(lambda items: collections.defaultdict(list, items)),
    ),
    max_leaves=12,
)


@given(trees)
def test_values_come_back_from_json_with_their_types(value):
    restored = values.decode(msgspec.json.decode(msgspec.json.encode(values.encode(value))))
    assert type(restored) is type(value) and frozen(restored) == frozen(value)


class Custom:
    number = 0


def test_an_object_needs_torchs_permission_both_ways():
    custom = Custom()
    custom.number = 4
    with pytest.raises(CheckpointError, match=r"a\.0: a Custom .* torch\.serialization\.add_safe_globals"):
        values.encode({"a": [custom]})
    with torch.serialization.safe_globals([Custom]):
        encoded = values.encode(custom)
        assert values.decode(encoded).number == 4
    with pytest.raises(CheckpointError, match="not allowed"):
        values.decode(encoded)


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(CheckpointError, match="nested more than"):
        values.encode(cycle)
