"""The simulated device posing as CUDA. Nothing here takes effect before ``pose.as_cuda``."""
