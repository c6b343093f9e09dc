"""A set that is filled again iterates and pops as the original does, whatever happens to the two afterwards."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_devicefix.simulation.set_layout import _FILLER, lay_out, layout_of

ITEMS = st.integers(-5, 300) | st.tuples(st.integers(0, 5), st.integers(0, 5)) | st.sampled_from([0.5, "a", 1 << 60])
GROUPS = st.lists(ITEMS, max_size=40) | st.builds(range, st.integers(0, 50), st.integers(0, 300), st.integers(1, 9))
OPERATIONS = {
    "add": lambda own, items: own.update(items),
    "merge": lambda own, items: own.update(set(items)),
    "discard": lambda own, items: [own.discard(item) for item in items],
    "subtract": lambda own, items: own.difference_update(items),
    "intersect": lambda own, items: own.intersection_update(items),
    "pop": lambda own, items: [own.pop() for _ in items if own],
    "clear": lambda own, items: own.clear(),
}
HISTORIES = st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), GROUPS), max_size=10)


def after(history, own):
    return [(OPERATIONS[name](own, items), list(own)) for name, items in history]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(past=HISTORIES, past_of_target=HISTORIES, future=HISTORIES)
def test_it_has_the_originals_future(past, past_of_target, future):
    after(past, original := set())
    after(past_of_target, target := set())
    target.clear()
    lay_out(target, list(original), layout_of(original))
    assert (list(target), layout_of(target)) == (list(original), layout_of(original))
    assert after(future, target) == after(future, original)


@pytest.mark.parametrize("items", [list(map(str, range(50))), [_FILLER + 49 - slot for slot in range(50)]])
def test_items_with_other_hashes_are_all_there(items):
    (original := set(range(80))).difference_update(range(50, 80))
    lay_out(target := set(), items, layout_of(original))
    assert target == set(items) and all(item in target for item in items)


def test_a_layout_of_other_items_is_refused():
    with pytest.raises(ValueError, match="a set is damaged"):
        lay_out(set(), [1, 2], layout_of({1}))
