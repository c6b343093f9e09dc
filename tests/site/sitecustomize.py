"""Runs at the start of the tests' subprocesses. Collecting garbage takes a tenth of the time of importing torchrl."""

import gc

gc.set_threshold(100_000)
