import contextlib
import multiprocessing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrl_devicefix.state.stateful import guard
from torchrl_devicefix.state.transaction import needs_guard, on_success, transaction


class Cell:
    value = saves = 0

    def state_dict(self):
        self.saves += 1
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


# A load writes to a cell, or runs further loads and then fails or not.
LOADS = st.recursive(st.integers(1, 99), lambda inner: st.tuples(st.lists(inner, max_size=3), st.booleans()))


@given(LOADS)
def test_only_loads_that_succeed_at_every_level_last(plan):
    cells, commits = [], []

    def run(plan):
        """Returns the cells that should keep their value."""
        kept = []
        with contextlib.suppress(KeyError), transaction():
            if isinstance(plan, int):
                cells.append(cell := Cell())
                guard(cell)
                cell.value = plan
                on_success(commits.append, cell)
                return [cell]
            inner = [cell for own in plan[0] for cell in run(own)]
            assert not commits
            if plan[1]:
                raise KeyError
            kept = inner
        return kept

    assert run(plan) == commits == [cell for cell in cells if cell.value]


def test_nested_loads_take_one_backup():
    cell = Cell()
    with pytest.raises(KeyboardInterrupt), transaction():
        for value in (1, 2):
            with transaction():
                guard(cell)
                cell.value = value
        raise KeyboardInterrupt
    assert (cell.value, cell.saves) == (0, 1)


def test_a_worker_that_a_load_starts_is_not_inside_that_load():
    with transaction(), multiprocessing.get_context("fork").Pool(1) as pool:
        assert needs_guard("here") and not pool.apply(needs_guard, ["there"])
