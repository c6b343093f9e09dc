"""Python runs this before a rank's script. It repeats the launcher's set-up, and leaves no trace of itself."""

import base64
import importlib
import importlib.util
import os
import pickle
import sys


def _arrive() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if others := [entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != here]:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    set_ups = os.environ.pop("TORCHRL_DEVICEFIX_SET_UPS")
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):  # the installation's own, which this one hides
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        pickle.loads(base64.b64decode(set_ups))


if __name__ == "sitecustomize":
    _arrive()
