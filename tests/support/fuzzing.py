"""Seeded, brief fuzzing: random JSON values, and valid messages with a few random faults."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

BRIEF = settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)

TEXTS = st.text('"\\[]{},: aé\0', max_size=8)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


def places_in(value):
    """Every (map or list, key or index) in a value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@st.composite
def with_faults(draw, valid, others=JSON_VALUES):
    """A copy of a value in which up to three parts are gone, or replaced by another value or by another part."""
    damaged = copy.deepcopy(valid)
    for _ in range(draw(st.integers(1, 3))):
        places = list(places_in(damaged))
        if not places:
            break
        parent, key = draw(st.sampled_from(places))
        if draw(st.integers(0, 5)) == 5:
            del parent[key]
        else:
            parts = st.sampled_from([outer[inner] for outer, inner in places])
            parent[key] = copy.deepcopy(draw(others | parts))
    return damaged


@st.composite
def with_wrong_bytes(draw, valid):
    """A copy of some bytes in which a few are replaced."""
    damaged, start = bytearray(valid), draw(st.integers(0, len(valid)))
    damaged[start : start + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(damaged)
