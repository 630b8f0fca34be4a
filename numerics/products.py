"""Matrix products that are faster than `@` on large inputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from numerics.arrays import split_range

# oneDNN compiles a kernel for each new shape, which costs more than it saves on smaller products.
_MIN_MULTIPLICATIONS = 2**24
# MKL, which `@` calls, runs at half of oneDNN's speed on AMD's AVX-512, but 10% faster on AVX2.
_USE_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_MIN_PANEL_HEIGHT, _MAX_PANEL_COUNT = 192, 16


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute (m, k) @ (k, n) without gradients; fastest if `left` is contiguous."""
    if not _is_onednn_faster(left, right):
        return left @ right
    if not right.T.is_contiguous():
        right = right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


def split_lower_triangle(size: int) -> list[slice]:
    """Return the rows of the panels `matrix[rows, : rows.stop]` that cover a lower triangle."""
    return split_range(size, max(_MIN_PANEL_HEIGHT, -(-size // _MAX_PANEL_COUNT)))


def accumulate_gram_panels(panels: Sequence[Tensor], chunks: Iterable[Tensor]) -> None:
    """Add `chunk.T @ chunk` of each (n, size) chunk to the panels of `split_lower_triangle`.

    This halves the work of a full product: torch has no BLAS syrk.
    """
    for chunk in chunks:
        for panel in panels:
            height, stop = panel.shape
            left, right = chunk[:, stop - height : stop].T, chunk[:, :stop]
            if _is_onednn_faster(left, right):
                panel.add_(matmul(left, right))
            else:
                panel.addmm_(left, right)


def compute_gram(
    chunks: Iterable[Tensor], size: int, device: torch.device, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Sum `chunk.T @ chunk` over (n, size) chunks of `dtype`."""
    gram = torch.zeros(size, size, dtype=dtype, device=device)
    panels = [gram[rows, : rows.stop] for rows in split_lower_triangle(size)]
    accumulate_gram_panels(panels, chunks)
    return gram.tril_().add_(gram.tril(-1).T)


def get_product_dtype(values: Tensor) -> torch.dtype:
    """Return the dtype of `values`, or float64 if torch is set to round float32 products."""
    backend: Any = torch.backends.cuda if values.is_cuda else torch.backends.mkldnn
    return torch.float64 if backend.matmul.fp32_precision in ("tf32", "bf16") else values.dtype


def _is_onednn_faster(left: Tensor, right: Tensor) -> bool:
    is_large = left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS
    return _USE_ONEDNN and is_large and left.is_cpu and left.dtype == right.dtype == torch.float32
