"""The simulated accelerator: PyTorch's PrivateUse1 backend, computing on the host under CUDA's rules.

The verdict on a run relies on two habits here. A ``raise`` is a refusal that a GPU makes too, unless the error is
``NotSimulatedError``. And ``__tracebackhide__`` marks a function that passes the script's own call on to PyTorch.
"""

MOST_GPUS = 64


class NotSimulatedError(NotImplementedError):
    """A GPU could do this, and the simulator cannot."""
