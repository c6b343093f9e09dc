"""Finding out where tensors live and when they travel. It works on any accelerator."""

from torchrl_devicefix.diagnostics.transfers import count_transfers

__all__ = ["count_transfers"]
