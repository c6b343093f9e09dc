"""Fixes for CatFrames and the other transforms that hold state."""

import sys

# Stored pickles of Hash and TrajCounter name this module. The top-level package has both classes.
sys.modules[f"{__name__}.tallies"] = sys.modules["torchrl_devicefix"]
