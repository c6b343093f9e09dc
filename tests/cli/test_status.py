import re

import torchrl.data

from tests.processes import python
from torchrl_devicefix.swap.catalogue import all_fixes, call_hook


def test_status_shows_versions_devices_and_every_fix():
    report = python("-m", "torchrl_devicefix", "status").stdout
    assert re.search(rf"torchrl +{re.escape(torchrl.__version__)}\n", report)
    assert "Devices\n  cpu\n" in report
    for fix in all_fixes().values():
        # Whether torchrl's extension imports depends on the version of torch.
        state = "not needed" if call_hook(fix.not_needed) else "active"
        state = state if fix.after.startswith("torchrl") else "(waiting|not needed)"
        assert re.search(rf"{re.escape(fix.name)} +{state} +{re.escape(fix.reason)}", report), fix.name
