"""Recurrent layers ask an accelerator for fused cells, which the host lacks.

They are written in differentiable operators, so the workspace that the fused backward would read stays empty.
"""

from __future__ import annotations

import torch
from torch import Tensor


def lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    write, forget, candidate, read = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    new = torch.tanh(input_new + torch.sigmoid(input_reset + hidden_reset) * hidden_new)
    return (hidden - new) * torch.sigmoid(input_keep + hidden_keep) + new, hidden.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
