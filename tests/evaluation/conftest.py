import pytest
from tensordict.nn.probabilistic import _interaction_type


@pytest.fixture(autouse=True)
def _no_exploration_type_is_left():
    """On stock, blocks that cross between threads leave their type to the whole process."""
    yield
    _interaction_type.set_mode(None)
