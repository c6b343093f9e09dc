"""Records the torch calls that a module's call makes, and replays them without the Python code around them.

A replay runs under autograd like the call itself, so the graph and every backward pass are torch's own.
"""
