"""The simulated accelerator: PyTorch's PrivateUse1 backend, computing on the host under CUDA's rules."""

MOST_GPUS = 64
