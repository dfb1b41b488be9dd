"""Hypothesis strategies for files that are almost right."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

FUZZ = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
_AWKWARD = [
    0,
    -1,
    2**31,
    10**12,
    10**400,
    1e308,
    "",
    "../x",
    "nan",
    "inf",
    "Dict",
    "bool",
    "\ud800",
]
_VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from(_AWKWARD) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])


@st.composite
def mutated_json(draw, document):
    """`document` with one value dropped, replaced, cut short or copied from elsewhere in it."""
    document = copy.deepcopy(document)
    places = st.sampled_from(list(_places(document)))
    parent, key = draw(places)
    change = draw(st.sampled_from(["drop", "replace", "replace", "cut", "copy"]))
    if change == "drop":
        del parent[key]
    elif change == "copy":
        source, name = draw(places)
        parent[key] = copy.deepcopy(source[name])
    elif change == "cut" and isinstance(parent[key], str | list):
        parent[key] = parent[key][: draw(st.integers(0, len(parent[key])))]
    else:
        parent[key] = draw(_VALUES)
    return document


@st.composite
def mutated_bytes(draw, data):
    """`data` with a few bytes overwritten, and perhaps without its end."""
    at, new = draw(st.integers(0, len(data) - 1)), draw(st.binary(min_size=1, max_size=4))
    return data[:at] + new + draw(st.sampled_from([data[at + len(new) :]] * 3 + [b""]))
