"""These tests need ``--device cuda``. Posing lasts for a process, so tests/testing/test_posing.py starts one."""

from pathlib import Path

import pytest
import torch


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--device").startswith("cuda"):
        ours = [item for item in items if Path(__file__).parent in item.path.parents]
        items[:] = [item for item in items if Path(__file__).parent not in item.path.parents]
        config.hook.pytest_deselected(items=ours)


@pytest.fixture
def posed():
    """For what only the simulator does."""
    if torch.cuda.get_device_name() != "Simulated GPU":
        pytest.skip("needs the simulated device")
