"""What the contract checks raise."""

from __future__ import annotations


class ContractError(AssertionError):
    """An object did not survive a move, a copy or a load. The message lists what broke by attribute path."""
