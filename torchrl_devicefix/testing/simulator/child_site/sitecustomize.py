"""Any Python that a posed process starts runs this first, so it uses nothing that an old one lacks."""

import importlib
import os
import sys


def _import_if_present(name: str) -> object:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this = sys.modules.pop(__name__)
    try:
        _import_if_present(__name__)  # the installation's own, which this one hides
    finally:
        sys.modules.setdefault(__name__, _this)
        if sys.version_info >= (3, 10):  # noqa: UP036
            getattr(_import_if_present("torchrl_devicefix.testing.simulator.children"), "inherit", bool)()
