"""Records the torch calls that a module's call makes, and replays them without the Python code around them.

``calls`` decides what becomes of each call. ``recorder`` and ``watching`` record one, ``footprint`` guards what it may
have read, and ``program`` replays it under autograd. ``fusing`` and ``backward`` replay the backward pass too.
"""
