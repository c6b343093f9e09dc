import doctest

import pytest

from tests.processes import ROOT


@pytest.mark.parametrize("page", ["simulated_device.md", "transfers.md"])
def test_the_sessions_in_the_docs_are_real(sim, page):
    failed, attempted = doctest.testfile(str(ROOT / "docs" / page), module_relative=False)
    assert attempted and not failed
