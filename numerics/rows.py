"""Selecting rows of a matrix on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from numerics.arrays import transfer_to_device


def create_row_index(rows: Sequence[int], device: torch.device) -> slice | Tensor:
    """Return a slice if the non-empty `rows` are consecutive, or else a tensor on `device`.

    It does not synchronize with a GPU.
    """
    start, stop = rows[0], rows[0] + len(rows)
    if list(rows) == list(range(start, stop)):
        return slice(start, stop)
    return transfer_to_device(torch.tensor(rows), device)


def assign_rows(out: Tensor, rows: Sequence[int], values: Tensor) -> None:
    """Set `out[rows] = values`, for `values` of any dtype on any device."""
    values = transfer_to_device(values, out.device)
    index = create_row_index(rows, out.device)
    # Assigning to a slice converts the dtype without a temporary copy.
    out[index] = values if isinstance(index, slice) else values.to(out.dtype)


def sample_rows(row_count: int, size: int, device: torch.device) -> Tensor:
    """Return up to `size` distinct random indices, which are the same in every call."""
    order = torch.randperm(row_count, generator=torch.Generator().manual_seed(0), device="cpu")
    return order[:size].to(device)
